"""What federating gained: the same job on one site's rows alone, and on all rows pooled."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from dksvd.base.errors import Refusal
from dksvd.data.table import SiteTables, Table, Texts
from dksvd.engine.job import Job
from dksvd.engine.progress import OnProgress
from dksvd.engine.site import Part, Site, batch_limit
from dksvd.engine.state import State
from dksvd.pipeline.model import Model
from dksvd.simulation.federation import fit
from dksvd.steps.evaluation import own_tally

_LABEL = "label"
_LEARNING_SETTINGS = {
    *("method", "features", "scaling", "atoms", "sparsity", "iterations", "warmup"),
    *("gamma", "beta", "decision", "seed", "class_weight", "validation_share"),
}


def _part(site: Site, model: Model, part: Part) -> tuple[np.ndarray, np.ndarray]:
    """The run's own split, encoded, and thinned if it is more than training could use."""
    rows = site.all_rows(State(encoding=model.encoding, census=model.census), part)
    rows = rows.sample(2 * batch_limit(model.encoding.width) / max(1, len(rows)), 0)
    return rows.raw(), rows.labels


def _error_of_fit(
    model: Model,
    learning: tuple[np.ndarray, np.ndarray],
    test: tuple[np.ndarray, np.ndarray],
    on_progress: OnProgress | None,
) -> float:
    (x, y), classes = learning, model.encoding.classes
    kept = model.job.model_dump(include=_LEARNING_SETTINGS)
    job = Job(**kept, protection="none", classes=classes, test_share=0)
    names = tuple(map(str, range(x.shape[1])))
    shape = model.encoding.columns.image_shape
    table = Table("rows", x, names, {_LABEL: Texts(y, classes)}, shape, _LABEL)
    # Rows too few or too alike to train on leave a site with a guess: its commonest class.
    predicted = np.bincount(y, minlength=1).argmax()
    with suppress(Refusal):
        logits = fit(table, job, on_progress=on_progress).logits(Table("test", test[0], names))
        predicted = logits.argmax(axis=1)
    return float(np.mean(predicted != test[1]))


def _error(site: Site, model: Model) -> tuple[int, int]:
    """Wrong and all, among the site's test rows."""
    state: State = State(encoding=model.encoding, census=model.census, patches=model.patches)
    wrong, right = own_tally(site, state.replace(classifier=model.classifier), bins=1).counts[:2]
    unknown = site.unknown_test_rows(state)  # the models compared with are not given these
    return int(wrong) - unknown, int(wrong + right) - unknown


def own_gain(site: Site, model: Model, on_progress: OnProgress | None = None) -> str:
    """For the site's owner alone."""
    site = replace(site, job=site.job.replace(protection="none"))  # so that all of a group counts
    wrong, rows = _error(site, model) if model.encoding.classes else (0, 0)
    if not rows:
        return "This site has no test rows on which to compare the model with one of its own."
    alone = _error_of_fit(
        model, _part(site, model, "learning"), _part(site, model, "test"), on_progress
    )
    return (
        f"On this site's {rows:,} test rows, the federated model's error is {wrong / rows:.1%}; "
        f"that of a model trained here alone is {alone:.1%}."
    )


def compare(
    tables: Mapping[str, SiteTables], model: Model, on_progress: OnProgress | None = None
) -> dict[str, float]:
    """Errors on all sites' test rows together; none if there are no such rows."""
    # These rows are the caller's own, so all of a group's rows count.
    job = model.job.replace(protection="none")
    sites = [Site(job, *own, name=name) for name, own in tables.items()]
    wrong, rows = np.sum([_error(site, model) for site in sites], axis=0)
    if not rows or not model.encoding.classes:
        return {}
    test = _joined([_part(site, model, "test") for site in sites])
    learning = [_part(site, model, "learning") for site in sites]
    alone = [_error_of_fit(model, own, test, on_progress) for own in learning]
    pooled = _error_of_fit(model, _joined(learning), test, on_progress)
    return {"alone": float(np.mean(alone)), "federated": float(wrong / rows), "pooled": pooled}


def _joined(parts: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    return np.concatenate([x for x, _ in parts]), np.concatenate([y for _, y in parts])
