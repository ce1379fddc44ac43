"""Cloud K-SVD, the paper's baseline: a dictionary for each class, and the least residual wins.

Without labels all rows are one class, and this is plain federated dictionary learning.
"""

from dataclasses import replace
from functools import partial

from dksvd.engine.job import Job
from dksvd.engine.site import Site
from dksvd.engine.stage import Stage, Summing
from dksvd.engine.state import State
from dksvd.methods.dictionary.class_dictionaries import (
    Shape,
    iterate,
    ksvd_stage,
    start_stage,
    usual_shape,
)
from dksvd.steps.calibration import calibration_stage

Memory = None

# Finding outliers makes an iteration several times slower, so only the last ones leave them out.
# Ten are enough for the atoms to forget them.
_SCREENED = 10


def stages(job: Job, state: State) -> list[Stage]:
    repeats = (job.warmup or 0) + (30 if job.iterations is None else job.iterations)
    learning = ksvd_stage(job, state, repeats, screened=_SCREENED if state.encoding.classes else 0)
    if state.encoding.classes:
        # --validation-share 0 asks for the paper's rule alone, whatever the classes' sizes.
        prior = 0.0 if job.validation_share == 0 else 0.5
        return [start_stage(_telling_apart), learning, calibration_stage(prior)]
    if job.schedule == "per-atom":
        return [start_stage(), learning]
    step, thinning = partial(_anneal, repeats=repeats), partial(_thinning, repeats=repeats)
    return [start_stage(_close_fitting), replace(learning, step=step, thinning=thinning)]


def _telling_apart(job: Job, state: State) -> Shape:
    """With a sparsity near the number of features, every class would fit every row."""
    shape = usual_shape(job, state)
    spanning = 2 * shape.sparsity > shape.scaler.width
    return replace(shape, code_penalty=0.1) if spanning else shape


def _close_fitting(job: Job, state: State) -> Shape:
    return replace(usual_shape(job, state), order_recursive=True)


def _thinning(state: State, repeats: int) -> float:
    return max(1, repeats / (3 * (state.iteration + 1)))


def _anneal(site: Site, state: State, repeats: int) -> Summing[State]:
    """For the least residual soon: sparsity and batches grow, and the stride starts long.

    Sparsity 1 spreads the atoms over the rows. Each atom's own coefficients hold it back, so it
    gains from overshooting its power step until the run settles.
    """
    assert state.classifier is not None
    done = (state.iteration + 1) / repeats
    rows = max(2048, 16 * len(state.classifier.atoms) * 8 ** (done - 0.8))
    if site.job.protected:
        rows *= 16 if site.job.epsilon else 2  # more rows, against the same noise
    return iterate(site, state, repeats, rows, _thinning(state, repeats), stride=1.8 - 1.1 * done)
