"""The settings that every method shares. Each field is a command option and a key of --job."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, model_validator

from dksvd.aggregation.safeguards import Level, Safeguards
from dksvd.base.limits import MAX_CLASSES
from dksvd.base.records import Record
from dksvd.data.schema import Schema
from dksvd.data.table import value_key

DEFAULT_METHOD = "auto"
MAX_FOLDS = 30  # every site keeps each fold's model until the end
_MAX_HELD_OUT = 0.7

Name = Annotated[str, BeforeValidator(str)]
"""People write classes and column positions as numbers."""


def _listed(given: Any) -> Any:
    if isinstance(given, str | int):
        return [item.strip() for item in str(given).split(",") if item.strip()]
    return given


def _paired(given: Any) -> Any:
    if not isinstance(given, str) or given == "balanced":
        return given
    if not all("=" in item for item in _listed(given)):
        raise ValueError("write pairs as A=B, with commas between them")
    return dict(item.rsplit("=", 1) for item in _listed(given))


def _levels(given: Any) -> Any:
    if not isinstance(given, str | list | tuple):
        return given
    entries = [entry.partition("=") for entry in ([given] if isinstance(given, str) else given)]
    if not all(equals for _, equals, _ in entries):
        raise ValueError("write COLUMN=a,b,c")
    return {column.strip(): values for column, _, values in entries}


def _rows(given: Any) -> Any:
    return (
        [row.replace(",", " ").split() for row in given.split(";")]
        if isinstance(given, str)
        else given
    )


def _edges(given: Any) -> Any:
    if isinstance(given, list | tuple):
        return ",".join(
            edge if isinstance(edge, str) else ":".join(map(str, edge)) for edge in given
        )
    return given


# A file or a Python caller gives lists and tables; a command line gives their text forms.
Names = Annotated[tuple[Name, ...], BeforeValidator(_listed)]
Renames = Annotated[dict[Name, Name], BeforeValidator(_paired)]
Weights = Annotated[dict[Name, PositiveFloat] | Literal["balanced"], BeforeValidator(_paired)]
Levels = Annotated[
    dict[Name, Annotated[Names, Field(min_length=1, max_length=MAX_CLASSES)]],
    BeforeValidator(_levels),
]
Matrix = Annotated[tuple[tuple[float, ...], ...], BeforeValidator(_rows)]
Topology = Annotated[str, BeforeValidator(_edges)]


def option(default: Any, description: str, **bounds: Any) -> Any:
    return Field(default, description=description, **bounds)


class Job(Record):
    """What to train, on which columns, and how the sites talk. None means chosen from the data."""

    NEEDS_LABELS: ClassVar[bool] = True
    LEARNS: ClassVar[bool] = True

    label: Name | None = option(None, "the class column, by name or position (1 first, -1 last)")
    ignore: Names = option((), "columns to leave out")
    categorical: Names = option((), "number columns to treat as categories")
    levels: Levels = option({}, "a column's categories, as COLUMN=a,b,c, so that all are kept")
    keep: Names = option((), "number columns to use although they look like record numbers")
    group: Name | None = option(None, "a column, such as the patient, whose rows count as one")
    classes: Names = option((), "the classes, so that rare ones are kept", max_length=MAX_CLASSES)
    label_map: Renames = option({}, "labels to rename or merge, as OLD=NEW")
    class_weight: Weights = option(
        {}, "'balanced', or the cost of missing each class as CLASS=WEIGHT"
    )
    test_share: float | None = option(
        None, "share of rows set aside for evaluation (default 0.1, to 2,000 rows)", ge=0, le=0.5
    )
    validation_share: float | None = option(
        None, "share of rows that settings and probabilities are chosen on", ge=0, le=0.5
    )
    folds: int | None = option(
        None, "cross-validate in so many folds, in place of test rows", ge=2, le=MAX_FOLDS
    )
    leave_site_out: bool = option(False, "score each site's rows by a model of the other sites")

    method: str = option(DEFAULT_METHOD, "the learning method")
    features: Literal["auto", "patches", "raw"] = option(
        "auto", "patches: features from a patch dictionary, the default for images"
    )
    iterations: int | None = option(None, "iterations of the method", ge=0, le=100_000)
    seed: int = option(0, "seeds the start and the splits; never the noise", ge=0, lt=2**63)

    consensus: Literal["exact", "gossip"] = option("exact", "how the sites add vectors")
    gossip_rounds: int | None = option(
        None, "a fixed number of plain gossip rounds, as in the paper", ge=1, le=100_000
    )
    gossip_tolerance: float = option(1e-6, "error allowed in a gossip sum", ge=1e-12, le=1e-3)
    topology: Topology = option("complete", "complete | ring | line | star | random | a-b,b-c,...")
    mixing_weights: Matrix = option(
        (), "gossip: a doubly stochastic matrix, rows split by ';', sites in name order"
    )
    allow_dropouts: bool = option(False, "go on without a site that stays away")

    protection: Literal["default", "none"] = option(
        "default", "none turns off the masks, clipping, noise and minimum support"
    )
    epsilon: float | None = option(
        None, "differential privacy per row or group, for the run", gt=0, le=100
    )
    delta: float = option(1e-6, "the δ that goes with --epsilon", ge=1e-9, le=1e-2)
    colluders: int = option(1, "sites that may pool what they know of the noise", ge=1)

    @property
    def protected(self) -> bool:
        return self.protection != "none"

    @property
    def safeguards(self) -> Safeguards:
        level: Level = "epsilon" if self.epsilon else self.protection
        return Safeguards(level, self.epsilon, self.delta, self.colluders)

    @property
    def cross_validated(self) -> bool:
        return bool(self.folds) or self.leave_site_out

    def fitted_to(self, schema: Schema) -> Self:
        """The job as a site with these columns reads it."""
        return self

    def conflicts(self) -> dict[str, bool]:
        """Each message, and whether it applies. A method adds those of its own options."""
        gossip = self.consensus == "gossip"
        held_out = (self.test_share or 0) + (self.validation_share or 0)
        weighted = self.class_weight if isinstance(self.class_weight, dict) else {}
        unlisted = {*map(value_key, weighted)} - {*map(value_key, self.classes)}
        return {
            "--gossip-rounds and --mixing-weights need --consensus gossip": bool(
                not gossip and (self.gossip_rounds or self.mixing_weights)
            ),
            "masks cannot cancel in fixed --gossip-rounds, so they need --protection none": bool(
                self.gossip_rounds and self.protected
            ),
            "--test-share and --validation-share together leave too few rows to train on": (
                held_out > _MAX_HELD_OUT
            ),
            "choose one of --folds, --leave-site-out and --test-share": (
                sum(map(bool, [self.folds, self.leave_site_out, self.test_share])) > 1
            ),
            "--folds and --leave-site-out cannot go with --allow-dropouts": (
                self.cross_validated and self.allow_dropouts
            ),
            "a class needs a name: see --classes and --label-map": not all(
                map(str.strip, [*self.classes, *self.label_map.values()])
            ),
            "--class-weight names a class that --classes does not list": bool(
                self.classes and unlisted
            ),
            "--epsilon needs --consensus exact": bool(self.epsilon and gossip),
            "--epsilon cannot go with --protection none": bool(self.epsilon and not self.protected),
        }

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        for message, applies in self.conflicts().items():
            if applies:
                raise ValueError(message)
        return self
