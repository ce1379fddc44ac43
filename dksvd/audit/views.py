"""What a site sees of each sum, and what it can work out from several."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dksvd.aggregation import fixed_point
from dksvd.aggregation.contribution import Contribution
from dksvd.aggregation.layout import Layout
from dksvd.aggregation.mixing import Exchange
from dksvd.simulation.federation import LocalFederation

MESSAGES = "messages"
SUMS = "sums less own share"
DIFFERENCES = "differences of sums"
AVERAGES = "averages of sums"
AXES = "axes of averages"
PARAMETERS = "parameters during the run"
MODEL = "the model's prototypes"
VIEWS = (MESSAGES, SUMS, DIFFERENCES, AVERAGES, AXES, PARAMETERS, MODEL)

_MAX_AT_ONCE = 10  # messages and viewers of one sum; in a larger federation they take turns
_FOLLOWED = 4  # viewers whose sums are also followed from step to step
_DECAY = 0.8  # the weight that a short average leaves to the steps before


@dataclass(frozen=True)
class View:
    """One sum, or something made from sums, as one viewer has it."""

    name: str
    vectors: np.ndarray
    viewer: tuple[int, ...] = ()  # the sites that see it; finding their own rows is no leak


@dataclass(frozen=True)
class SeenSum:
    layouts: tuple[Layout, ...]
    views: list[View]

    def lines(self, layout: Layout) -> list[View]:
        """The views of this sum as lines that can be compared with rows."""
        read, width = layout.lines or np.atleast_2d, layout.extractor.width
        return [replace(view, vectors=read(view.vectors)[:, :width]) for view in self.views]


class Recorder:
    """Listens to a federation, and hands over each sum once all sites have it.

    It keeps each site's first message of a sum; later ones only mix those. The parts of a long one
    are put together, as if one neighbour had them all. Fixed-point words are read as signed
    numbers, which is all the decoding that a direction needs. A viewer could also strip the masks
    that it shares with the sender, but what is left is either still uniform or, if no other mask
    remains, the sum less the viewer's share.
    """

    def __init__(self, on_sum: Callable[[SeenSum], None]) -> None:
        self._on_sum, self._count = on_sum, 0
        self._sent: dict[str, list[np.ndarray | None]] = {}  # by sender, in parts
        self._done: list[deque[tuple[np.ndarray, np.ndarray | None]]] = []
        self._viewers: list[tuple[int, ...]] = []

    def attach(self, federation: LocalFederation) -> None:
        trainers = list(federation.trainers.values())
        # The largest sites first, since they can take the most out of a sum.
        order = sorted(range(len(trainers)), key=lambda site: -len(trainers[site].site.table))
        colluders = min(federation.first.site.job.colluders, len(order) - 1)
        self._viewers = [tuple((order * 2)[at : at + colluders]) for at in range(len(order))]
        for trainer in trainers:
            self._done.append(deque())
            trainer.aggregator.after_sum = partial(
                self._summed, trainer.aggregator.site, self._done[-1]
            )

    def observe(self, sender: str, receiver: str, exchange: Exchange) -> None:
        at, count = exchange.part
        parts = self._sent.setdefault(sender, [None] * count)
        if count == len(parts) and parts[at] is None:
            parts[at] = exchange.vector

    def _summed(
        self,
        site: str,
        sums: deque,
        contribution: Contribution,
        share: np.ndarray,
        total: np.ndarray,
    ) -> None:
        parts = [part for part in self._sent.pop(site, []) if part is not None]
        sums.append((share, np.concatenate(parts) if parts else None))
        if not all(self._done):
            return
        shares, sent = zip(*(sums.popleft() for sums in self._done), strict=True)
        if not contribution.layouts or not total.size:
            return
        self._count += contribution.iterative
        views = [
            View(SUMS, np.subtract(total, sum(shares[at] for at in viewer), dtype="f"), viewer)
            for viewer in self._in_turn(self._viewers)
        ]
        for words in self._in_turn([words for words in sent if words is not None]):
            views.append(View(MESSAGES, _as_numbers(words, total.size).reshape(total.shape)))
        self._on_sum(SeenSum(contribution.layouts, views))

    def _in_turn(self, items: Sequence) -> list:
        rest, room = [*items[_FOLLOWED:]], _MAX_AT_ONCE - _FOLLOWED
        start = self._count * room % max(1, len(rest))
        return [*items[:_FOLLOWED], *(rest[start:] + rest[:start])[:room]]


def _as_numbers(message: np.ndarray, count: int) -> np.ndarray:
    numbers = message[:-1]
    if message.dtype == np.uint64 and count:
        numbers = np.empty(count)
        fixed_point.unpack(message, round(count / (len(message) - 1)), numbers)
    # Scaled down, or the squares of 64-bit words would overflow.
    return np.multiply(numbers, 2.0**-20, dtype=np.float32, casting="unsafe")


class History:
    """Sums of one sort, line by line. Noise is new at each step, so averages shed it."""

    def __init__(self, lines: int, width: int) -> None:
        self._kept = np.zeros((_FOLLOWED, 3, lines, width), np.float32)

    def follow(self, lines: np.ndarray, views: list[View]) -> list[View]:
        made = []
        sums = [view for view in views if view.name == SUMS]
        for view, (last, recent, whole) in zip(sums, self._kept, strict=False):
            now, before = view.vectors, last[lines]
            last[lines] = now
            recent[lines] = lately = _DECAY * recent[lines] + now
            whole[lines] = always = whole[lines] + now
            difference = (now - before) * before.any(axis=1, keepdims=True)
            made += [View(DIFFERENCES, difference, view.viewer)]
            made += [View(AVERAGES, average, view.viewer) for average in (lately, always)]
        return made
