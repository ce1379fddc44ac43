"""Learning image features from sums across sites."""

from dksvd.data.columns import Columns
from dksvd.job import Job
from dksvd.training.stage import Stage
from dksvd.training.state import State

BUDGET = 0.15


def wanted(job: Job, agreed: Columns) -> bool:
    return False


def stages(job: Job, state: State) -> list[Stage]:
    """The last stage sets state.patches and state.moments."""
    raise NotImplementedError
