"""The coordinator: topology, mixing weights, sequencing and recovery. It sees no contribution."""

from typing import TYPE_CHECKING

from dksvd.base.lazy import lazy_exports

if TYPE_CHECKING:
    from coordinator.training import train
    from dksvd.simulation.federation import simulate

__all__ = ["simulate", "train"]
__getattr__ = lazy_exports(
    __name__, {"simulate": "dksvd.simulation.federation", "train": "coordinator.training"}
)
