"""The learning methods. A method is a module with `stages(job, state)` and a `Memory` record."""

from importlib import import_module
from types import ModuleType

METHODS = ("refined", "dksvd", "ksvd")


def load_method(name: str) -> ModuleType:
    """Imported on use, so that reading a job's settings does not load the compiler."""
    return import_module(f"{__name__}.{name}")
