"""The two protocols that every method's model follows, and the ensemble that joins predictors.

The state, the model file, evaluation, calibration, the report and the audit know only these.
"""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, starmap
from typing import Self, TypeVar

import numpy as np
from pydantic import Field, model_validator

from dksvd.base.records import Array, Record, Tagged, digest, require_shapes
from dksvd.sparse.threads import map_blocks

NEVER = -1e4
"""Added to the logit of a class that had too few rows to learn from."""

_BLOCK_VALUES = 2**17  # so many stay in a core's cache
# A thread scores so many features at once. Fewer rows would not repay reading a large model.
_SCORED_VALUES, _MIN_SCORED_ROWS = 2**19, 512


class FeatureExtractor(Tagged):
    """A learned map from each row to new features."""

    @property
    @abstractmethod
    def inputs(self) -> int:
        """The features that it takes."""

    @property
    @abstractmethod
    def width(self) -> int:
        """The features that it gives."""

    @abstractmethod
    def apply(self, rows: np.ndarray) -> np.ndarray:
        """(rows, inputs) with NaN where missing, to (rows, width), on the calling thread alone."""

    def apply_in_blocks(self, rows: np.ndarray) -> np.ndarray:
        """The same, on all threads."""
        size = max(16, _BLOCK_VALUES // self.inputs)
        if len(rows) <= size:
            return self.apply(rows)
        return np.concatenate(map_blocks(lambda part: self.apply(rows[part]), len(rows), size))

    def invert(self, vectors: np.ndarray) -> np.ndarray | None:
        """For pictures: inputs that would give about these features, in units of `input_scale`."""
        return None

    @property
    def input_scale(self) -> np.ndarray | float:
        return 1.0

    @property
    def filters(self) -> np.ndarray | None:
        """For pictures: the small images (count, height, width, channels) that it responds to."""
        return None


@dataclass(frozen=True)
class Prototypes:
    """Learned vectors that lie among the extracted rows, such as atoms or class means."""

    name: str  # of one, in lower case
    vectors: np.ndarray  # (prototypes, extractor.width), class after class
    per_class: np.ndarray


class Predictor(Tagged):
    """Gives each class a score from the features of its extractor."""

    extractor: FeatureExtractor

    @property
    @abstractmethod
    def classes(self) -> int:
        """How many there are. Without labels, all rows are one class."""

    @property
    @abstractmethod
    def summary(self) -> str:
        """A few words for the report, such as "640 atoms and sparsity 10"."""

    @abstractmethod
    def scores(self, rows: np.ndarray) -> np.ndarray:
        """(rows, extractor.width) to (rows, classes). Calibration scales them to logits."""

    def changes(self, inputs: np.ndarray, typical: np.ndarray, spans: np.ndarray) -> np.ndarray:
        """(spans, rows, classes): how the scores move when one span of the inputs is made typical.

        spans numbers the span of each input, in order. This scores the rows again for each span.
        """
        changed, changes = inputs.copy(), []
        usual = self.scores(self.extractor.apply(inputs))
        for span in starmap(slice, pairwise(np.searchsorted(spans, np.arange(spans[-1] + 2)))):
            changed[:, span] = typical[span]
            changes.append(self.scores(self.extractor.apply(changed)) - usual)
            changed[:, span] = inputs[:, span]
        return np.array(changes)

    @property
    def prototypes(self) -> Prototypes | None:
        """The report shows them, and the audit checks that none is a row."""
        return None

    @property
    def extra_operations(self) -> int:
        """What scoring a row takes beyond using each stored number once. Sites bound it."""
        return 0

    @property
    def working_bytes(self) -> int:
        """The memory that scoring takes beyond the stored numbers and the rows."""
        return 0

    def own_losses(self, rows: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
        """Losses other than the cross-entropy that could tell which rows were trained on."""
        return {}


Member = TypeVar("Member", bound=Predictor)


class Ensemble(Record):
    """The logits are a weighted sum of the members' scores, plus a bias for each class."""

    members: tuple[Predictor, ...] = Field(min_length=1)
    weights: tuple[float, ...]
    bias: Array

    @property
    def inputs(self) -> int:
        return self.members[0].extractor.inputs

    def member(self, kind: type[Member]) -> Member:
        return next(member for member in self.members if isinstance(member, kind))

    @cached_property
    def _extractor_digests(self) -> list[str]:
        return [digest(member.extractor) for member in self.members]

    def scores(self, features: np.ndarray) -> list[np.ndarray]:
        """Each member's. Members with equal extractors share the work."""
        extracted: dict[str, np.ndarray] = {}
        scores = []
        for member, key in zip(self.members, self._extractor_digests, strict=True):
            if key not in extracted:
                extracted[key] = member.extractor.apply_in_blocks(features)
            scores.append(member.scores(extracted[key]))
        return scores

    def logits(self, features: np.ndarray) -> np.ndarray:
        logits = np.tile(self.bias.astype(float), (len(features), 1))

        def work(part: slice) -> None:
            for weight, scores in zip(self.weights, self.scores(features[part]), strict=True):
                logits[part] += np.float64(weight) * scores

        widest = max(member.extractor.width for member in self.members)
        blocks = len(features) // max(_MIN_SCORED_ROWS, _SCORED_VALUES // widest)
        if blocks > 1:
            self.scores(features[:1])  # fills the members' caches, or each thread would for itself
        map_blocks(work, len(features), -(-len(features) // max(1, blocks)) or 1)
        return logits

    @model_validator(mode="after")
    def _members_agree(self) -> Self:
        require_shapes(*((self.bias, (member.classes,)) for member in self.members))
        inputs = {member.extractor.inputs for member in self.members}
        if len(inputs) > 1 or len(self.weights) != len(self.members):
            raise ValueError("the predictors do not match each other or their weights")
        return self
