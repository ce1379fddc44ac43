"""The interface between methods and the engine.

A step is a generator. It reads its site's rows and the shared state, yields a Contribution for each
sum that it needs, is sent each Sum, and returns the next state. It draws only on seeded randomness,
and whatever it puts in the state must follow from the sums alone. All sites then stay alike, and a
step can be run again after a crash.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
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
    budget: float = 1.0  # under --epsilon, its weight among the stages of its part of the run
    sums: int = 1  # in each step, for the estimate of a run's length
    # After a dropout, the state to go on from without this step. None if it cannot be missed.
    skip: Callable[[State], State] | None = None


def shared_random(job: Job, state: State) -> np.random.Generator:
    """The same numbers at every site, and new ones at each step. Never for noise."""
    return np.random.default_rng([job.seed, state.step])


def spending(share: float, sums: Summing[Result]) -> Summing[Result]:
    """Run sums, whose own shares add to one, on this share of the step's privacy budget."""
    try:
        request = next(sums)
        while True:
            request = sums.send((yield replace(request, share=share * request.share)))
    except StopIteration as end:
        return end.value
