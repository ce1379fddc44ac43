"""Which columns a job uses: each site makes an offer from its schema, and the offers are merged."""

import difflib
from collections import defaultdict
from collections.abc import Mapping
from typing import Literal

import numpy as np

from dksvd.base.errors import DksvdError, Refusal
from dksvd.base.limits import MAX_CLASSES, MAX_FEATURES
from dksvd.base.records import Record
from dksvd.data.columns import Columns
from dksvd.data.encoder import Encoder
from dksvd.data.schema import FEW_VALUES, Schema, Variety
from dksvd.data.table import DATE, DATE_UNITS, FLAG, comparable, counterparts, described, name_key
from dksvd.engine.job import Job

ColumnKind = Literal["number", "text", "varied", "identifier", "record number", "empty", "encoded"]
"""varied is text with over twenty values. An encoded column stands for its encoder's features."""


class Offer(Record):
    """All that a site says about its file: no value and no count."""

    label: str | None
    columns: dict[str, ColumnKind]
    ignored: tuple[str, ...] = ()  # the names in --ignore that match a column here
    image_shape: tuple[int, int, int] | None = None
    numbered: int = 0
    units: dict[str, str] = {}  # from the schema, for the label and the columns on offer
    missing: dict[str, tuple[str, ...]] = {}  # the owner's codes, by column; "" is any column
    thinning: int = 1  # as in Schema
    encoder: Encoder | None = None

    def require_covers(self, columns: Columns) -> None:
        """A site does not take the coordinator's word that a column is fit to use."""
        if columns.encoder and not (
            self.encoder and self.encoder.essentials == columns.encoder.essentials
        ):
            raise Refusal("the plan names an encoder that this site does not use")
        numbers = columns.ordinary_numbers
        own = counterparts([*numbers, *columns.texts], self.columns)
        used = {("number",): numbers, ("text", "varied"): columns.texts}

        def offered(name: str, kinds: tuple[str, ...]) -> bool:
            flag = self.units.get(own.get(name, "")) == FLAG  # It serves as a number too.
            return name in own and (flag or self.columns[own[name]] in (*kinds, "empty"))

        if name_key(columns.label or "") != name_key(self.label or "") or not all(
            offered(name, kinds) for kinds in used for name in used[kinds]
        ):
            raise Refusal("the plan uses a column that this site did not offer")


def label_column(schema: Schema, job: Job) -> str | None:
    own = schema.own_label
    if job.label is not None:
        return own if own and not schema.find(job.label) else schema.need(job.label, "--label")
    if own is None and (job.NEEDS_LABELS or job.cross_validated):
        if schema.label_slot:
            raise Refusal("the data has no labels y; only --method ksvd learns without them")
        raise Refusal("name the class column with --label, by its name or position (-1 is last)")
    return own


def make_offer(schema: Schema, job: Job, test_schema: Schema | None = None) -> Offer:
    job, label = job.fitted_to(schema), label_column(schema, job)
    encoder = _encoder_on_offer(schema, job, label)
    # Many classes of a few rows each look like record numbers, unless the job lists them.
    listed = len(job.classes) > FEW_VALUES or (job.label_map and not job.protected)
    if label is not None and schema.variety(label) is Variety.UNIQUE and not listed:
        if schema.kinds[label] == "number":
            raise Refusal(
                f"the label column {label!r} holds too many distinct values to be classes. This "
                "is a classifier, not a regression: cut the column into classes with --query"
            )
        raise Refusal(
            f"the label column {label!r} has too many distinct values to be classes: name "
            f"another with --label, or list all its classes (up to {MAX_CLASSES:,}) with --classes"
        )
    group = None if job.group is None else schema.need(job.group, "--group")
    unused = {label, group, schema.label_slot, *map(schema.find, job.ignore)}
    unused.update(schema.encoder.features if schema.encoder else ())
    categorical = {schema.need(name, "--categorical") for name in job.categorical}
    with_levels = {schema.need(name, "--levels") for name in job.levels}
    kept = {schema.need(name, "--keep") for name in job.keep}

    columns: dict[str, ColumnKind] = {}
    for name, kind in schema.kinds.items():
        if name in unused:
            continue
        if encoder and name == encoder.column:
            columns[name] = "encoded"
        elif name in with_levels and schema.variety(name) <= Variety.CLASSES:
            columns[name] = "text"
        elif kind == "text" or (name in categorical | with_levels and kind != "empty"):
            columns[name] = _text_kind(schema, name)
        elif kind == "number" and name in schema.record_numbers - kept:
            columns[name] = "record number"
        elif kind == "mixed":
            raise Refusal(
                f"column {name!r} mixes numbers and text, or its numbers or dates are unclear: "
                "correct it, declare the text with --missing, or use --ignore or --categorical"
            ) from schema.private_cause(name)
        else:
            columns[name] = kind
    offer = Offer(
        label=label,
        columns=columns,
        ignored=tuple(filter(schema.find, job.ignore)),
        encoder=encoder,
        image_shape=schema.image_shape if encoder == schema.encoder else None,
        numbered=schema.numbered,
        thinning=schema.thinning,
        units={
            name: unit for name, unit in schema.units.items() if name in columns or name == label
        },
    )
    if test_schema is not None:
        _require_like(offer, test_schema, [label, group if job.protected else None])
    return offer


def _encoder_on_offer(schema: Schema, job: Job, label: str | None) -> Encoder | None:
    """A job may leave the encoded column out, but has no other say in how it is read."""
    if (encoder := schema.encoder) is None:
        return None
    named = filter(None, [label, job.group, *job.categorical, *job.levels])
    if encoder.column in map(schema.find, named):
        raise Refusal(
            f"column {encoder.column!r} is encoded, so it cannot be a label, a group or categories"
        )
    return None if encoder.column in map(schema.find, job.ignore) else encoder


def _text_kind(schema: Schema, name: str) -> ColumnKind:
    variety = schema.variety(name)
    if variety <= Variety.FEW:
        return "text"
    usable = variety is Variety.CATEGORIES or schema.has_common_values(name)
    return "varied" if usable else "identifier"


def _require_like(offer: Offer, test: Schema, roles: list[str | None]) -> None:
    """Without this check, a wrong test file would show only at the last step."""
    shape = None if test.encoder and not offer.encoder else test.image_shape
    if (offer.numbered, offer.image_shape) != (test.numbered, shape):
        raise Refusal("the test rows do not have the same columns or shape as the training rows")
    needed = [*offer.columns.items(), *((name, "text") for name in roles if name)]
    own = counterparts((name for name, _ in needed), test.kinds)
    for name, kind in needed:
        found = own.get(name, "")
        if not found and kind not in ("identifier", "record number"):
            raise Refusal(f"the test file has no column {name!r}")
        if kind == "number" and test.kinds[found] in ("text", "mixed") and found not in test.units:
            fault = f"column {name!r} of the test file holds text, not numbers"
            raise Refusal(fault) from test.private_cause(found)


def agree(offers: Mapping[str, Offer], job: Job) -> Columns:
    """Merge the sites' offers, keeping the first site's order and spelling."""
    (first_site, first), *others = offers.items()
    encoder = _agreed_encoder(offers)
    for site, offer in others:
        if offer.image_shape != first.image_shape:
            raise DksvdError(
                f"{site} has {_shape(offer)} but {first_site} has {_shape(first)}: "
                "give all sites images of one size"
            )
        if name_key(offer.label or "") != name_key(first.label or ""):
            raise DksvdError(
                f"the label is column {offer.label!r} at {site} but {first.label!r} at "
                f"{first_site}: give it one name, or the files the same number of columns"
            )
    # With a mistyped name, the job would train on a column that was meant to stay out.
    for name in job.ignore:
        if not any(name in offer.ignored for offer in offers.values()):
            raise DksvdError(f"no site has a column {name!r}, which --ignore names")

    kinds: dict[str, dict[str, ColumnKind]] = {}
    units: dict[str, dict[str, str]] = {}
    for site, offer in offers.items():
        spelling = counterparts(offer.columns, kinds)
        for own, kind in offer.columns.items():
            kinds.setdefault(name := spelling.get(own, own), {})[site] = kind
            if own in offer.units:
                units.setdefault(name, {})[site] = offer.units[own]
    chosen: dict[ColumnKind, list[str]] = defaultdict(list)
    agreed: dict[str, str] = {}
    for name, at in kinds.items():
        flagged = [site for site, unit in units.get(name, {}).items() if unit == FLAG]
        if flagged and "number" in at.values():  # Others write 1 and 0.
            at |= dict.fromkeys(flagged, "number")
        chosen[kind := _merged_kind(name, at, offers)].append(name)
        if name in units and (kind == "number" or flagged):
            agreed[name] = FLAG if kind != "number" else _merged_unit(name, at, units[name])
    if (
        first.label
        and not job.classes
        and any(o.units.get(o.label or "") == FLAG for o in offers.values())
    ):
        agreed[first.label] = FLAG

    if encoder and not encoder.sha256 and (beside := [*chosen["number"], *chosen["text"]]):
        raise DksvdError(
            f"images can stand beside other columns, such as {beside[0]!r}, only with --encoder: "
            "give that at every site, or leave the columns out with --ignore"
        )
    features = encoder.features if encoder else ()
    numbers = (*chosen["number"], *features)
    if not 1 <= (count := len(numbers) + len(chosen["text"])) <= MAX_FEATURES:
        raise DksvdError(f"there are {count:,} usable columns; the limit is 1 to {MAX_FEATURES:,}")
    missing, partly_missing = _merged_missing(offers, [*chosen["number"], first.label or ""])
    whole_images = first.image_shape and np.prod(first.image_shape) == len(numbers)
    return Columns(
        label=first.label,
        numbers=numbers,
        texts=tuple(chosen["text"]),
        varied=tuple(name for name in chosen["text"] if "varied" in kinds[name].values()),
        identifiers=tuple(chosen["identifier"]),
        record_numbers=tuple(chosen["record number"]),
        empty=tuple(chosen["empty"]),
        missing=missing,
        partly_missing=partly_missing,
        thinning=max(offer.thinning for offer in offers.values()),
        image_shape=first.image_shape if whole_images else None,
        numbered=first.numbered,
        units=agreed,
        encoder=encoder,
    )


def _agreed_encoder(offers: Mapping[str, Offer]) -> Encoder | None:
    """The sites that differ from the most are named. A name on the hub is kept if any has one."""
    sites = defaultdict(list)
    for site, offer in offers.items():
        sites[offer.encoder and offer.encoder.essentials].append(site)
    usual, *odd = sorted(sites.values(), key=len, reverse=True)

    def told(group: list[str]) -> str:
        own = offers[group[0]].encoder
        reads = f"column {own.column!r} with {own}" if own else "no text or image files"
        return f"{', '.join(group)} read{'s' * (len(group) == 1)} {reads}"

    if odd:
        raise DksvdError(
            f"{' and '.join(map(told, odd))}, but {told(usual)}: "
            "give every site the same encoder and column"
        )
    encoders = (offer.encoder for offer in offers.values() if offer.encoder)
    return max(encoders, key=lambda encoder: bool(encoder.name), default=None)


def _merged_missing(
    offers: Mapping[str, Offer], names: list[str]
) -> tuple[dict[str, tuple[str, ...]], tuple[str, ...]]:
    """The codes that every site declares, and the columns in which the sites' codes differ."""
    if not any(offer.missing for offer in offers.values()):
        return {}, ()
    declared: dict[str, list[set[str]]] = {name: [] for name in ("", *names)}
    for offer in offers.values():
        own = counterparts(declared, offer.missing)
        for name, by_site in declared.items():
            by_site.append({*offer.missing.get("", ()), *offer.missing.get(own.get(name, ""), ())})
    shared = {name: set.intersection(*by_site) for name, by_site in declared.items()}
    codes = {name: own - shared[""] if name else own for name, own in shared.items()}
    differing = [name for name in names if name and set.union(*declared[name]) != shared[name]]
    return {name: tuple(sorted(own)) for name, own in codes.items() if own}, tuple(differing)


def _merged_unit(name: str, at: dict[str, ColumnKind], units: dict[str, str]) -> str:
    (site, unit), *_ = units.items()
    for other in (other for other, kind in at.items() if kind == "number"):
        if not comparable(unit, units.get(other, "")):
            raise DksvdError(
                f"column {name!r} holds {described(unit)} at {site} but "
                f"{described(units.get(other, ''))} at {other}: write it one way, or use --ignore"
            )
    orders = set(units.values()) - {DATE}
    return unit if unit not in DATE_UNITS else orders.pop() if len(orders) == 1 else DATE


def _merged_kind(name: str, at: dict[str, ColumnKind], offers: Mapping[str, Offer]) -> ColumnKind:
    holder = {"text" if kind == "varied" else kind: site for site, kind in at.items()}
    if "encoded" in holder:
        return "encoded"
    if "record number" in holder:
        return "record number"
    if "identifier" in holder and "number" not in holder:
        return "identifier"
    if lacking := [site for site in offers if site not in at]:
        alike = difflib.get_close_matches(name, offers[lacking[0]].columns, 1, 0.8)
        hint = f" (it has {alike[0]!r})" if alike and not name.isdecimal() else ""
        raise DksvdError(
            f"column {name!r} is at {next(iter(at))} but not at {', '.join(lacking)}{hint}: "
            "add or rename it there, or leave it out with --ignore"
        )
    if "number" in holder and (worded := holder.get("text") or holder.get("identifier")):
        raise DksvdError(
            f"column {name!r} holds numbers at {holder['number']} but text at {worded}: "
            "write it one way, or use --categorical or --ignore"
        )
    return "number" if "number" in holder else "text" if "text" in holder else "empty"


def _shape(offer: Offer) -> str:
    return "×".join(map(str, offer.image_shape)) + " images" if offer.image_shape else "flat rows"
