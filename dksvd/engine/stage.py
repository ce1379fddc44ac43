"""The interface between methods and the engine.

A step is a generator. It reads its site's rows and the shared state, yields a Contribution for each
sum that it needs, is sent each Sum, and returns the next state. It draws only on seeded randomness,
and whatever it puts in the state must follow from the sums alone. All sites then stay alike, and a
step can be run again after a crash.
"""

from collections.abc import Callable, Generator, Iterable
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
    # It sums only rows that no stage has summed since the census, so it may spend all that the
    # census left, whatever the other rows have spent. This is parallel composition.
    unused_rows: bool = False


def local_stage(name: str, change: Callable[[State], State]) -> Stage:
    """A stage that sums nothing: each site works out the same next state by itself."""

    def step(site: Site, state: State) -> Summing[State]:
        yield from ()
        return change(state)

    return Stage(name, step, budget=0, sums=0, skip=change)


def budgeted(parts: Iterable[tuple[float, list[Stage]]]) -> list[Stage]:
    """Each part's stages divide its share of the privacy budget by their weights."""
    planned = []
    for share, stages in parts:
        weight = sum(stage.budget for stage in stages if stage.repeats)
        planned += [replace(s, budget=share * s.budget / weight) for s in stages if s.repeats]
    return planned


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
