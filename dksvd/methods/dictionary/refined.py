"""The default method: K-SVD for each class, then the dictionaries trained against each other.

This file sizes the run from the federation's counts and moments. The learning is in contrast.py.
"""

import math
from dataclasses import replace

import numpy as np

from dksvd.engine.job import Job
from dksvd.engine.site import batch_limit
from dksvd.engine.stage import Stage
from dksvd.engine.state import State
from dksvd.methods.dictionary import contrast
from dksvd.methods.dictionary.class_dictionaries import (
    Shape,
    chosen_scaler,
    ksvd_stage,
    share_atoms,
    start_stage,
)
from dksvd.methods.dictionary.contrast import Course, contrast_stage
from dksvd.methods.dictionary.outliers import CROWDED_MAX_LOGIT_GAP, MAX_LOGIT_GAP
from dksvd.methods.dictionary.ridge import ridge_stage
from dksvd.steps.calibration import calibration_stage

Memory = contrast.Memory

_METRIC_FEATURES = 128  # the most for which a metric, of features² values, is learned


def shape(job: Job, state: State) -> Shape:
    assert state.census is not None
    scaler, counts = chosen_scaler(job, state), state.census.training
    rows = state.census.learning if _returning(state) else counts
    # Every site repeats the work on all atoms at each step, so many classes get fewer each.
    most = np.clip(min(4096, 2**20 // scaler.width) // len(counts), 8, 64)
    sizes = share_atoms(job, state, np.clip(2 * np.sqrt(counts), 1, most).astype(int), rows)
    features = len(scaler.gain)
    sparsity = min(features / 2, np.clip(0.75 * math.sqrt(features), 8, 12), sizes.max())
    return Shape(scaler, sizes, job.sparsity or max(1, int(sparsity)), _penalty(job, state))


def _returning(state: State) -> bool:
    """Whether the validation rows are so many that they go back into training after calibration."""
    assert state.census is not None
    return state.census.validation_share > 0.05


def _crowded(job: Job, state: State) -> bool:
    """More classes than features: each class's atoms span much of its neighbours' space."""
    assert state.census is not None and state.moments is not None
    return not job.epsilon and len(state.moments.mean) < len(state.census.counts)


def _penalty(job: Job, state: State) -> float:
    assert state.moments is not None
    features = len(state.moments.mean)
    usual = min(0.1, 10 / features)  # a few atoms cannot span a wide space, so it needs less
    return max(usual, min(0.3, 6 / features)) if _crowded(job, state) else usual


def _course(job: Job, state: State) -> Course:
    assert state.census is not None and state.moments is not None
    features, rows = len(state.moments.mean), state.census.training.sum()
    if job.epsilon:
        # The noise does not shrink with the batch, and grows with the number of steps.
        steps = 20 if job.iterations is None else job.iterations
        return Course(steps, batch_limit(features), 0.2, 8.0, steps)
    steps = int(np.clip(0.4 * math.sqrt(rows), 90, 200))
    steps = steps if job.iterations is None else job.iterations
    atoms = len(state.classifier.atoms) if state.classifier else 0
    batch, sharpness = max(4096, 2 * atoms), float(np.clip(1.5 * math.log2(features), 8, 12))
    gap = MAX_LOGIT_GAP
    if _crowded(job, state) and features <= _METRIC_FEATURES:
        # An atom moves only if enough doubtful rows use it, and narrow rows cost little.
        batch = max(batch, min(8 * atoms, 16_384))
        # The penalty adds to every class's residual, which draws their logarithms together.
        sharpness = max(sharpness, 55 * _penalty(job, state))
        gap = CROWDED_MAX_LOGIT_GAP
    batch = min(batch, batch_limit(features))
    learns_metric = job.scaling == "auto" and 1 < features <= _METRIC_FEATURES
    return Course(
        steps, batch, 0.2, sharpness, steps, learns_metric=learns_metric, max_logit_gap=gap
    )


def stages(job: Job, state: State) -> list[Stage]:
    course, warmup = _course(job, state), 6 if job.warmup is None else job.warmup
    returning = _returning(state)
    last_steps = course.steps // 3 if returning else 0
    first = replace(course, steps=course.steps - last_steps)
    # Gentle, and in a fixed metric, so that the calibration still holds afterwards.
    last = replace(
        course, steps=last_steps, rate=0.3 * course.rate, part="learning", learns_metric=False
    )
    return [
        start_stage(shape),
        ksvd_stage(
            job, state, warmup, rows=2 * course.rows, budget=0.3, thinning=4, screened=warmup
        ),
        contrast_stage("refining", first),
        ridge_stage(state, "train"),
        calibration_stage(),
        contrast_stage("refining on all rows", last, budget=0.5),
        ridge_stage(state, "learning", repeats=int(returning)),
    ]
