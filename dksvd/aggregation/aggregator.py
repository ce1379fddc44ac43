"""From a Contribution to its Sum: noise, rounding, masks, then an exact sum or gossip.

Every vector that leaves a site is made here.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import NormalDist

import numpy as np

from dksvd.aggregation import fixed_point
from dksvd.aggregation.contribution import MIN_SUPPORT, Contribution, Kind, Selected, Selection, Sum
from dksvd.aggregation.masks import Masks
from dksvd.aggregation.mixing import MAX_DIRECT_BYTES, Exchanges, direct_sum, gossip_sum, tree_sum
from dksvd.aggregation.plan import MASK_SIZE, MixingPlan
from dksvd.aggregation.safeguards import Safeguards
from dksvd.aggregation.streams import content_key, secret_normals
from dksvd.base.errors import Refusal

_MIN_LONG = 16_384  # values; a shorter vector costs its round trips, not its bytes
# A repeated sum gets lanes that hold so many times its recent peak, which fades by this factor.
_HEADROOM, _PEAK_DECAY = 1.5, 0.9
# First guesses, in steps of the grid. An update then takes 16 bits, and any other long sum 21.
_FIRST_UPDATE_PEAK, _FIRST_PEAK = 2**14, 2**19
_MASKS_DIFFER = (
    "the masks did not cancel: two sites disagree on a roster key or on the job; "
    "run `dksvd check` and give every site the same roster"
)


@dataclass
class Aggregator:
    """One site's end of the sums of one attempt."""

    site: str
    plan: MixingPlan
    safeguards: Safeguards
    secret: bytes = field(repr=False)  # this site's own, for this run: the source of its noise
    masks: Masks | None = None
    # Called with the sum's place and a digest of its content before anything is sent. May refuse.
    before_release: Callable[[str, bytes], None] = lambda place, content: None
    # For `dksvd audit`: told the contribution, this site's share with its noise, and the sum.
    after_sum: Callable[[Contribution, np.ndarray, np.ndarray], None] = lambda *seen: None
    rounds: int = 0

    def __post_init__(self) -> None:
        self._places, self._tree_rounds = self.plan.places(self.site), 2 * self.plan.depth()
        self._direct = self.plan.direct_peers(self.site)
        self._peaks: dict[tuple[Kind, float], float] = {}  # of long totals, by kind and grid

    @property
    def usual_rounds(self) -> int:
        """The exchanges in sequence that most sums take."""
        return len(self.plan.gossip) or (1 if self._direct else self._tree_rounds)

    def add(self, contribution: Contribution, place: str, budget: float) -> Exchanges[Sum]:
        """place names the sum within the run; budget is its share of the run's privacy budget."""
        sites, values, key = len(self.plan.sites), contribution.values.ravel(), b""
        # Enough that the full amount is left after the colluders take out their own shares.
        honest = max(1, sites - self.safeguards.colluders)
        noise = self.safeguards.noise(
            contribution.sensitivity, contribution.min_noise, budget
        ) / math.sqrt(honest)
        if noise:
            key = content_key(self.secret, f"{place} {noise!r}", values)
            values = values + self._normals(key, len(values)) * noise
        self.before_release(place, key)
        if contribution.sensitivity:
            total = yield from self._add_reals(contribution, values, noise)
        else:
            total = yield from self._add_words(contribution.kind, values)
        total = total.reshape(contribution.values.shape)
        self.after_sum(contribution, values.reshape(total.shape), total)
        return Sum(total, noise * math.sqrt(sites))

    def select(self, selection: Selection, place: str, budget: float) -> Selected:
        """Gaussian thresholding. No other site adds noise here, so this one adds all of it."""
        noise = self.safeguards.noise(math.sqrt(selection.keys_per_row), 1.0, budget)
        if not noise:
            return Selected({}, 0.0)
        threshold = MIN_SUPPORT + 0.5
        if self.safeguards.epsilon:
            # Half of δ is the chance that any key which only one row holds gets through.
            chance = self.safeguards.delta / 2 / selection.keys_per_row
            threshold = max(threshold, 1 - noise * NormalDist().inv_cdf(chance))
        keys = sorted(selection.counts)
        counts = np.array([selection.counts[key] for key in keys], float)
        seed = content_key(self.secret, f"{place} {noise!r}", counts)
        noisy = zip(keys, (counts + self._normals(seed, len(keys)) * noise).tolist(), strict=True)
        return Selected({key: count for key, count in noisy if count >= threshold}, threshold)

    def _normals(self, key: bytes, count: int) -> np.ndarray:
        """Float32 is faster, but its tails end at 6.8 deviations, which a proof cannot ignore."""
        return secret_normals(key, count, np.float64 if self.safeguards.epsilon else np.float32)

    def _add_reals(
        self, contribution: Contribution, values: np.ndarray, noise: float
    ) -> Exchanges[np.ndarray]:
        limit = contribution.sensitivity * contribution.max_rows + 10 * noise
        # Written so that NaN fails too.
        if not (values.max(initial=0) <= limit and values.min(initial=0) >= -limit):
            raise Refusal(f"a {contribution.kind.name} contribution is outside its agreed range")
        # The grid is a power of two, which keeps counts whole. It is about half the noise, since
        # the low bits of a noisy float can give away the value that the noise was added to.
        total_bits = math.ceil(math.log2(limit * len(self.plan.sites))) + 1
        grid = 2.0 ** max(total_bits - 63, math.floor(math.log2(noise / 2)) if noise else -1000)
        integers = np.rint(values * (1 / grid) if noise else values.astype(float) / grid)
        if contribution.iterative and self.plan.gossip:
            return (yield from self._gossip(contribution, integers * grid))
        safe_lanes = 2 if 2.0**total_bits <= grid * 2**31 else 1
        total = yield from self._add_integers(contribution, integers, grid, safe_lanes)
        total *= grid
        return total

    def _add_integers(
        self, contribution: Contribution, integers: np.ndarray, grid: float, safe_lanes: int
    ) -> Exchanges[np.ndarray]:
        """A long sum first tries the narrowest lanes that held the totals like it before."""
        total: np.ndarray = np.empty(len(integers), np.float32 if safe_lanes > 1 else np.float64)
        series, lanes, long = (contribution.kind, grid), safe_lanes, len(integers) > _MIN_LONG
        guess = _FIRST_UPDATE_PEAK if contribution.iterative else _FIRST_PEAK
        # Without noise the grid is as fine as the words allow, so there is nothing to guess.
        peak = self._peaks.get(series, 0 if self.safeguards.level == "none" else guess)
        if long and peak:
            lanes = max(safe_lanes, fixed_point.lanes_for(_HEADROOM * peak))
        for tried in sorted({lanes, safe_lanes}, reverse=True):
            words = yield from self._add_masked(
                contribution.kind, fixed_point.pack(integers, tried)
            )
            if fixed_point.unpack(words, tried, total):
                if long:
                    recent = _PEAK_DECAY * self._peaks.get(series, 0)
                    self._peaks[series] = max(recent, float(total.max()), -float(total.min()))
                return total
        raise Refusal(_MASKS_DIFFER)

    def _add_words(self, kind: Kind, values: np.ndarray) -> Exchanges[np.ndarray]:
        """Modulo 2⁶⁴. A last word is zero at every site, and so in the sum if the masks cancel."""
        total = yield from self._add_masked(kind, np.append(values.astype(np.uint64), np.uint64(0)))
        if total[-1] != 0:
            raise Refusal(_MASKS_DIFFER)
        return total[:-1]

    def _add_masked(self, kind: Kind, words: np.ndarray) -> Exchanges[np.ndarray]:
        if self.masks:
            self.masks.cover_words(words)
        if self._direct and words.nbytes < MAX_DIRECT_BYTES:
            self.rounds += 1
            return (yield from direct_sum(self._direct, kind, words))
        self.rounds += self._tree_rounds
        return (yield from tree_sum(self._places, kind, words))

    def _gossip(self, contribution: Contribution, values: np.ndarray) -> Exchanges[np.ndarray]:
        reals = np.zeros(len(values) + 1)
        reals[:-1] = values
        if self.masks:
            self.masks.cover_reals(reals, MASK_SIZE * contribution.sensitivity)
        total = yield from gossip_sum(self.plan, self.site, contribution.kind, reals)
        self.rounds += len(self.plan.gossip)
        if not abs(total[-1]) <= contribution.sensitivity:
            raise Refusal(_MASKS_DIFFER)
        return total[:-1]
