"""The templates of the HTML pages. Whatever they are given is written as text."""

from collections.abc import Callable
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from dksvd.report.text import counted, printable, shortened


def template(name: str, **filters: Callable[..., Any]) -> Template:
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(counted=counted, shortened=shortened, formatted=format, **filters)
    environment.tests["left_out"] = lambda note: note.startswith("left out")
    environment.tests["warning"] = lambda note: note.startswith("Warning:")
    return environment.get_template(name)
