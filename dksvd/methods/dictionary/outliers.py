"""Leaving out rows that another class explains far better than their own.

Such a row is mislabelled or unlike the rest of its class. A model can fit it only by memorising
it, and its probabilities would then give away that the row was trained on. Each rule here reads
only the row and the shared classifier, so leaving rows out raises no sum's sensitivity.
"""

import numpy as np

from dksvd.base.records import Tagged
from dksvd.engine.rows import Rows
from dksvd.engine.site import Part, Site
from dksvd.engine.state import State
from dksvd.methods.dictionary.contenders import code_contenders
from dksvd.models.dictionary import DictionaryClassifier

# This is low enough to catch wrong labels in many features, where all residuals are large.
_MAX_RESIDUAL_RATIO = 1.35
# In few features every class fits a row closely, and the ratio of two small residuals says little.
_RESIDUAL_OFFSET = 0.1
# A class with far more atoms fits a row better for that reason alone. If it counted as a rival, a
# rare class would lose most of its rows.
_MAX_RIVAL_SIZE_RATIO = 2
# A Screen's atoms are trained to tell the classes apart, so there even a slight lead counts.
_MAX_SCREEN_RATIO = 1.02


class Screen(Tagged):
    """Small dictionaries, which seldom memorise a row. They are no part of the model."""

    classifier: DictionaryClassifier


def screened_rows(site: Site, state: State, part: Part) -> Rows:
    """The rows of a part, without those that the state's Screen rejects."""
    rows = site.rows(state, part)
    if (screen := state.get(Screen)) is None:
        return rows
    small = screen.classifier

    def passing() -> Rows:
        scaled = rows.extracted(small.extractor)
        fits = fits_own_class(small, scaled, rows.labels, small.sparsity, _MAX_SCREEN_RATIO)
        return rows.take(np.flatnonzero(fits))

    return site.keep(f"screened {part}", rows, passing)


def within_logit_gap(logits: np.ndarray, truth: np.ndarray, max_gap: float) -> np.ndarray:
    """Whether each row's own class is near enough to the best one for its gradient to count."""
    return logits.max(axis=1) - logits.max(axis=1, where=truth, initial=-np.inf) < max_gap


def fits_own_class(
    classifier: DictionaryClassifier,
    rows: np.ndarray,
    labels: np.ndarray,
    sparsity: int,
    max_ratio: float = _MAX_RESIDUAL_RATIO,
) -> np.ndarray:
    """Whether each scaled row's squared residual under its own class is near the least."""
    classes, codes = code_contenders(classifier, rows, labels, sparsity)
    residuals = codes.residual + _RESIDUAL_OFFSET
    rivals = classifier.sizes[classes] <= _MAX_RIVAL_SIZE_RATIO * classifier.sizes[labels, None]
    least = residuals.min(axis=1, where=rivals, initial=np.inf)
    own = residuals.max(axis=1, where=classes == labels[:, None], initial=0)
    return own < max_ratio * least
