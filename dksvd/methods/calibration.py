"""Turning scores into probabilities on the validation rows, and weighting the classes."""

import math

import numpy as np

from dksvd.classifier import softmax
from dksvd.data.table import value_key
from dksvd.job import Job
from dksvd.privacy.releases import Kind, Release
from dksvd.training.site import Site
from dksvd.training.stage import Stage, Summing
from dksvd.training.state import State

_SHARPNESSES = 2.0 ** np.arange(-1, 6.5, 0.5)


def calibrate(site: Site, state: State) -> Summing[State]:
    assert state.classifier is not None and state.census is not None
    classifier = state.classifier.but(sharpness=1.0, bias=None)
    sharpness = 8.0
    if state.census.validation_share:
        losses = np.zeros(len(_SHARPNESSES))
        for rows in site.rows(state, "validation").blocks():
            scores = classifier.logits(rows.embedded(classifier.embedding))
            for place, candidate in enumerate(_SHARPNESSES):
                right = softmax(candidate * scores)[np.arange(len(rows)), rows.labels]
                losses[place] -= np.log(np.maximum(right, math.exp(-8))).sum() / 8
        total = yield Release(Kind.VALIDATION, losses, math.sqrt(len(losses)), blur=0.25)
        sharpness = float(_SHARPNESSES[total.values.argmin()])
    bias = class_bias(site.job, state)
    return state.but(classifier=classifier.but(sharpness=sharpness, bias=bias))


def class_bias(job: Job, state: State) -> np.ndarray | None:
    """Weighting a class by w is the same as adding log w to its calibrated logit."""
    assert state.census is not None
    if job.class_weight == "balanced":
        return -np.log(np.maximum(state.census.counts, 1))
    weights = {value_key(name): weight for name, weight in job.class_weight.items()}
    return np.log([weights.get(value_key(name), 1.0) for name in state.encoding.classes])


STAGE = Stage("calibration", calibrate, budget=0.01, skip=lambda job, state: state)
