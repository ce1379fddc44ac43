"""The coordinator: topology, mixing weights, sequencing and recovery. It sees no contribution."""

from typing import TYPE_CHECKING

from dksvd.base.lazy import lazy_exports

if TYPE_CHECKING:
    from coordinator.studies import describe, evaluate
    from coordinator.training import train
    from dksvd.simulation.federation import simulate

__all__ = ["describe", "evaluate", "simulate", "train"]
__getattr__ = lazy_exports(
    __name__,
    dict.fromkeys(["describe", "evaluate"], "coordinator.studies")
    | {"simulate": "dksvd.simulation.federation", "train": "coordinator.training"},
)
