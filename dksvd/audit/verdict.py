"""From each row's best ratio to the rows that count as found.

Among a million vectors some single out a row by luck, and with few features the luck is large. The
held-out rows measure it. Near zero the chance of a ratio under x is a power of x, as the volume of
a small ball is of its radius. That law is fitted to the best held-out rows and carried on to the
*bar*: the ratio that, by this law, luck gives a training row once in a thousand audits.
"""

from collections.abc import Mapping

import numpy as np

from dksvd.audit.matching import Best
from dksvd.base.records import Record

FOUND_RATIO = 0.5
"""The highest bar. Any sum leans towards the rows in it; to show one, it must be this near."""

MIN_HELD_OUT = 10
_FALSE_ALARMS = 1e-3
_TAIL = 20
_MIN_BAR = 1e-4  # rounding keeps even an exact copy from a lower one


class Match(Record):
    ratio: float
    cosine: float


class Finding(Record):
    """One view, matched against rows or against residuals."""

    view: str
    target: str
    found: int
    training: Match  # the best
    held_out: Match


class Verdict(Record):
    found: tuple[int, ...]  # training rows, numbered through all sites
    bars: dict[str, float]  # by target
    findings: tuple[Finding, ...]

    @property
    def blind(self) -> list[str]:
        """The targets that luck matches so well that a leak would not stand out."""
        return [target for target, bar in self.bars.items() if bar < _MIN_BAR]


def luck_bar(held_out: np.ndarray, training: int, false_alarms: float) -> float:
    """Hill's estimate of the tail, in the form that allows for its own error.

    Below the (k+1)-th least ratio r, the logarithms of the k lesser ones are exponential. If their
    sum is S, a new row falls under r·e^-t with chance (k+1)/(n+1)·(1 + t/S)^-k.
    """
    tail = min(_TAIL, len(held_out) - 1)
    *lesser, edge = np.sort(held_out)[: tail + 1]
    expected = training * (tail + 1) / (len(held_out) + 1)
    decay = np.log(edge / np.array(lesser)).sum() * ((expected / false_alarms) ** (1 / tail) - 1)
    return float(edge * np.exp(-decay))


def judge(best: Mapping[tuple[str, str], Best], held: np.ndarray) -> Verdict:
    targets = dict.fromkeys(target for _, target in best)
    bars = {}
    for target in targets:
        ratios = np.min([own.ratio for key, own in best.items() if key[1] == target], axis=0)
        luck = luck_bar(ratios[held], int((~held).sum()), _FALSE_ALARMS / len(targets))
        bars[target] = min(luck, FOUND_RATIO)

    found = {key: ~held & (own.ratio < bars[key[1]]) for key, own in best.items()}
    findings = [
        Finding(
            view=view,
            target=target,
            found=int(found[view, target].sum()),
            training=_best_of(own, ~held),
            held_out=_best_of(own, held),
        )
        for (view, target), own in best.items()
    ]
    rows = np.flatnonzero(np.any([*found.values()], axis=0))
    return Verdict(found=tuple(rows.tolist()), bars=bars, findings=tuple(findings))


def _best_of(best: Best, among: np.ndarray) -> Match:
    row = np.where(among, best.ratio, np.inf).argmin()
    return Match(ratio=best.ratio[row], cosine=np.sqrt(max(0, 1 - best.distance[row] ** 2)))
