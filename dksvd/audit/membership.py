"""The loss-threshold membership test: does a low loss give away that a row was trained on?"""

import math

import numpy as np
from scipy.special import logsumexp

from dksvd.base.records import Record
from dksvd.models.dictionary import DictionaryClassifier

_BLOCK = 8192


class Membership(Record):
    loss: str
    auc: float  # the chance that a training row has a lower loss than a held-out one
    interval: tuple[float, float]  # 95%, DeLong's


def losses(
    classifier: DictionaryClassifier, rows: np.ndarray, labels: np.ndarray
) -> dict[str, np.ndarray]:
    """The residual under a row's own class's atoms, and its log odds against that class."""
    residuals, odds = np.empty((2, len(rows)))
    for start in range(0, len(rows), _BLOCK):
        part = slice(start, start + _BLOCK)
        own = np.arange(len(rows[part])), labels[part]
        energies = classifier.dictionary.squared_residuals(rows[part], classifier.sparsity)
        residuals[part] = energies[own] if energies.shape[1] > 1 else energies[:, 0]
        # Ordered as the cross-entropy is, but sure rows do not all round to zero.
        logits = classifier.logits(rows[part])
        logits -= logits[own][:, None]
        logits[own] = -np.inf
        odds[part] = logsumexp(logits, axis=1)
    classified = {"cross-entropy": odds} if len(classifier.sizes) > 1 else {}
    return classified | {"residual": residuals}


def threshold_test(loss: str, members: np.ndarray, others: np.ndarray) -> Membership:
    wins, defeats = 1 - _share_below(members, others), _share_below(others, members)
    auc = float(wins.mean())
    reach = 1.96 * math.sqrt(wins.var(ddof=1) / len(wins) + defeats.var(ddof=1) / len(defeats))
    return Membership(loss=loss, auc=auc, interval=(max(0, auc - reach), min(1, auc + reach)))


def _share_below(values: np.ndarray, among: np.ndarray) -> np.ndarray:
    """A tie counts half."""
    ordered = np.sort(among)
    return (ordered.searchsorted(values) + ordered.searchsorted(values, "right")) / (2 * len(among))
