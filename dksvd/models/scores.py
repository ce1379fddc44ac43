"""What a model made of some labelled rows, and the bins that their scores are counted in.

A row's score is the log-odds of the second class. With more than two classes it is the log-odds of
the predicted class.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit, softmax

_SMALL = [0.01, 0.1, 0.2, 0.3, 0.5, 1, 1.5, 2, 3, 4, 5, 6, 8, 10, 12, 15, 20, 25, 30, 35, 40, 45]
_LOWER_HALF = logit(np.array(_SMALL) / 100)
LADDER = np.concatenate([_LOWER_HALF, [0], -_LOWER_HALF[::-1]])
"""The log-odds of round probabilities. Every threshold that is reported is one of them."""

_EXACT_BINS = 2**14
_MAX_LOGIT = 1e30  # far beyond any honest model, and safe to subtract
_MAX_EXACT_LOSS = 36.0  # as in scikit-learn, which clips a probability at the machine's epsilon
_MAX_LOSS_OVER_CHANCE = 5.3  # under noise, no row counts as less likely than 1/200 of a guess
_MIN_BINS, _MAX_BINS, _MAX_CONFIDENCE_BINS = 4, 20, 6
_MIN_BIN_ROWS = 15  # the support rule, and two deviations of the noise in a running total


class Scored(NamedTuple):
    """A few numbers for each row, however many classes there are."""

    labels: np.ndarray
    predicted: np.ndarray
    scores: np.ndarray
    own: np.ndarray  # the probability of the row's own class
    top: np.ndarray  # that of the predicted class
    squares: np.ndarray  # the sum of the squares of all the probabilities

    @staticmethod
    def joined(parts: Iterable["Scored"]) -> "Scored":
        none = [np.zeros(0, int)] * 2 + [np.zeros(0)] * 4
        return Scored(*map(np.concatenate, zip(none, *parts, strict=True)))

    def take(self, chosen: np.ndarray | slice) -> "Scored":
        return Scored(*(values[chosen] for values in self))


def scored(blocks: Iterable[tuple[np.ndarray, np.ndarray]]) -> Scored:
    """From blocks of labels and logits. No logit, even NaN, can cause an error or a large term."""
    parts = []
    for labels, raw in blocks:
        logits = np.nan_to_num(raw.astype(float)).clip(-_MAX_LOGIT, _MAX_LOGIT)
        chances = softmax(logits, axis=1)
        own, top = chances[np.arange(len(labels)), labels], chances.max(axis=1)
        scores = logits[:, 1] - logits[:, 0] if logits.shape[1] == 2 else logit(top)
        squares = (chances**2).sum(axis=1)
        parts.append(Scored(labels, logits.argmax(axis=1), scores, own, top, squares))
    return Scored.joined(parts)


@dataclass(frozen=True)
class Bins:
    edges: np.ndarray  # rising scores; one that equals an edge is in the bin below
    risks: np.ndarray  # the mean predicted probability in each bin
    max_loss: float
    max_confidence: float = 1.0  # the losses take no prediction to be surer than this
    spread: np.ndarray | float = 0.0  # of each bin's scores: 0 if they are equal, 1 if all differ

    @staticmethod
    def exact() -> "Bins":
        """Without noise, bins cost nothing, and so many give the figures to four digits."""
        fine = 2 * np.tan(np.pi * (np.arange(1, _EXACT_BINS) / _EXACT_BINS - 0.5))
        edges = np.union1d(fine, LADDER)
        return Bins(edges, _middles(edges), _MAX_EXACT_LOSS)

    @staticmethod
    def fitted(on_ladder: np.ndarray, noise: float, classes: int) -> "Bins":
        """Each bin adds noise, so these are few, and lie where noisy counts found the scores."""
        # The rising sequence that is nowhere far from the noisy running total.
        noisy = on_ladder.cumsum()
        running = (np.maximum.accumulate(noisy) + np.minimum.accumulate(noisy[::-1])[::-1]) / 2
        running = running.clip(0, max(0, noisy[-1]))
        rows, middles = np.diff(running, prepend=0) + 1e-9, _middles(LADDER)
        # Wide bins blur the figures and many add noise. The best number goes as this root.
        most = _MAX_BINS if classes == 2 else _MAX_CONFIDENCE_BINS
        count = int(np.clip(math.sqrt(rows.sum() / max(noise, 1e-9)) / 3, _MIN_BINS, most))
        # A rare class needs bins as much as a common one, so each is expected to fill half.
        expected = [rows * middles, rows * (1 - middles)]
        reached = np.mean([part.cumsum()[:-1] / part.sum() for part in expected], axis=0)
        cuts = np.abs(reached - np.arange(1, count)[:, None] / count).argmin(axis=1)
        if classes == 2:  # The decision is an edge too, in place of the nearest.
            cuts[np.abs(reached[cuts] - reached[len(_SMALL)]).argmin()] = len(_SMALL)
        cuts = _supported_cuts(np.unique(cuts), running, len(_SMALL) if classes == 2 else None)
        starts = np.append(0, cuts + 1)
        sizes = np.add.reduceat(rows, starts)
        risks = np.add.reduceat(rows * middles, starts) / sizes
        spread = 1 - np.add.reduceat(rows**3, starts) / sizes**3
        max_loss = _MAX_LOSS_OVER_CHANCE + math.log(classes)
        return Bins(
            LADDER[cuts], risks, max_loss, _supported_confidence(on_ladder, classes), spread
        )


def count_on_ladder(rows: Scored) -> np.ndarray:
    """Each row adds one to one count."""
    return np.bincount(LADDER.searchsorted(rows.scores), minlength=len(LADDER) + 1).astype(float)


def _middles(edges: np.ndarray) -> np.ndarray:
    bounds = np.concatenate([[0], expit(edges), [1]])
    return (bounds[1:] + bounds[:-1]) / 2


def _supported_cuts(cuts: np.ndarray, running: np.ndarray, decision: int | None) -> np.ndarray:
    """Without those that would leave a bin of a few rows, whose counts would give their classes."""
    kept = [] if decision is None else [decision]
    for cut in cuts:
        if np.abs(np.array([0, running[-1], *running[kept]]) - running[cut]).min() >= _MIN_BIN_ROWS:
            kept.append(cut)
    return np.sort(np.array(kept, int))


def _supported_confidence(on_ladder: np.ndarray, classes: int) -> float:
    """The highest confidence that enough rows reach.

    A model could be sure of one row and guess at the rest, so that the loss gave that row's class.
    """
    surest_first = on_ladder[::-1] + on_ladder if classes == 2 else on_ladder[::-1]
    limits = np.append(expit(LADDER), 1)[::-1]
    enough = surest_first.cumsum() >= _MIN_BIN_ROWS
    return max(float(limits[enough.argmax()]), 1 / classes)
