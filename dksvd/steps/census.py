"""Counting the federation's rows, which sizes everything after."""

import math
from typing import NamedTuple

import numpy as np

from dksvd.aggregation.contribution import MIN_SUPPORT, Contribution, Kind
from dksvd.base.errors import Refusal, quoted
from dksvd.data.encoding import MISSING, OTHER, UNKNOWN
from dksvd.data.table import value_key
from dksvd.engine.groups import Groups
from dksvd.engine.job import Job
from dksvd.engine.site import Site
from dksvd.engine.stage import Stage, Summing
from dksvd.engine.state import Census, State


class _HeldOut(NamedTuple):
    usual_share: float
    max_rows: int  # more would hardly narrow the figures
    min_total: int  # a smaller federation cannot spare any

    def share(self, rows: float) -> float:
        return min(self.usual_share, self.max_rows / rows) if rows >= self.min_total else 0.0


_TEST, _VALIDATION = _HeldOut(0.1, 2000, 100), _HeldOut(0.15, 1200, 60)
_MAX_UNNAMED_SHARE = 0.25  # past it, the label is more likely a mistake than a set of rare classes
_MIN_EXPECTED_ROWS = 5  # a class that should have so many rows here is not absent by chance
_GROUP_SIZES = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32])
_SIZES_SHARE = 0.4
_COPY_WEIGHT = 0.5  # in the sum of counts, so that it adds little to the sensitivity


def count_rows(site: Site, state: State) -> Summing[State]:
    job, classes, source = site.job, state.encoding.classes, site.source(state.encoding)
    slots, share = 1, 1.0
    if site.groups and job.protected:
        slots, share = (yield from _group_slots(site.groups)), 1 - _SIZES_SHARE
        state = state.noting(
            f"Each {job.group!r} gives at most one row to each sum, so it is protected as a whole. "
            "Counts and test figures are of the rows that were drawn."
        )
    cells = max(1, len(classes)) - UNKNOWN
    own = np.bincount(source.labels[source.in_sum(slots, 0)] - UNKNOWN, minlength=cells)
    values, sensitivity = np.append(own, _COPY_WEIGHT * source.copies), math.hypot(1, _COPY_WEIGHT)
    total = yield Contribution(Kind.CLASS_COUNTS, values, sensitivity, min_noise=1, share=share)
    counts = np.maximum(np.rint(total.values[:-1]), 0)
    unknown, missing, counts = counts[0], counts[MISSING - UNKNOWN], counts[-UNKNOWN:]
    rows, about = counts.sum(), "About " if total.noise else ""
    # Sites see only the copies that they hold themselves, about one in so many as there are sites.
    copies = (total.values[-1] - 3 * total.noise) / _COPY_WEIGHT * site.sites
    _tell_owner(
        site, np.bincount(source.labels - UNKNOWN, minlength=cells), counts * slots, classes
    )
    _tell_of_categories(site, state)

    if unknown > max(_MAX_UNNAMED_SHARE * rows, 4 * total.noise) and not job.classes:
        raise Refusal(
            "many rows have labels that are too rare, or too varied and at one site only, to be "
            "named outside their site: check --label, or list the classes with --classes"
        )
    learned = counts >= (MIN_SUPPORT + 2 * total.noise if job.protected else 1)
    rare = [name for name, kept in zip(classes, learned, strict=False) if not kept]
    if learned.sum() < min(2, len(counts)):
        # A refusal holds no data value, so it names classes only if the job itself listed them.
        raise Refusal(
            f"there are too few {site.unit}s: at least two classes must have enough to learn from"
            + f". Few or none have {quoted(rare)}: check --classes" * bool(job.classes and rare)
        )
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
            f"The sites agreed on {len(classes)} classes. If there is another with under about "
            f"{MIN_SUPPORT + 5 * total.noise:.0f} rows, it is left out and only its own site is "
            "told; list it with --classes to keep it."
        )
    # No job may ask whether a label occurs, so this goes only by the classes that were agreed on.
    agreed = set(map(value_key, classes))
    lost = [old for old, new in job.label_map.items() if value_key(new) not in agreed]
    if lost and not job.classes:
        state = state.noting(
            f"--label-map made no class of {quoted(lost)}, which few rows or none have."
        )
    if rare and job.LEARNS:
        state = state.noting(
            f"Too few rows to learn from, so never predicted: class {', '.join(rare)}."
        )
    test = _TEST.share(rows) if classes else 0.0
    # Under --epsilon the noise would drown so few validation rows.
    validation = _VALIDATION.share(rows) if classes and not job.epsilon else 0.0
    census = Census(
        counts=counts,
        learned=learned,
        noise=total.noise,
        test_share=test if job.test_share is None else job.test_share,
        validation_share=validation if job.validation_share is None else job.validation_share,
        group_slots=slots,
        many_copies=site.sites > 1 and copies > 0.01 * rows,
    )
    return state.having(census)


STAGE = Stage("counting", count_rows)


def _group_slots(groups: Groups) -> Summing[int]:
    """Enough slots for 95% of the rows, as long as a sum keeps half the groups or 2,000."""
    sizes = np.searchsorted(_GROUP_SIZES, groups.sizes[groups.ordinals == 0], "right") - 1
    own = np.bincount(sizes, minlength=len(_GROUP_SIZES)).astype(float)
    total = yield Contribution(
        Kind.CLASS_COUNTS, own, sensitivity=1, min_noise=1, share=_SIZES_SHARE
    )
    counts = np.where(total.values > 3 * total.noise, total.values, 0)
    covered = counts @ np.minimum.outer(_GROUP_SIZES, _GROUP_SIZES)
    affordable = covered / _GROUP_SIZES >= min(counts.sum() / 2, 2000)
    return int(_GROUP_SIZES[min(np.argmax(covered >= 0.95 * covered[-1]), affordable.sum() - 1)])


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
    missed = (held == 0) & (expected > _MIN_EXPECTED_ROWS)
    absent = [name for name, is_absent in zip(classes, missed, strict=False) if is_absent]
    if absent:
        site.tell_owner(
            f"No row here has the class {', '.join(absent[:12])}{', …' * (len(absent) > 12)}, "
            "which is common elsewhere. If labels mean something else here, use --label-map."
        )


def _tell_of_categories(site: Site, state: State) -> None:
    columns = zip(state.encoding.columns.texts, state.encoding.categories, strict=True)
    for (name, categories), places in zip(
        columns, site.source(state.encoding).encoded.places, strict=True
    ):
        if categories and (share := np.mean(places == UNKNOWN)) > 0.1:
            site.tell_owner(
                f"{share:.0%} of column {name!r} here counts as missing: those values are rare, or "
                "are many and at no other site."
            )
        absent = [c for place, c in enumerate(categories) if not (places == place).any()]
        if len(places) >= 50 and OTHER not in categories and 2 * len(absent) >= len(categories) > 1:
            site.tell_owner(
                f"Column {name!r} here never has {', '.join(absent[:6])}, which other sites use. "
                "If they are only spelt otherwise here, write them the same way."
            )
