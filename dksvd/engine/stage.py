"""The interface between methods and the engine.

A step is a generator. It reads its site's rows and the shared state, yields a Contribution for each sum
it needs, is sent each Sum, and returns the next state. It draws only on seeded randomness, and
whatever it puts in the state must follow from the sums alone, so that all sites stay alike and a
step can be run again after a crash.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from dksvd.aggregation.contribution import Contribution, Selection
from dksvd.engine.job import Job
from dksvd.engine.site import Site
from dksvd.engine.state import State

Result = TypeVar("Result")
Summing: TypeAlias = Generator[Contribution | Selection, Any, Result]


@dataclass(frozen=True)
class Stage:
    name: str
    step: Callable[[Site, State], Summing[State]]
    repeats: int = 1
    budget: float = 1.0  # --epsilon: this stage's weight among the stages of its part of the run
    sums: int = 1  # in each step, for the estimate of a run's length
    # What the step divides the sparsity by, so that the audit can code rows as it does.
    thinning: Callable[[State], float] = lambda state: 1
    # The state to go on from without this step, after a dropout. None: the step cannot be missed.
    skip: Callable[[Job, State], State] | None = None


def shared_random(job: Job, state: State) -> np.random.Generator:
    """The same numbers at every site, and new ones at each step. Never for noise."""
    return np.random.default_rng([job.seed, state.step])
