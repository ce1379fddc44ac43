"""Cloud K-SVD, the paper's baseline: a dictionary for each class, and the least residual wins.

Without labels all rows are one class, and this is plain federated dictionary learning.
"""

from dksvd.job import Job
from dksvd.methods.calibration import calibration_stage
from dksvd.methods.class_dictionaries import ksvd_stage, start_stage
from dksvd.training.stage import Stage
from dksvd.training.state import State

Memory = None


def stages(job: Job, state: State) -> list[Stage]:
    repeats = (job.warmup or 0) + (30 if job.iterations is None else job.iterations)
    learning = [start_stage(), ksvd_stage(job, state, repeats)]
    # --validation-share 0 asks for the paper's rule alone, with no regard to the classes' sizes.
    prior = 0.0 if job.validation_share == 0 else 0.5
    return [*learning, calibration_stage(prior)] if state.encoding.classes else learning
