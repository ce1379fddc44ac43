"""The model file: all that prediction needs, and the record of how it was made."""

import warnings
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import PrivateAttr, model_validator
from scipy.special import softmax

from dksvd.base.errors import DksvdError, quoted
from dksvd.base.records import Record, digest
from dksvd.base.storage import Migration, Stored
from dksvd.data.alignment import align
from dksvd.data.columns import column_texts, find_column, missing_codes
from dksvd.data.encoding import MISSING, UNKNOWN, EncodedTable, Encoding
from dksvd.data.table import Table, code_values, counterparts, is_number, value_key
from dksvd.engine.state import Census, State
from dksvd.files.frames import as_table
from dksvd.files.reading import Reading, make_reading
from dksvd.methods import AnyMethod, Method
from dksvd.models import patches  # noqa: F401  (a file may name its class)
from dksvd.models.decisions import decision_rule
from dksvd.models.drift import MIN_ROWS, Drift, DriftWarning, Ranges
from dksvd.models.explanation import Explanation, compare_with_typical, log_odds
from dksvd.models.metrics import Evaluation, exact_figures
from dksvd.models.predictor import Ensemble, FeatureExtractor
from dksvd.models.quantiles import Quantiles
from dksvd.models.scaler import Moments
from dksvd.models.scores import scored
from dksvd.pipeline.migrations import model_from_version_1
from dksvd.pipeline.run_record import RunRecord
from dksvd.pipeline.scikit import FittedClassifier
from dksvd.steps.calibration import make_ensemble

_BLOCK_ROWS, _BLOCK_VALUES = 8192, 2**22  # converted at once, at most
_DRIFT_ROWS = 512  # enough to tell whether many rows are unusual


class Privacy(Record):
    """The (ε, δ) guarantee that the run's sums, and so this model, meet for each row or group."""

    epsilon: float
    delta: float
    colluders: int


class Model(Stored, FittedClassifier):
    FORMAT: ClassVar[str] = "cloud-dksvd model"
    VERSION: ClassVar[int] = 2
    MIGRATIONS: ClassVar[dict[int, Migration]] = {1: model_from_version_1}

    encoding: Encoding
    extractor: FeatureExtractor | None = None  # from the encoded columns to the predictors' input
    ensemble: Ensemble
    missing: dict[str, tuple[str, ...]] = {}  # the owner's missing-value codes; "" is any column
    ranges: Ranges | None = None

    job: AnyMethod
    privacy: Privacy | None = None
    census: Census
    evaluation: Evaluation | None = None
    explanation: Explanation | None = None
    curves: dict[str, tuple[float, ...]] = {}
    notes: tuple[str, ...] = ()
    details: tuple[str, ...] = ()  # those of the notes that are in the method's terms
    run: RunRecord | None = None  # None for one site
    _encoder: str | Path | None = PrivateAttr(None)  # the user's choice, which no file can make

    @property
    def classes(self) -> np.ndarray:
        """The classes in the order of predict_proba: numbers or truth values, if all are such."""
        names = self.encoding.classes
        if set(names) == {"False", "True"}:
            return np.array(names) == "True"
        if all(is_number(name) and name == value_key(name) for name in names):
            return np.array([float(name) if "." in name else int(name) for name in names])
        return np.array(names)

    @property
    def fingerprint(self) -> str:
        """Equal for two models whose learned numbers are equal, bit for bit."""
        return digest(self.ensemble) + (digest(self.extractor) if self.extractor else "")

    def predict(self, x: Any, threshold: float | str | None = None) -> np.ndarray:
        """A class for each row of an array, a stack of images, a data frame or a Table.

        A model with an encoder also takes a list of texts, of images, or of paths to images.
        """
        return self.classes[decision_rule(self.encoding.classes, threshold)(self.logits(x))]

    def predict_proba(self, x: Any) -> np.ndarray:
        return softmax(self.logits(x), axis=1)

    def logits(self, x: Any) -> np.ndarray:
        if not self.encoding.classes:
            raise DksvdError("this model was trained without labels, so it has no classes")
        table = self.aligned(x)
        if len(table) >= MIN_ROWS:
            sample = table.take(slice(None, None, -(-len(table) // _DRIFT_ROWS)))
            if lines := self.drift(sample).lines(only_many=True):
                warnings.warn(" ".join(lines), DriftWarning, stacklevel=3)
        # BLAS rounds a lone row differently, and a row's answer should not depend on its company.
        blocks = self.features(table.take(np.zeros(2, int)) if len(table) == 1 else table)
        parts = [np.empty((0, len(self.encoding.classes))), *map(self.ensemble.logits, blocks)]
        return np.concatenate(parts)[: len(table)]

    def contributions(self, x: Any, threshold: float | str | None = None) -> dict[str, np.ndarray]:
        """By column: what its value, in place of a typical one, adds to each row's log-odds.

        The log-odds are those of the row's predicted class.
        """
        if not (self.explanation and self.explanation.typical):
            raise DksvdError(
                "this model cannot explain rows: it was trained on images, without labels, or by "
                "release 0.1.0"
            )
        spans = self.explanation.spans(self.encoding)
        typical = np.array(self.explanation.typical, float)
        decide, parts = decision_rule(self.encoding.classes, threshold), [np.empty((len(spans), 0))]

        def added(logits: np.ndarray, others: np.ndarray) -> np.ndarray:
            best = decide(logits)
            return log_odds(logits, best) - log_odds(others, best)

        for features in self.features(self.aligned(x)):
            parts.append(compare_with_typical(self.ensemble, features, typical, spans, added))
        return dict(zip(spans, np.hstack(parts), strict=True))

    def features(self, table: Table) -> Iterator[np.ndarray]:
        """The rows of an aligned table as the predictors take them, a block at a time."""
        encoded = EncodedTable(table, self.encoding)
        step = min(_BLOCK_ROWS, max(512, _BLOCK_VALUES // self.encoding.width))
        for start in range(0, len(table), step):
            rows = self._without_codes(encoded.matrix(slice(start, start + step)))
            yield self.extractor.apply_in_blocks(rows) if self.extractor else rows

    def _without_codes(self, rows: np.ndarray) -> np.ndarray:
        for meant, codes in self._missing_numbers:
            rows = np.where(
                meant[: rows.shape[1]] & np.isin(rows, codes.astype(rows.dtype)), np.nan, rows
            )
        return rows

    @cached_property
    def _missing_numbers(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each entry of missing, the features that it is meant for and its numbers."""
        entries, ordinary = [], self.encoding.columns.ordinary_numbers
        for column, codes in self.missing.items():
            meant = np.array([column in ("", name) for name in ordinary], bool)
            meant.resize(self.encoding.width)
            entries.append((meant, np.array(code_values(map(float, filter(is_number, codes))))))
        return entries

    def with_missing_codes(self, entries: Sequence[str], table: Table) -> Self:
        """Carry the --missing codes that a table was read with, so that prediction knows them."""
        columns, declared = self.encoding.columns, missing_codes(entries, table)
        missing = dict(self.missing)
        for name, own in counterparts(
            ["", *columns.numbers, columns.label or ""], declared
        ).items():
            missing[name] = tuple(dict.fromkeys([*missing.get(name, ()), *declared[own]]))
        return self.replace(missing=missing)

    def evaluate(self, table: Table, label: str | None = None) -> tuple[Evaluation, int, int]:
        """The figures, the rows without a label, and the rows of classes the model lacks.

        The latter count as errors.
        """
        table = self.aligned(table)
        own = table.label if table.label in table.texts else None
        wanted = label or own or self.encoding.columns.label or ""
        if (column := find_column(table, wanted, by_position=label is not None)) is None:
            raise DksvdError(f"{table.source} has no label column {wanted!r}: name it with --label")
        codes = [
            *self.missing.get("", ()),
            *self.missing.get(self.encoding.columns.label or "", ()),
        ]
        labels, logits = self.encoding.labels(table, column, codes), self.logits(table)
        rows = scored([(labels[labels >= 0], logits[labels >= 0])])
        unknown = int((labels == UNKNOWN).sum())
        if (evaluation := exact_figures(self.encoding.classes, rows, unknown)) is None:
            held = quoted(column_texts(table, column).values) or "none"
            raise DksvdError(
                f"no label in {table.source} is one of the model's classes: the labels are "
                f"{held}, and the classes are {quoted(self.encoding.classes)}"
            )
        return evaluation, int((labels == MISSING).sum()), unknown

    def drift(self, table: Table, so_far: Drift | None = None) -> Drift:
        """How many rows are outside the training range, or of categories that were not seen."""
        encoded = EncodedTable(self.aligned(table), self.encoding)
        return (so_far or Drift()).add(encoded, self._without_codes, self.ranges)

    def reading(self, **options: Any) -> Reading:
        """How texts or images become this model's features. They are not kept unless asked."""
        usual = {"encoder": self._encoder, "cache": None, "expected": self.encoding}
        return make_reading(**usual | options)

    def aligned(self, x: Any) -> Table:
        if self.encoding.columns.encoder:
            from dksvd.files.raw_inputs import as_encoded_table

            x = as_encoded_table(x, None, self.reading())
        table = x if isinstance(x, Table) else as_table(x, None, allow_empty=True)
        return align(table, self.encoding)

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        encoding, extractor = self.encoding, self.extractor
        if len(encoding.categories) != len(encoding.columns.texts):
            raise ValueError("the categories do not match the text columns")
        if max(1, len(encoding.classes)) != len(self.ensemble.bias):
            raise ValueError("the classes do not match the predictors")
        if extractor and extractor.inputs != encoding.width:
            raise ValueError("the features do not match the columns")
        if self.ranges and self.ranges.low.size != len(encoding.columns.numbers):
            raise ValueError("the ranges do not match the columns")
        if (extractor or encoding).width != self.ensemble.inputs:
            raise ValueError("the columns do not match the predictors")
        if self.explanation and len(self.explanation.typical) not in (0, self.ensemble.inputs):
            raise ValueError("the typical row does not match the columns")
        return self


def make_model(job: Method, state: State, run: RunRecord | None = None) -> Model:
    privacy, extractor = None, state.get(FeatureExtractor)
    if job.epsilon:
        privacy = Privacy(epsilon=job.epsilon, delta=job.delta, colluders=job.colluders)
    return Model(
        encoding=state.encoding,
        extractor=extractor,
        ensemble=make_ensemble(job, state),
        missing=state.encoding.columns.missing,
        ranges=None if extractor else _ranges(state),
        job=job,
        privacy=privacy,
        census=state[Census],
        evaluation=state.get(Evaluation),
        explanation=state.get(Explanation),
        curves=state.curves,
        notes=state.notes,
        details=state.details,
        run=run,
    )


def _ranges(state: State) -> Ranges:
    """An encoder's features have no unit that could be wrong, so any value of theirs is usual."""
    ranges = Ranges.of(state[Moments], state.get(Quantiles))
    encoded, endless = state.encoding.columns.encoded, float(np.finfo(np.float32).max)

    def ending(values: np.ndarray, last: float) -> np.ndarray:
        return np.append(values[: encoded.start], np.full(len(encoded), last))

    low, high = ending(ranges.low, -endless), ending(ranges.high, endless)
    return Ranges(low=low, high=high, hidden=ending(ranges.hidden, 0))


def load_model(path: str | Path, encoder: str | Path | None = None) -> Model:
    """encoder is a name to download or a folder, if the model's encoder is not yet here."""
    model = Model.load(path)
    model._encoder = encoder
    return model
