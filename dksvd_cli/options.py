"""Options that commands share. Each comes from a pydantic field, so it is described only once."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

from dksvd.base.errors import DksvdError
from dksvd.base.limits import WAIT_SECONDS
from dksvd.base.settings_files import read_toml
from dksvd.data.table import DAY_FIRST, MONTH_FIRST, SiteTables, is_number
from dksvd.engine.progress import Progress
from dksvd.files.locations import Location
from dksvd.files.reading import Reading, make_reading
from dksvd.methods import METHODS, job_fields
from dksvd_cli.output import progress_bar

if TYPE_CHECKING:
    from dksvd.pipeline.model import Model

DATA = "a file, a folder of images or of Parquet files, or a database URL"
_READING = {name: field for name, field in Reading.model_fields.items() if not field.exclude}
_JOINED = {
    "ignore",
    "keep",
    "categorical",
    "classes",
    "label_map",
    "class_weight",
}  # may be repeated


def _choices(name: str, field: Any) -> tuple[str, ...]:
    """The words that an option takes, if it takes no others. Their case does not count."""
    if name == "method":
        return tuple(METHODS)
    return get_args(field.annotation) if get_origin(field.annotation) is Literal else ()


def _add_fields(parser: argparse.ArgumentParser, title: str, fields: dict[str, Any]) -> Any:
    group = parser.add_argument_group(title)
    for name, field in fields.items():
        default = f" (default: {field.default})" if field.default else ""
        details: dict[str, Any] = {"metavar": name.split("_")[-1].upper()}
        if bool in (field.annotation, *get_args(field.annotation)):
            details = {"action": argparse.BooleanOptionalAction}
        elif choices := _choices(name, field):
            details = {"choices": choices, "type": str.lower}
        elif name in _JOINED or name in ("levels", "missing", "not_missing"):
            details["action"] = "append"
        words = f"{field.description}{default}".replace("%", "%%")
        flag = "--" + name.replace("_", "-")
        group.add_argument(flag, default=argparse.SUPPRESS, help=words, **details)
    return group


def _given(args: argparse.Namespace, fields: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in vars(args).items() if name in fields}
    return {name: ",".join(value) if name in _JOINED else value for name, value in given.items()}


def add_study_options(parser: argparse.ArgumentParser, *names: str) -> None:
    """For a job that trains nothing: these options, and those of protection and topology."""
    wanted = {*names, "label", "label_map", "group", "topology"}
    wanted |= {"protection", "epsilon", "delta", "colluders"}
    _add_fields(parser, "the job", {n: field for n, field in job_fields().items() if n in wanted})
    parser.set_defaults(job=None)
    add_wait_option(parser)


def add_wait_option(parser: argparse.ArgumentParser) -> None:
    words = "for a site that is away (default %(default)g)"
    parser.add_argument("--wait", type=float, default=WAIT_SECONDS, metavar="SECONDS", help=words)


def add_verbose_option(parser: argparse.ArgumentParser) -> None:
    words = "also print the method's own choices, and the traffic between sites"
    parser.add_argument("--verbose", action="store_true", help=words)


def is_member_folder(location: str, args: argparse.Namespace) -> bool:
    """As against data. Running sites read their own files, so no option may say how."""
    # A whole federation's folder counts, so that the error names the member's folder to give.
    if not any(Path(location, member, "roster.toml").is_file() for member in ("", "coordinator")):
        return False
    if given := _given(args, Reading.model_fields):
        flag = "--" + min(given).replace("_", "-")
        raise DksvdError(f"{flag} is for reading a file: give it to `dksvd serve` at each site")
    return True


def add_job_options(parser: argparse.ArgumentParser) -> None:
    group = _add_fields(parser, "the job", job_fields())
    group.add_argument("--job", type=Path, metavar="FILE.toml", help="these options, in a file")


def job_settings(args: argparse.Namespace) -> dict[str, Any]:
    """Only what the user set. The command line wins over the file."""
    written = read_toml(args.job) if args.job else {}
    settings = {key.lower().replace("-", "_"): value for key, value in written.items()}
    if unknown := settings.keys() - job_fields().keys():
        raise DksvdError(f"{args.job}: {min(unknown)} is not one of a job's settings")
    for name, value in settings.items():
        if _choices(name, job_fields()[name]):
            settings[name] = str(value).lower()
    return settings | _given(args, job_fields())


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    _add_fields(parser, "reading files (worked out from the file if not given)", _READING)


@contextmanager
def _encoding_bar() -> Iterator[Callable[[int, int], None]]:
    """It appears only once there is something to encode."""
    with ExitStack() as stack:
        bar = cache(lambda: stack.enter_context(progress_bar()))
        yield lambda done, total: bar()(
            Progress(stage="encoding", step=done, steps=total, exchanges=0)
        )


def reading_of(args: argparse.Namespace, **changes: Any) -> Reading:
    return make_reading(**{"progress": _encoding_bar} | _given(args, _READING) | changes)


def read_site(path: Location, test: Location | None, reading: Reading) -> SiteTables:
    from dksvd.files.tables import read_own_test, read_table

    table = read_table(path, reading)
    return table, read_table(test, reading, "test") if test else read_own_test(path, reading)


def reading_for(model: "Model", args: argparse.Namespace) -> Reading:
    """The reader must know a model's missing-value words, order of dates and encoder.

    The model itself sees to the missing-value numbers.
    """
    words = [
        f"{column}={code}" if column else code
        for column, codes in model.missing.items()
        if column != model.encoding.columns.label
        for code in codes
        if not is_number(code)
    ]
    orders = {DAY_FIRST, MONTH_FIRST}.intersection(model.encoding.columns.units.values())
    dates = getattr(args, "dates", orders.pop() if len(orders) == 1 else None)
    missing = [*getattr(args, "missing", ()), *words]
    return reading_of(args, missing=missing, dates=dates, expected=model.encoding)
