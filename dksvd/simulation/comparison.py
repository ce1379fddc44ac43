"""What federating gained: the same job on one site's rows alone, and on all rows pooled."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dksvd.base.errors import DksvdError
from dksvd.data.columns import find_column
from dksvd.data.table import SiteTables, Table
from dksvd.engine.progress import OnProgress
from dksvd.engine.rows import batch_limit
from dksvd.engine.site import Part, Site
from dksvd.engine.state import State
from dksvd.methods import Method, make_job
from dksvd.models.metrics import Evaluation, exact_figures
from dksvd.models.scores import scored
from dksvd.pipeline.model import Model
from dksvd.simulation.federation import LocalFederation

Labelled = tuple[Table, np.ndarray]

# A refit has no links and needs no protection. It keeps the job's other options.
_FEDERATION_OPTIONS = {
    *("consensus", "gossip_rounds", "gossip_tolerance", "topology", "mixing_weights"),
    *("allow_dropouts", "epsilon", "delta", "colluders", "first_classifier"),
    *("folds", "leave_site_out"),
}
FIGURES = "error", "balanced_accuracy", "auroc", "log_loss", "brier"
_CURVES = {"roc", "precision_recall", "calibration", "thresholds"}


def compare_figures(
    tables: Mapping[str, SiteTables], model: Model, on_progress: OnProgress | None = None
) -> dict[str, dict[str, Any]]:
    """Exact figures on all sites' test rows together; none without labels or without such rows.

    Those of "alone" are the mean over the sites' own models. The other two also have curves.
    """
    if not model.encoding.classes:
        return {}
    sites = [Site(model.job, *own, name=name) for name, own in tables.items()]
    test = [_part(site, model, "test") for site in sites]
    if not any(len(labels) for _, labels in test):
        return {}
    learning = [_part(site, model, "learning") for site in sites]
    found = {
        "alone": [_figures_of_fit(model, [own], test, on_progress) for own in learning],
        "federated": [_figures(model, test)],
        "pooled": [_figures_of_fit(model, learning, test, on_progress)],
    }
    return {
        how: {name: _mean(each, name) for name in FIGURES}
        | ({} if how == "alone" else each[0].model_dump(include=_CURVES))
        for how, each in found.items()
    }


def compare(
    tables: Mapping[str, SiteTables], model: Model, on_progress: OnProgress | None = None
) -> dict[str, float]:
    """The errors alone."""
    found = compare_figures(tables, model, on_progress)
    return {how: figures["error"] or 0.0 for how, figures in found.items()}


def own_gain(site: Site, model: Model, on_progress: OnProgress | None = None) -> str:
    """For the site's owner alone."""
    test = _part(site, model, "test")
    if not model.encoding.classes or not len(test[1]):
        return "This site has no test rows on which to compare the model with one of its own."
    alone = _figures_of_fit(model, [_part(site, model, "learning")], [test], on_progress)
    return (
        f"On this site's {len(test[1]):,} test rows, the federated model's error is "
        f"{_figures(model, [test]).error:.1%}; that of a model trained here alone is "
        f"{alone.error:.1%}."
    )


def _mean(evaluations: Sequence[Evaluation], name: str) -> float | None:
    values = [getattr(evaluation, name) for evaluation in evaluations]
    return None if None in values else float(np.mean(values))


def _part(site: Site, model: Model, part: Part) -> Labelled:
    """The run's own split, sampled if it is more than training could use."""
    rows = site.all_rows(State(encoding=model.encoding).having(model.census), part)
    rows = rows.sample(2 * batch_limit(model.encoding.width) / max(1, len(rows)), 0)
    table = site.table if part != "test" or site.test_table is None else site.test_table
    return table.take(rows.index), rows.labels


def _figures(model: Model, test: Sequence[Labelled]) -> Evaluation:
    rows = scored((labels, model.logits(table)) for table, labels in test if len(labels))
    found = exact_figures(model.encoding.classes, rows)
    assert found
    return found


def _refit_job(model: Model, tables: Sequence[Table]) -> Method:
    held = [name for name in model.job.ignore if any(find_column(t, name) for t in tables)]
    fixed = {"protection": "none", "classes": model.encoding.classes, "test_share": 0}
    return make_job(**model.job.model_dump(exclude=_FEDERATION_OPTIONS) | fixed | {"ignore": held})


def _figures_of_fit(
    model: Model,
    learning: Sequence[Labelled],
    test: Sequence[Labelled],
    on_progress: OnProgress | None,
) -> Evaluation:
    """Without noise, sums over several tables are those over the same rows in one table."""
    tables = [table for table, labels in learning if len(labels)]
    classes = model.encoding.classes
    try:
        if tables:
            sites = {f"part{number}": (table, None) for number, table in enumerate(tables)}
            return _figures(
                LocalFederation(sites, _refit_job(model, tables)).run(on_progress), test
            )
    except DksvdError:
        pass
    # Rows too few or too alike to train on leave a site with a guess: the shares of its classes.
    counts = sum(np.bincount(labels, minlength=len(classes)) for _, labels in learning)
    labels = np.concatenate([labels for _, labels in test])
    guess = np.broadcast_to(np.log(counts + 0.5), (len(labels), len(classes)))
    found = exact_figures(classes, scored([(labels, guess)]))
    assert found
    return found
