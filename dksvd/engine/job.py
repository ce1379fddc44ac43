"""The settings of one training job. Each field is also a command option and a key of --job."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, ValidationError, model_validator

from dksvd.base.errors import DksvdError
from dksvd.base.limits import MAX_ATOMS, MAX_CLASSES, MAX_SPARSITY
from dksvd.base.records import Record, explain
from dksvd.data.table import value_key
from dksvd.methods import METHODS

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
Matrix = Annotated[tuple[tuple[float, ...], ...], BeforeValidator(_rows)]
Topology = Annotated[str, BeforeValidator(_edges)]


def _option(default: Any, description: str, **bounds: Any) -> Any:
    return Field(default, description=description, **bounds)


class Job(Record):
    """What to train, on which columns, and how the sites talk. None means chosen from the data."""

    label: Name | None = _option(None, "the class column, by name or position (1 first, -1 last)")
    ignore: Names = _option((), "columns to leave out")
    categorical: Names = _option((), "number columns to treat as categories")
    group: Name | None = _option(None, "a column, such as the patient, whose rows stay together")
    classes: Names = _option((), "the classes, so that rare ones are kept", max_length=MAX_CLASSES)
    label_map: Renames = _option({}, "labels to rename or merge, as OLD=NEW")
    class_weight: Weights = _option(
        {}, "'balanced', or the cost of missing each class as CLASS=WEIGHT"
    )
    test_share: float | None = _option(
        None, "share of rows set aside for evaluation (default 0.1, to 2,000 rows)", ge=0, le=0.5
    )
    validation_share: float | None = _option(
        None, "share of rows that settings and probabilities are chosen on", ge=0, le=0.5
    )

    method: str = _option("refined", " | ".join(METHODS))
    features: Literal["auto", "patches", "raw"] = _option(
        "auto", "patches: features from a patch dictionary, the default for images"
    )
    scaling: Literal["auto", "none", "center", "standard"] = _option(
        "auto", "what is done to columns before rows are scaled to length one"
    )
    atoms: int | None = _option(None, "atoms in all", ge=1, le=MAX_ATOMS)
    sparsity: int | None = _option(None, "atoms that code one row", ge=1, le=MAX_SPARSITY)
    iterations: int | None = _option(None, "iterations after the warm-up", ge=0, le=100_000)
    warmup: int | None = _option(None, "iterations of per-class K-SVD first", ge=0, le=100_000)
    gamma: float = _option(0.83, "dksvd: weight of the labels, γ in eq. 2", gt=0, le=1e4)
    beta: float = _option(1.0, "dksvd: ridge penalty, β in eq. 11", gt=0, le=1e9)
    first_classifier: Literal["federated", "local"] = _option(
        "federated", "dksvd: fit the first W from the sums, or at each site as in eq. 10-12"
    )
    decision: Literal["signed", "absolute"] = _option(
        "signed", "dksvd: the largest score wins, or the largest magnitude as in the paper"
    )
    seed: int = _option(0, "seeds the start and the splits; never the noise", ge=0, lt=2**63)
    schedule: Literal["block", "per-atom"] = _option(
        "block", "update all atoms in one message, or one by one as in the paper"
    )
    power_steps: int = _option(10, "per-atom: power-method steps an atom", ge=1, le=10_000)

    consensus: Literal["exact", "gossip"] = _option("exact", "how the sites add vectors")
    gossip_rounds: int | None = _option(
        None, "a fixed number of plain gossip rounds, as in the paper", ge=1, le=100_000
    )
    gossip_tolerance: float = _option(1e-6, "error allowed in a gossip sum", ge=1e-12, le=1e-3)
    topology: Topology = _option("complete", "complete | ring | line | star | random | a-b,b-c,...")
    mixing_weights: Matrix = _option(
        (), "gossip: a doubly stochastic matrix, rows split by ';', sites in name order"
    )
    allow_dropouts: bool = _option(False, "go on without a site that stays away")

    protection: Literal["default", "none"] = _option(
        "default", "default: masks, clipping, noise and support"
    )
    epsilon: float | None = _option(None, "differential privacy per row, for the run", gt=0, le=100)
    delta: float = _option(1e-6, "the δ that goes with --epsilon", ge=1e-9, le=1e-2)
    colluders: int = _option(1, "sites that may pool their noise shares in vain", ge=1)

    @property
    def protected(self) -> bool:
        return self.protection != "none"

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        per_atom, gossip = self.schedule == "per-atom", self.consensus == "gossip"
        weighted = self.class_weight if isinstance(self.class_weight, dict) else {}
        faults = {
            f"--method must be one of {', '.join(METHODS)}": self.method not in METHODS,
            "--sparsity cannot exceed --atoms": (self.sparsity or 0) > (self.atoms or MAX_ATOMS),
            "--schedule per-atom is for --method dksvd and ksvd": per_atom
            and self.method not in ("dksvd", "ksvd"),
            "--schedule per-atom shows rows to neighbours, so it needs --protection none": per_atom
            and self.protected,
            "--gossip-rounds and --mixing-weights need --consensus gossip": not gossip
            and bool(self.gossip_rounds or self.mixing_weights),
            "masks cannot cancel in fixed --gossip-rounds, so they need --protection none": bool(
                self.gossip_rounds and self.protected
            ),
            "--first-classifier local puts a site's own rows in its atoms, so it needs "
            "--protection none": self.first_classifier == "local" and self.protected,
            "--test-share and --validation-share together leave too few rows to train on": (
                self.test_share or 0
            )
            + (self.validation_share or 0)
            > 0.7,
            "a class needs a name: see --classes and --label-map": not all(
                map(str.strip, [*self.classes, *self.label_map.values()])
            ),
            "--class-weight names a class that --classes does not list": bool(
                self.classes and {*map(value_key, weighted)} - {*map(value_key, self.classes)}
            ),
            "--epsilon needs --consensus exact": bool(self.epsilon and gossip),
            "--epsilon cannot go with --protection none": bool(self.epsilon and not self.protected),
        }
        for message, found in faults.items():
            if found:
                raise ValueError(message)
        return self


def make_job(**settings: Any) -> Job:
    """A Job, or a one-line error."""
    try:
        return Job(**settings)
    except ValidationError as error:
        raise DksvdError(explain(error)) from None
