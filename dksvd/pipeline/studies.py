"""The jobs that train nothing. Sites admit, count and charge them as they do any other."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, ValidationError

from dksvd.base.errors import DksvdError, Refusal
from dksvd.base.records import explain
from dksvd.data.schema import Schema
from dksvd.data.table import counterparts
from dksvd.engine.stage import Stage, budgeted
from dksvd.engine.state import Census, State
from dksvd.methods import Demand, Method, make_job
from dksvd.models.scaler import Moments
from dksvd.steps import census, cohort, columns, consistency, vocabulary

# The shares of the privacy budget in describing. The counts by class get what is left.
_NAMES, _COUNTS, _QUANTILES, _CONSISTENCY = 0.1, 0.03, 0.35, 0.02


class Study(Method):
    """Its stages are the whole run, and it sets no rows aside."""

    NEEDS_LABELS: ClassVar[bool] = False
    LEARNS: ClassVar[bool] = False

    test_share: float | None = Field(0.0, ge=0, le=0)
    validation_share: float | None = Field(0.0, ge=0, le=0)
    folds: None = None
    leave_site_out: Literal[False] = False

    def demand(self, features: int, classes: int, state: State | None = None) -> Demand:
        return Demand(super().demand(features, classes, state).memory_bytes, iterations=0)


class Description(Study):
    """`dksvd describe`."""

    method: Literal["describe"]

    def stages(self, state: State) -> list[Stage]:
        parts = [(_NAMES, [vocabulary.STAGE]), (_COUNTS, [census.STAGE])]
        agreed = state.encoding.columns
        if state.get(Census) and not (agreed.image_shape or agreed.encoder):
            parts.append((_QUANTILES, [columns.STAGE]))
        if state.get(Moments) and not self.epsilon:  # whose noise would raise false alarms
            parts.append((_CONSISTENCY, [consistency.STAGE]))
        return budgeted([*parts, (1 - sum(share for share, _ in parts), [cohort.STAGE])])

    def fitted_to(self, schema: Schema) -> Self:
        """No one would read about an encoder's features, so its column gives way to any others."""
        if (encoder := schema.encoder) is None:
            return self
        unused = {encoder.column, *encoder.features, schema.label_slot}
        unused |= {schema.find(name) for name in (self.label, self.group, *self.ignore) if name}
        others = schema.kinds.keys() - unused
        return self.replace(ignore=(*self.ignore, encoder.column)) if others else self


class Validation(Study):
    """`dksvd evaluate` across sites. The model itself travels beside the job."""

    method: Literal["evaluate"]
    model_sha256: str = Field(pattern="^[0-9a-f]{64}$")  # so an approval is for one model
    columns: tuple[str, ...] | None  # those that the model takes; None for an image's pixels

    def stages(self, state: State) -> list[Stage]:
        raise NotImplementedError("the stages need the model: see dksvd.pipeline.validation")

    def fitted_to(self, schema: Schema) -> Self:
        """A site's other columns need not be fit for use."""
        if self.columns is None:
            return self
        own = counterparts(self.columns, schema.kinds)
        if lacking := [name for name in self.columns if name not in own]:
            raise Refusal(f"it offers no column {lacking[0]!r}, which the model needs")
        used = set(own.values())
        others = [name for name in schema.kinds if name not in used]
        return self.replace(ignore=others, keep=sorted(used & schema.record_numbers))


_STUDIES: dict[str, type[Study]] = {"describe": Description, "evaluate": Validation}


def make_any_job(**settings: Any) -> Method:
    """A job of any kind, or a one-line error."""
    kind = _STUDIES.get(str(settings.get("method")))
    try:
        return kind(**settings) if kind else make_job(**settings)
    except ValidationError as error:
        raise DksvdError(explain(error)) from None


AnyJob = Annotated[
    SerializeAsAny[Method],
    BeforeValidator(lambda job: make_any_job(**job) if isinstance(job, dict) else job),
]
"""For a record's field that holds one."""
