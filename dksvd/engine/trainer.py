"""One site's run: the stages in order, and each step in three phases."""

from collections.abc import Callable

from dksvd.aggregation.aggregator import Aggregator
from dksvd.aggregation.contribution import Contribution, Selection, Sum
from dksvd.aggregation.mixing import Exchanges
from dksvd.base.errors import Refusal
from dksvd.engine.progress import Progress
from dksvd.engine.site import Site
from dksvd.engine.stage import Stage, Summing
from dksvd.engine.state import State

Planner = Callable[[State], list[Stage]]
"""Gives the run as far as it is known, with each stage's budget as a share of the whole.

Later stages are sized from earlier sums, so the list grows. What has run does not change.
"""


class Trainer:
    """Call code, consensus and update in turn until finished."""

    def __init__(self, site: Site, aggregator: Aggregator, plan: Planner, state: State) -> None:
        self.site, self.aggregator, self._plan = site, aggregator, plan
        self.restore(state)

    def restore(self, state: State) -> None:
        self.state, self.stages = state, self._plan(state)
        self._next: Contribution | State = state

    @property
    def finished(self) -> bool:
        return self.state.stage >= len(self.stages)

    @property
    def stage(self) -> Stage:
        return self.stages[self.state.stage]

    @property
    def spent(self) -> float:
        """The share of the privacy budget that is gone once the present step is done."""
        if self.stage.unused_rows:
            return max(self.state.spent, 1.0)
        return self.state.spent + self.stage.budget / self.stage.repeats

    @property
    def progress(self) -> Progress:
        rounds = self.aggregator.usual_rounds
        return Progress(
            stage="" if self.finished else self.stage.name,
            step=self.state.step,
            steps=sum(stage.repeats for stage in self.stages),
            exchanges=rounds * sum(stage.repeats * stage.sums for stage in self.stages),
        )

    def code(self) -> None:
        """The local work up to the step's first contribution, such as sparse coding."""
        self._step: Summing[State] = self.stage.step(self.site, self.state)
        self._sum: Sum | None = None
        self._requests, self._share = 0, 0.0
        self._resume()

    def consensus(self) -> Exchanges[None]:
        """Sum any preliminary contributions, and then the step's main one."""
        while isinstance(self._next, Contribution):
            self._sum = yield from self.aggregator.add(self._next, *self._spend(self._next.share))
            if not self._next.preliminary:
                return
            self._resume()

    def update(self) -> Exchanges[None]:
        """From the sum to the next state. Some steps need further sums on the way."""
        while isinstance(self._next, Contribution):
            self._resume()
            yield from self.consensus()
        self._advance(self._next)

    def skip(self) -> None:
        """Pass over a step whose sum may have been seen with another set of sites."""
        if self.stage.skip is None:
            raise Refusal(
                f"the step '{self.stage.name}' may have been summed with the missing site, and "
                "summing it again without would show that site's share: bring the site back"
            )
        self._advance(self.stage.skip(self.state))

    def _resume(self) -> None:
        try:
            request = self._step.send(self._sum)
            while isinstance(request, Selection):
                selected = self.aggregator.select(request, *self._spend(request.share))
                request = self._step.send(selected)
            self._next = request
        except StopIteration as end:
            self._next = end.value

    def _spend(self, share: float) -> tuple[str, float]:
        """The next request's place in the run, and its share of the run's privacy budget."""
        self._requests += 1
        self._share += share
        if self.site.job.epsilon and max(self._share, self.spent) > 1 + 1e-9:
            raise Refusal(f"the stage '{self.stage.name}' would exceed the privacy budget")
        return f"{self.state.step}.{self._requests}", share * self.stage.budget / self.stage.repeats

    def _advance(self, state: State) -> None:
        counters = {"step": state.step + 1, "iteration": state.iteration + 1, "spent": self.spent}
        self.restore(state.replace(**counters))
        if self.state.iteration >= self.stage.repeats:
            self.state = self.state.replace(stage=state.stage + 1, iteration=0)
