"""One site's run: the stages in order, each step in three phases."""

from dataclasses import replace
from typing import Any

from dksvd.aggregation.aggregator import Aggregator
from dksvd.aggregation.contribution import Contribution, Kind, Selection, Sum
from dksvd.aggregation.mixing import Exchanges
from dksvd.base.errors import Refusal
from dksvd.data.columns import Columns
from dksvd.data.encoding import Encoding
from dksvd.engine.job import Job
from dksvd.engine.site import Site
from dksvd.engine.stage import Stage, Summing
from dksvd.engine.state import State
from dksvd.methods import load_method
from dksvd.steps import census, evaluation, images, moments
from dksvd.steps import vocabulary as names


def memory_type(job: Job) -> Any:
    return load_method(job.method).Memory


def first_state(job: Job, agreed: Columns) -> State:
    return State(encoding=Encoding(columns=agreed, label_map=job.label_map))


def plan_stages(job: Job, state: State) -> list[Stage]:
    """The run as far as it is known, with each stage's budget as a share of the whole.

    Later stages are sized from earlier sums, so the list grows; what has run does not change.
    """
    parts = [(0.01, [names.STAGE]), (0.005, [census.STAGE])]
    if state.census is not None:
        if images.wanted(job, state.encoding.columns):
            parts.append((images.BUDGET, images.stages(job, state)))
        else:
            parts.append((0.08, [moments.STAGE]))
    if state.moments is not None:
        left = 0.99 - sum(share for share, _ in parts)
        parts += [(left, load_method(job.method).stages(job, state)), (0.01, [evaluation.STAGE])]
    planned = []
    for share, stages in parts:
        weight = sum(stage.budget for stage in stages if stage.repeats)
        planned += [replace(s, budget=share * s.budget / weight) for s in stages if s.repeats]
    return planned


class Trainer:
    """Call code, consensus and update in turn until finished."""

    def __init__(self, site: Site, aggregator: Aggregator, state: State) -> None:
        self.site, self.aggregator, self.state = site, aggregator, state
        self.stages = plan_stages(site.job, state)
        self._step: Summing[State] | None = None
        self._sum: Sum | None = None
        self._next: Contribution | State = state
        self._sums, self._share = 0, 0.0

    @property
    def finished(self) -> bool:
        return self.state.stage >= len(self.stages)

    @property
    def stage(self) -> Stage:
        return self.stages[self.state.stage]

    def code(self) -> None:
        """Sparse coding: the local work up to the step's first release."""
        self._step = self.stage.step(self.site, self.state)
        self._sum, self._sums, self._share = None, 0, 0.0
        self._resume()

    def consensus(self) -> Exchanges[None]:
        """Sum the usage counts, if the step has any, and then the contribution they allow."""
        while isinstance(self._next, Contribution):
            self._sum = yield from self._add(self._next)
            if self._next.kind is not Kind.USAGE:
                return
            self._resume()

    def update(self) -> Exchanges[None]:
        """Atom update. Set-up steps and the per-atom schedule need further sums within it."""
        if isinstance(self._next, Contribution):
            self._resume()
        while isinstance(self._next, Contribution):
            self._sum = yield from self._add(self._next)
            self._resume()
        self._advance(self._next)

    def skip(self) -> None:
        """Pass over a step whose sum may have been seen with another set of sites."""
        if self.stage.skip is None:
            raise Refusal(
                f"the step '{self.stage.name}' may have been summed with the missing site, and "
                "summing it again without would show that site's share: bring the site back"
            )
        self._advance(self.stage.skip(self.site.job, self.state))

    def _resume(self) -> None:
        assert self._step is not None
        try:
            request = self._step.send(self._sum)
            while isinstance(request, Selection):
                request = self._step.send(
                    self.aggregator.select(request, *self._spend(request.share))
                )
            self._next = request
        except StopIteration as end:
            self._next = end.value

    def _add(self, release: Contribution) -> Exchanges[Sum]:
        return self.aggregator.add(release, *self._spend(release.share))

    def _spend(self, share: float) -> tuple[str, float]:
        """The next request's place in the run, and its share of the run's privacy budget."""
        self._sums += 1
        self._share += share
        if self.site.job.epsilon and max(self._share, self.spent) > 1 + 1e-9:
            raise Refusal(f"the stage '{self.stage.name}' would exceed the privacy budget")
        return f"{self.state.step}.{self._sums}", share * self.stage.budget / self.stage.repeats

    @property
    def spent(self) -> float:
        """The share of the privacy budget that is gone once the present step is done."""
        return self.state.spent + self.stage.budget / self.stage.repeats

    def _advance(self, state: State) -> None:
        spent = self.spent
        self.state = state.replace(step=state.step + 1, iteration=state.iteration + 1, spent=spent)
        self.stages = plan_stages(self.site.job, self.state)
        if self.state.iteration >= self.stage.repeats:
            self.state = self.state.replace(stage=state.stage + 1, iteration=0)
