"""Scoring a model from outside on the sites' rows.

Whoever made the model may have made it to single out a row. So its size and its work are bounded,
it reads only what a job could, no row can make it fail, and its figures rest on enough rows.
"""

import hashlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from dksvd.aggregation.contribution import Contribution, Kind
from dksvd.base.errors import DksvdError, Refusal
from dksvd.base.limits import MAX_FEATURES
from dksvd.base.records import flatten
from dksvd.data.columns import Columns
from dksvd.data.encoding import MISSING, OTHER, UNKNOWN, Encoding
from dksvd.data.schema import Schema, Variety
from dksvd.data.table import FLAG, Table, comparable, counterparts, described, value_key
from dksvd.engine.groups import Groups
from dksvd.engine.rows import Rows, Source
from dksvd.engine.site import Site
from dksvd.engine.stage import Stage, Summing, budgeted, spending
from dksvd.engine.state import State
from dksvd.methods import Demand, Method
from dksvd.models.scores import scored
from dksvd.pipeline.model import Model
from dksvd.pipeline.studies import Validation, make_any_job
from dksvd.steps import vocabulary
from dksvd.steps.evaluation import sum_with_sites

MAX_MODEL_BYTES = 60 * 2**20  # it travels in one message
_MAX_MEMBERS = 16
_MAX_OPERATIONS_PER_ROW = 2**28
_MAX_ROWS, _MAX_OPERATIONS = 2**18, 2**38  # in the whole federation; more rows are sampled
_OPERATIONS_PER_FEATURE = 1024  # in an extractor. Image features take so many for each pixel.
_BLOCK_ROWS = 512
_COUNT_SHARE = 0.01  # of the privacy budget


def validation_job(model: Model, content: bytes, **settings: Any) -> Method:
    """content is the model's file."""
    encoding, columns = model.encoding, model.encoding.columns
    if not encoding.classes:
        raise DksvdError("this model was trained without labels, so it has no classes")
    _require_bounded(model, len(content))
    if counterparts([str(settings.get("label"))], [*columns.numbers, *columns.texts]):
        raise DksvdError(f"--label {settings['label']} is one of the columns that the model takes")
    encoded = [columns.encoder.column] if columns.encoder else []
    usual = {"label": columns.label, "label_map": encoding.label_map}
    fixed = {
        "method": "evaluate",
        "model_sha256": hashlib.sha256(content).hexdigest(),
        "classes": encoding.classes,
        "columns": None
        if columns.image_shape
        else (*columns.ordinary_numbers, *columns.texts, *encoded),
        "categorical": columns.texts,
    }
    return make_any_job(**usual | settings | fixed)


def received_model(job: Method, content: bytes) -> Model | None:
    """The one to evaluate, if that is the job. No row is looked at, so a refusal may say why."""
    if not isinstance(job, Validation):
        return None
    if hashlib.sha256(content).hexdigest() != job.model_sha256:
        raise Refusal("the model is not the one that the job names")
    try:
        model = Model.from_bytes(content, "the model")
    except DksvdError as error:
        raise Refusal(str(error)) from None
    if model.encoding.classes != job.classes or len(job.classes) < 2:
        raise Refusal("the model's classes are not the job's")
    _require_bounded(model, len(content))
    return model


def model_demand(model: Model) -> Demand:
    members = model.ensemble.members
    atoms = sum(len(own.vectors) for member in members if (own := member.prototypes))
    return Demand(sum(member.working_bytes for member in members), iterations=0, atoms=atoms)


def _require_bounded(model: Model, size: int) -> None:
    if size > MAX_MODEL_BYTES:
        raise Refusal(f"a model that is sent to sites may have {MAX_MODEL_BYTES >> 20} MB at most")
    large = len(model.ensemble.members) > _MAX_MEMBERS or model.encoding.width > MAX_FEATURES
    if large or _operations(model) > _MAX_OPERATIONS_PER_ROW:
        raise Refusal("the model would take too long to score a row")


def _operations(model: Model) -> int:
    """For one row, roughly."""
    members, passes = model.ensemble.members, sum(1 + len(c) for c in model.missing.values())
    extractors = [*filter(None, [model.extractor]), *(member.extractor for member in members)]
    stored = (flatten(part)[1].values() for part in filter(None, [model.extractor, model.ensemble]))
    return (
        passes * model.encoding.width
        + _OPERATIONS_PER_FEATURE * sum(max(own.inputs, own.width) for own in extractors)
        + sum(array.size for arrays in stored for array in arrays)
        + sum(member.extra_operations for member in members)
    )


def validation_stages(job: Method, model: Model, state: State) -> list[Stage]:
    """Under --epsilon the noise covers a listed category, as it does with --levels."""
    named = bool(state.encoding.columns.texts) and job.protected and not job.epsilon
    stage = Stage("evaluation", partial(_validate, model, named), sums=8)
    return budgeted([(0, [vocabulary.STAGE] * named), (1, [stage])])


def _validate(model: Model, named: bool, site: Site, state: State) -> Summing[State]:
    job, table = site.job, site.table if site.test_table is None else site.test_table
    encoding = _as_agreed(model.encoding, state.encoding.columns, site)
    notes: list[str] = []
    if named:
        encoding, notes = _only_named(encoding, state.encoding, Schema(table))
    model = model.replace(encoding=encoding.replace(label_map=job.label_map))
    _require_runs(model)
    groups = Groups(table, job.group or "") if site.unit == "group" else None
    source = Source(table, model.encoding, job, groups)
    rows = Rows(source, np.flatnonzero(source.labels != MISSING), None, 0).one_per_group(1, 0)

    own = np.array([len(rows)], float)
    total = yield Contribution(Kind.CLASS_COUNTS, own, 1, min_noise=1, share=_COUNT_SHARE)
    rate = min(_MAX_ROWS, _MAX_OPERATIONS / _operations(model)) / max(1, total.values[0])
    rows = rows.sample(rate, 0)
    unknown, rows = int((rows.labels == UNKNOWN).sum()), rows.take(rows.labels >= 0)
    sums = sum_with_sites(site, job.classes, scored(_logits(model, table, rows)), unknown, True)
    found, withheld = yield from spending(1 - _COUNT_SHARE, sums)

    if rate < 1:
        notes.append(f"The figures are of a sample of {rate:.1%} of the rows.")
    if groups:
        notes.append(f"The figures are of one row for each {job.group!r}.")
    if unknown:
        site.tell_owner(f"{unknown:,} rows here are of no class of the model, and count as errors.")
    state = state.replace(notes=(*notes, *withheld))
    return state.having(found) if found else state


def _as_agreed(encoding: Encoding, agreed: Columns, site: Site) -> Encoding:
    """The model's columns, if the sites offered each one as what the model takes it for."""
    own = encoding.columns
    if own.image_shape != agreed.image_shape or own.numbered not in (0, agreed.numbered):
        raise Refusal("its rows have another shape, or other unnamed columns, than the model's")
    if (own.encoder and own.encoder.essentials) != (agreed.encoder and agreed.encoder.essentials):
        raise Refusal(
            f"it must read its data as the model does: with {own.encoder or 'no encoder'}"
        )
    offered = counterparts([*own.numbers, *own.texts], [*agreed.numbers, *agreed.texts])
    units, texts = dict(own.units), set(agreed.texts)
    for place, name in enumerate([*own.numbers, *own.texts]):
        number, found = place < len(own.numbers), offered.get(name)
        if found is None and site.schema.kinds.get(site.schema.find(name) or "") == "empty":
            continue
        unit, wanted = agreed.units.get(found or "", ""), own.units.get(name, "")
        if found is None or ((found in texts) == number and unit != FLAG):
            kind = "numbers" if number else "categories"
            raise Refusal(f"the model takes column {name!r} as {kind}, which it is not everywhere")
        if number and not comparable(wanted, unit):
            raise Refusal(
                f"column {name!r} holds {described(unit)}, but the model takes {described(wanted)}"
            )
        if number:  # The model's own unit could make a site test its values, and refuse.
            units[name] = unit
    units = {name: unit for name, unit in units.items() if unit}
    return encoding.replace(columns=own.replace(label=agreed.label, units=units))


def _only_named(encoding: Encoding, agreed: Encoding, schema: Schema) -> tuple[Encoding, list[str]]:
    """Among many values may be names. The model may look only for those that the sites release."""
    columns, categories, notes = agreed.columns, [], []
    released = dict(zip(columns.texts, agreed.categories, strict=True))
    spelling = counterparts(encoding.columns.texts, columns.texts)
    for name, listed in zip(encoding.columns.texts, encoding.categories, strict=True):
        keys = {*map(value_key, released.get(spelling.get(name, ""), ())), value_key(OTHER)}
        kept = tuple(v if value_key(v) in keys else f"\0{n}" for n, v in enumerate(listed))
        varied = schema.variety(schema.need(name, "the model")) > Variety.FEW
        categories.append(kept if varied else listed)
        if spelling.get(name) in columns.varied and kept != listed:
            notes.append(
                f"{len({*kept} - {*listed})} of the model's categories in {name!r} are too rare "
                "at these sites to be named, so they count as unknown values."
            )
    return encoding.replace(categories=categories), notes


def _require_runs(model: Model) -> None:
    """On made-up rows, since a failure on a real one must not show."""
    rows = np.full((2, model.encoding.width), np.nan)
    rows[0] = 0
    try:
        with np.errstate(all="ignore"):
            model.ensemble.logits(model.extractor.apply(rows) if model.extractor else rows)
    except Exception as error:
        raise Refusal("the model fails to score a row") from error


def _logits(model: Model, table: Table, rows: Rows) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for block in rows.blocks(_BLOCK_ROWS):
        yield block.labels, _logits_or_guess(model, table.take(block.index))


def _logits_or_guess(model: Model, table: Table) -> np.ndarray:
    """A row that makes the model fail counts as a guess, and leaves the other rows as they are."""
    try:
        with np.errstate(all="ignore"):
            return np.concatenate([*map(model.ensemble.logits, model.features(table))])
    except Exception:
        if len(table) == 1:
            return np.zeros((1, len(model.encoding.classes)))
        halves = slice(len(table) // 2), slice(len(table) // 2, None)
        return np.concatenate([_logits_or_guess(model, table.take(half)) for half in halves])
