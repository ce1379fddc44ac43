"""What federating gained: the same job on one site's rows alone, and on all rows pooled."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from dksvd.base.errors import Refusal
from dksvd.data.table import SiteTables, Table, Texts
from dksvd.engine.job import Job
from dksvd.engine.progress import OnProgress
from dksvd.engine.rows import batch_limit
from dksvd.engine.site import Part, Site
from dksvd.engine.state import State
from dksvd.methods import make_job
from dksvd.pipeline.model import Model
from dksvd.simulation.federation import fit

Labelled = tuple[np.ndarray, np.ndarray]

_LABEL = "label"
# These say how to learn. The other shared options are about the columns, the links or protection.
_LEARNING_OPTIONS = {"method", "features", "iterations", "seed", "class_weight", "validation_share"}


def compare(
    tables: Mapping[str, SiteTables], model: Model, on_progress: OnProgress | None = None
) -> dict[str, float]:
    """Errors on all sites' test rows together; none without labels or without such rows."""
    sites = [Site(model.job, *own, name=name) for name, own in tables.items()]
    test = _joined([_part(site, model, "test") for site in sites])
    if not model.encoding.classes or not len(test[1]):
        return {}
    learning = [_part(site, model, "learning") for site in sites]
    alone = [_error_of_fit(model, own, test, on_progress) for own in learning]
    pooled = _error_of_fit(model, _joined(learning), test, on_progress)
    return {"alone": float(np.mean(alone)), "federated": _error(model, test), "pooled": pooled}


def own_gain(site: Site, model: Model, on_progress: OnProgress | None = None) -> str:
    """For the site's owner alone."""
    test = _part(site, model, "test")
    if not model.encoding.classes or not len(test[1]):
        return "This site has no test rows on which to compare the model with one of its own."
    alone = _error_of_fit(model, _part(site, model, "learning"), test, on_progress)
    return (
        f"On this site's {len(test[1]):,} test rows, the federated model's error is "
        f"{_error(model, test):.1%}; that of a model trained here alone is {alone:.1%}."
    )


def _part(site: Site, model: Model, part: Part) -> Labelled:
    """The run's own split, encoded, and sampled if it is more than training could use."""
    rows = site.all_rows(State(encoding=model.encoding).having(model.census), part)
    rows = rows.sample(2 * batch_limit(model.encoding.width) / max(1, len(rows)), 0)
    return rows.features(), rows.labels


def _error(model: Model, test: Labelled) -> float:
    features = model.extractor.apply_in_blocks(test[0]) if model.extractor else test[0]
    return float(np.mean(model.ensemble.logits(features).argmax(axis=1) != test[1]))


def _error_of_fit(
    model: Model, learning: Labelled, test: Labelled, on_progress: OnProgress | None
) -> float:
    (x, y), classes = learning, model.encoding.classes
    kept = model.job.model_dump(exclude=Job.model_fields.keys() - _LEARNING_OPTIONS)
    job = make_job(**kept, protection="none", classes=classes, test_share=0)
    names = tuple(map(str, range(x.shape[1])))
    shape = model.encoding.columns.image_shape
    table = Table("rows", x, names, {_LABEL: Texts(y, classes)}, shape, _LABEL)
    with suppress(Refusal):
        return _error(fit(table, job, on_progress=on_progress), test)
    # Rows too few or too alike to train on leave a site with a guess: its commonest class.
    return float(np.mean(np.bincount(y, minlength=1).argmax() != test[1]))


def _joined(parts: Sequence[Labelled]) -> Labelled:
    return np.concatenate([x for x, _ in parts]), np.concatenate([y for _, y in parts])
