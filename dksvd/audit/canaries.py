"""The canary test: do a model's probabilities give away the odd rows that it was trained on?

A canary is a row with a wrong label. Half of the canaries are trained on. A model that only
generalises finds the wrong labels of both halves equally unlikely.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from scipy.special import log_softmax

from dksvd.audit.membership import threshold_test
from dksvd.base.records import Record
from dksvd.data.columns import column_texts
from dksvd.data.schema import Schema
from dksvd.data.table import SiteTables, Table, Texts
from dksvd.engine.job import Job
from dksvd.engine.offers import label_column
from dksvd.engine.progress import OnProgress
from dksvd.methods import Method
from dksvd.pipeline.model import Model
from dksvd.simulation.federation import LocalFederation

_MAX_CANARIES = 200  # the AUC then has a standard error of 0.04
_MIN_CANARIES = 10  # with fewer, the interval spans nearly everything
# More wrong labels than this would no longer be odd, and would change what the model learns.
_ROWS_PER_CANARY = 10


class Canaries(Record):
    count: int  # of both halves together
    auc: float  # the chance that a trained canary's label is likelier than an untrained one's
    interval: tuple[float, float]  # 95%, DeLong's


def canary_test(
    sites: Mapping[str, SiteTables],
    job: Method,
    labels: np.ndarray,
    on_progress: OnProgress | None = None,
) -> Canaries | None:
    """Train again, with canaries planted. None if there are too few rows or classes for them.

    labels has the class of each row of all sites in turn, or a negative number for none.
    """
    labelled = np.flatnonzero(labels >= 0)
    count = min(_MAX_CANARIES, len(labelled) // _ROWS_PER_CANARY)
    if count < _MIN_CANARIES or len(np.unique(labels[labelled])) < 2:
        return None
    random = np.random.default_rng(job.seed)
    chosen = random.choice(labelled, count, replace=False)
    # Each takes the label of a row of another class as it is written, so --label-map still applies.
    donors = [random.choice(labelled[labels[labelled] != labels[row]]) for row in chosen]
    written = np.concatenate([_written_labels(table, job) for table, _ in sites.values()])
    written[chosen] = written[donors]

    planted, canaries, start = {}, [], 0
    for name, (table, test) in sites.items():
        numbers = np.arange(start, start + len(table))
        relabelled = _with_labels(table, job, written[numbers])
        untrained, canary = np.isin(numbers, chosen[::2]), np.isin(numbers, chosen)
        planted[name] = relabelled.take(np.flatnonzero(~untrained)), test
        canaries.append((relabelled.take(np.flatnonzero(canary)), ~untrained[canary]))
        start += len(table)

    # A canary among the test rows would count as trained on, and flatter the result.
    model = LocalFederation(planted, job.replace(test_share=0.0)).run(on_progress)
    losses = np.concatenate([_losses(model, table) for table, _ in canaries if len(table)])
    trained = np.concatenate([half for _, half in canaries])
    result = threshold_test("cross-entropy", losses[trained], losses[~trained])
    return Canaries(count=count, auc=result.auc, interval=result.interval)


def _label_column(table: Table, job: Job) -> str:
    column = label_column(Schema(table), job)
    assert column is not None, "rows of two classes have a label column"
    return column


def _written_labels(table: Table, job: Job) -> np.ndarray:
    texts = column_texts(table, _label_column(table, job))
    return np.array([*texts.values, ""])[texts.codes]


def _with_labels(table: Table, job: Job, written: np.ndarray) -> Table:
    """The table with these labels in a text column, in place of its own."""
    column = _label_column(table, job)
    if column in table.number_names:
        numbers = np.delete(table.numbers, table.number_names.index(column), axis=1)
        names = tuple(name for name in table.number_names if name != column)
        table = replace(table, numbers=numbers, number_names=names)
    return replace(table, texts=table.texts | {column: Texts.of(written)})


def _losses(model: Model, table: Table) -> np.ndarray:
    """The cross-entropy of each row's label, which is infinite for a class that the model lacks."""
    labels = model.encoding.labels(table, _label_column(table, model.job))
    own = log_softmax(model.logits(table), axis=1)[np.arange(len(table)), labels.clip(0)]
    return np.where(labels >= 0, -own, np.inf)
