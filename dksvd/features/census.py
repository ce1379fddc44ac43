"""Counting the federation's rows, which sizes everything after."""

import numpy as np

from dksvd.data.encoding import MISSING, UNKNOWN
from dksvd.data.table import value_key
from dksvd.errors import Refusal
from dksvd.job import Job
from dksvd.privacy.releases import LEAST_ROWS, Kind, Release
from dksvd.training.site import Site
from dksvd.training.stage import Stage, Summing
from dksvd.training.state import Census, State

_MOST_TEST, _MOST_VALIDATION = 2000, 1200


def count_rows(site: Site, state: State) -> Summing[State]:
    job, classes = site.job, state.encoding.classes
    own = np.bincount(site.labels(state) - UNKNOWN, minlength=max(1, len(classes)) - UNKNOWN)
    total = yield Release(Kind.CLASS_COUNTS, own.astype(float), bound=1, blur=1)
    counts = np.maximum(np.rint(total.values), 0)
    unknown, missing, counts = counts[0], counts[MISSING - UNKNOWN], counts[-UNKNOWN:]
    rows, about = counts.sum(), "About " if total.noise else ""
    _tell_owner(site, own, counts, classes)
    _tell_of_categories(site, state)

    if unknown > max(0.25 * rows, 4 * total.noise) and not job.classes:
        raise Refusal(
            "many rows have labels that are too rare, or too varied and at one site only, to be "
            "named outside their site: check --label, or list the classes with --classes"
        )
    if (counts >= least_class(job, total.noise)).sum() < min(2, len(counts)):
        raise Refusal("there are too few rows: at least two classes must have enough to learn from")
    _check_weights(job, classes)

    if missing > 3 * total.noise:
        state = state.noting(f"{about}{missing:,.0f} rows have no label and are left out.")
    if unknown > 3 * total.noise:
        state = state.noting(
            f"{about}{unknown:,.0f} rows are left out, as their class is not among those listed "
            "or has too few rows to be named. List it with --classes to keep it."
        )
    elif total.noise and classes and not job.classes:
        state = state.noting(
            f"Classes: {len(classes)}. One with fewer than about {LEAST_ROWS + 2 * total.noise:.0f}"
            " rows would not be named here, only to its site; --classes keeps it."
        )
    test = min(0.1, _MOST_TEST / rows) if rows >= 100 and classes else 0.0
    validation = min(0.15, _MOST_VALIDATION / rows) if rows >= 60 and classes else 0.0
    if job.epsilon:
        validation = 0.0  # the noise would drown so few rows; see calibration
    census = Census(
        counts=counts,
        noise=total.noise,
        test_share=test if job.test_share is None else job.test_share,
        validation_share=validation if job.validation_share is None else job.validation_share,
    )
    return state.but(census=census)


STAGE = Stage("counting", count_rows)


def least_class(job: Job, noise: float) -> float:
    """The count at which a class is learned: the support, and a margin for the count's noise."""
    return LEAST_ROWS + 2 * noise if job.protected else 1


def _check_weights(job: Job, classes: tuple[str, ...]) -> None:
    known = set(map(value_key, classes))
    for name in job.class_weight if isinstance(job.class_weight, dict) else ():
        if value_key(name) not in known:
            raise Refusal(f"--class-weight names {name!r}, which is not one of the classes")


def _tell_owner(site: Site, own: np.ndarray, counts: np.ndarray, classes: tuple[str, ...]) -> None:
    unknown, missing, held = own[0], own[MISSING - UNKNOWN], own[-UNKNOWN:]
    if missing:
        site.tell_owner(f"{missing:,} rows here have no label and are left out.")
    if unknown:
        site.tell_owner(
            f"{unknown:,} rows here are left out: their class is not among the job's, or too few "
            "rows hold it. The job can keep it with --classes or merge it with --label-map."
        )
    expected = (counts - held) * held.sum() / max(1, (counts - held).sum())
    absent = [
        name for name, *n in zip(classes, held, expected, strict=False) if n[0] < 1 < n[1] / 5
    ]
    if absent:
        site.tell_owner(
            f"No row here has the class {', '.join(absent[:12])}{', …' * (len(absent) > 12)}, "
            "which is common elsewhere. If labels mean something else here, use --label-map."
        )


def _tell_of_categories(site: Site, state: State) -> None:
    columns = zip(state.encoding.columns.texts, state.encoding.categories, strict=True)
    for (name, categories), places in zip(columns, site.categories(state), strict=True):
        if categories and (share := np.mean(places == UNKNOWN)) > 0.1:
            site.tell_owner(
                f"{share:.0%} of column {name!r} here counts as missing: those values are rare, or "
                "are many and at no other site."
            )
        absent = [c for place, c in enumerate(categories) if not (places == place).any()]
        if len(places) >= 50 and 2 * len(absent) >= len(categories) > 1:
            site.tell_owner(
                f"Column {name!r} here never has {', '.join(absent[:6])}, which other sites use. "
                "If they are only spelt otherwise here, write them the same way."
            )
