"""The loss-threshold membership test: does a low loss give away that a row was trained on?"""

import math
from collections import defaultdict

import numpy as np
from scipy.special import logsumexp

from dksvd.base.records import Record
from dksvd.models.predictor import Ensemble

_BLOCK = 8192


class Membership(Record):
    loss: str
    auc: float  # the chance that a training row has a lower loss than a held-out one
    interval: tuple[float, float]  # 95%, DeLong's


def losses(ensemble: Ensemble, features: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    """Each row's log odds against its own class, and the predictors' own losses."""
    found: dict[str, list[np.ndarray]] = defaultdict(list)
    for start in range(0, len(features), _BLOCK):
        block, truth = features[start : start + _BLOCK], labels[start : start + _BLOCK]
        if len(ensemble.bias) > 1:
            # They are ordered as the cross-entropy is, but sure rows do not all round to zero.
            logits, own = ensemble.logits(block), (np.arange(len(block)), truth)
            logits -= logits[own][:, None]
            logits[own] = -np.inf
            found["cross-entropy"].append(logsumexp(logits, axis=1))
        for member in ensemble.members:
            for name, loss in member.own_losses(member.extractor.apply(block), truth).items():
                found[name].append(loss)
    return {name: np.concatenate(parts) for name, parts in found.items()}


def threshold_test(loss: str, members: np.ndarray, others: np.ndarray) -> Membership:
    wins, defeats = 1 - _share_below(members, others), _share_below(others, members)
    auc = float(wins.mean())
    margin = 1.96 * math.sqrt(wins.var(ddof=1) / len(wins) + defeats.var(ddof=1) / len(defeats))
    return Membership(loss=loss, auc=auc, interval=(max(0, auc - margin), min(1, auc + margin)))


def _share_below(values: np.ndarray, among: np.ndarray) -> np.ndarray:
    """A tie counts half."""
    ordered = np.sort(among)
    return (ordered.searchsorted(values) + ordered.searchsorted(values, "right")) / (2 * len(among))
