"""What a learning method is: a job with options of its own, which plans its stages."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, SerializeAsAny, ValidationError

from dksvd.base.errors import DksvdError
from dksvd.base.records import explain
from dksvd.engine.job import DEFAULT_METHOD, Job
from dksvd.engine.stage import Stage
from dksvd.engine.state import State

METHODS: dict[str, type["Method"]] = {}
"""Every method that has been defined, by name."""

_BYTES_PER_FEATURE = 8000  # for the histograms of the columns, and a share of a batch


@dataclass(frozen=True)
class Demand:
    """What a job asks of a site, for its policy to judge."""

    memory_bytes: int
    iterations: int
    atoms: int = 0
    unset: tuple[str, ...] = ()  # the options of size that will be chosen from the sums


class Method(Job):
    """A subclass with a NAME is a method. Its fields become options of every command."""

    NAME: ClassVar[str]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "NAME" in vars(cls):
            METHODS[cls.NAME] = cls

    @abstractmethod
    def stages(self, state: State) -> list[Stage]:
        """The stages between set-up and evaluation. They leave a Predictor in the state.

        The state has a Census and Moments. This is called again after each step, so a stage may
        be sized from what earlier ones found.
        """

    def demand(self, features: int, classes: int, state: State | None = None) -> Demand:
        """Asked before the first step, and again as the state tells more of the job's size."""
        unset = ("--iterations",) if self.iterations is None else ()
        return Demand(_BYTES_PER_FEATURE * features, self.iterations or 0, unset=unset)


def _as_its_method(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    name = str(settings.get("method", DEFAULT_METHOD))
    if name not in METHODS:
        raise ValueError(f"--method must be one of {', '.join(METHODS)}")
    for key in settings.keys() - METHODS[name].model_fields.keys():
        if key in job_fields():
            raise ValueError(f"--method {name} does not take --{key.replace('_', '-')}")
    return METHODS[name](**settings)


AnyMethod = Annotated[SerializeAsAny[Method], BeforeValidator(_as_its_method)]
"""For a record's field that holds a job."""


def make_job(**settings: Any) -> Method:
    """The job of the method that the settings name, or a one-line error."""
    try:
        return _as_its_method(settings)
    except ValueError as error:
        cause = explain(error) if isinstance(error, ValidationError) else str(error)
        raise DksvdError(cause) from None


def job_fields() -> dict[str, Any]:
    """The options of all methods together."""
    return {name: field for kind in METHODS.values() for name, field in kind.model_fields.items()}
