"""The model file: all that prediction needs, and the record of how it was made."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import model_validator

from dksvd.classifier import Classifier, softmax
from dksvd.data.columns import find_column
from dksvd.data.encoding import MISSING, UNKNOWN, EncodedTable, Encoding
from dksvd.data.table import Table, table_from_arrays
from dksvd.errors import DksvdError
from dksvd.features.patches import PatchFeatures
from dksvd.job import Job
from dksvd.metrics import Evaluation, Tally
from dksvd.records import Record
from dksvd.run_record import RunRecord
from dksvd.sparse.threads import map_blocks
from dksvd.storage import Stored, digest
from dksvd.training.state import State


class Privacy(Record):
    """The (ε, δ) guarantee that the run's releases, and so this model, meet for each row."""

    epsilon: float
    delta: float
    colluders: int


class Model(Stored):
    FORMAT: ClassVar[str] = "cloud-dksvd model"
    VERSION: ClassVar[int] = 1

    encoding: Encoding
    patches: PatchFeatures | None = None
    classifier: Classifier

    job: Job
    privacy: Privacy | None = None
    class_counts: tuple[int, ...]
    evaluation: Evaluation | None = None
    curves: dict[str, tuple[float, ...]] = {}
    notes: tuple[str, ...] = ()
    run: RunRecord | None = None  # None for one site

    @property
    def classes(self) -> np.ndarray:
        """The classes in the order of predict_proba: integers if all are, or else text."""
        names = np.array(self.encoding.classes)
        try:
            numbers = names.astype(np.int64)
        except (ValueError, OverflowError):
            return names
        return numbers if (numbers.astype(str) == names).all() else names

    @property
    def fingerprint(self) -> str:
        """Equal for two models whose learned numbers are equal, bit for bit."""
        return digest(self.classifier)

    def predict(self, x: Any) -> np.ndarray:
        """A class for each row of an array, a stack of images, a data frame or a Table."""
        return self.classes[self.logits(x).argmax(axis=1)]

    def predict_proba(self, x: Any) -> np.ndarray:
        return softmax(self.logits(x))

    def logits(self, x: Any) -> np.ndarray:
        if not self.encoding.classes:
            raise DksvdError("this model was trained without labels: it has atoms but no classes")
        parts = [self.classifier.logits(rows) for rows in self.embedded(x)]
        return np.concatenate([np.empty((0, len(self.encoding.classes))), *parts])

    def embedded(self, x: Any) -> Iterator[np.ndarray]:
        """The rows as the dictionary sees them, a block at a time."""
        table = self._table(x)
        encoded, size = EncodedTable(table, self.encoding), max(16, 2**17 // self.encoding.width)
        step = min(32 * size, 8192)
        for start in range(0, len(table), step):
            raw = encoded.matrix(slice(start, start + step))
            yield np.concatenate(
                map_blocks(lambda at, raw=raw: self._embed(raw[at]), len(raw), size)
            )  # type: ignore[misc]

    def _embed(self, raw: np.ndarray) -> np.ndarray:
        return self.classifier.embedding.apply(self.patches.apply(raw) if self.patches else raw)

    def evaluate(self, table: Table, label: str | None = None) -> tuple[Evaluation, int, int]:
        """The figures, the rows without a label, and the rows of classes the model lacks.

        The latter count as errors.
        """
        wanted = label or table.label or self.encoding.columns.label or ""
        if (column := find_column(table, wanted)) is None:
            raise DksvdError(f"{table.source} has no label column {wanted!r}: name it with --label")
        labels, logits = self.encoding.labels(table, column), self.logits(table)
        tally, unknown = Tally(self.encoding.classes, 2**16), int((labels == UNKNOWN).sum())
        tally.add(labels[labels >= 0], logits[labels >= 0])
        tally.counts[0] += unknown
        if (labels < 0).all() or (evaluation := tally.evaluation()) is None:
            raise DksvdError(f"no label in {table.source} is one of the model's classes")
        return evaluation, int((labels == MISSING).sum()), unknown

    def _table(self, x: Any) -> Table:
        agreed = self.encoding.columns
        if isinstance(x, Table):
            return x
        if hasattr(x, "columns"):
            from dksvd.data.frames import table_from_frame

            return table_from_frame(x, None)
        array = np.asarray(x)
        if agreed.texts:
            raise DksvdError("this model has text columns: give it a data frame")
        width = len(agreed.numbers)
        if array.ndim < 2 or np.prod(array.shape[1:]) != width or array.dtype.kind not in "biuf":
            raise DksvdError(
                f"expected rows of {width} numbers, not {array.dtype} of shape {array.shape}"
            )
        if array.ndim == 2:
            return Table("x", array, agreed.numbers)
        return table_from_arrays(array, None)

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        encoding, classifier = self.encoding, self.classifier
        if len(encoding.categories) != len(encoding.columns.texts):
            raise ValueError("the categories do not match the text columns")
        if max(1, len(encoding.classes)) != len(classifier.sizes):
            raise ValueError("the classes do not match the atoms")
        if self.patches is None and encoding.width != len(classifier.embedding.gain):
            raise ValueError("the columns do not match the atoms")
        return self


def make_model(job: Job, state: State, run: RunRecord | None = None) -> Model:
    assert state.classifier is not None and state.census is not None
    privacy = None
    if job.epsilon:
        privacy = Privacy(epsilon=job.epsilon, delta=job.delta, colluders=job.colluders)
    return Model(
        encoding=state.encoding,
        patches=state.patches,
        classifier=state.classifier,
        job=job,
        privacy=privacy,
        class_counts=state.census.counts.astype(int).tolist(),
        evaluation=state.evaluation,
        curves=state.curves,
        notes=state.notes,
        run=run,
    )


def load_model(path: str | Path) -> Model:
    return Model.load(path)
