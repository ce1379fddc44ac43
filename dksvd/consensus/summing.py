"""From a Release to its Sum: noise, range check, masks, then the tree or gossip.

Every vector that leaves a site is made here.
"""

import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from dksvd.consensus.mixing import Exchanges, gossip_sum, tree_sum
from dksvd.consensus.plan import MASK_SIZE, MixingPlan
from dksvd.errors import Refusal
from dksvd.job import Job
from dksvd.privacy.accounting import noise_multiplier
from dksvd.privacy.masks import Masks
from dksvd.privacy.releases import Kind, Release, Sum
from dksvd.privacy.streams import SecretStream, content_key, secret_normals

_LONG = 16_384  # values; a shorter vector costs its round trips, not its bytes
_MASKS_DIFFER = (
    "the masks did not cancel: two sites disagree on a roster key or on the job; "
    "run `dksvd check` and give every site the same roster"
)


@dataclass
class Summer:
    """One site's end of the sums of one epoch."""

    site: str
    plan: MixingPlan
    job: Job
    secret: bytes = field(repr=False)  # this site's own, for this run: the source of its noise
    masks: Masks | None = None
    # Called with the sum's place and a digest of its content before anything is sent. May refuse.
    before_release: Callable[[str, bytes], None] = lambda place, content: None
    # For `dksvd audit`: told the sum's kind, this site's share with its noise, and the sum.
    after_sum: Callable[[Kind, np.ndarray, np.ndarray], None] = lambda kind, share, total: None
    rounds: int = 0

    def __post_init__(self) -> None:
        self._tree_rounds = 2 * self.plan.depth()
        self._outgrown: set[float] = set()  # the noise of sums that 16 bits could not hold

    def add(self, release: Release, place: str, budget: float) -> Exchanges[Sum]:
        """place names the sum within the run; budget is its share of the run's privacy budget."""
        sites, noise = len(self.plan.sites), self._own_noise(release, budget)
        values, key = release.values.ravel(), b""
        if noise:
            key = content_key(self.secret, f"{place} {noise!r}", values)
            values = values + secret_normals(key, len(values)) * noise
        self.before_release(place, key)

        if release.kind is Kind.NAMES:
            total = yield from self._add_words(release.kind, np.append(values, np.uint64(0)))
        else:
            limit = release.bound * release.rows + 8 * noise
            # Written so that NaN fails too.
            if not (values.max(initial=0) <= limit and values.min(initial=0) >= -limit):
                raise Refusal(f"a {release.kind.name} contribution is outside its agreed range")
            if release.kind is Kind.ATOMS and self.plan.gossip:
                total = yield from self._gossip(release, values)
            else:
                total = yield from self._add_fixed_point(release.kind, values, limit, noise)
        total = total.reshape(release.values.shape)
        self.after_sum(release.kind, values.reshape(total.shape), total)
        return Sum(total, noise * math.sqrt(sites))

    def _own_noise(self, release: Release, budget: float) -> float:
        """Enough that the full amount is left after the colluders take out their own shares."""
        if not self.job.protected or not release.bound:
            return 0.0
        needed = release.blur
        if self.job.epsilon:
            # The other half of δ is the chance that a rare name gets through.
            multiplier = noise_multiplier(self.job.epsilon, self.job.delta / 2)
            needed = max(needed, release.bound * multiplier / math.sqrt(budget))
        return float(needed) / math.sqrt(max(1, len(self.plan.sites) - self.job.colluders))

    def _add_fixed_point(
        self, kind: Kind, values: np.ndarray, limit: float, noise: float
    ) -> Exchanges[np.ndarray]:
        # A retry shows that some site's values were large, which --epsilon does not account for.
        short = kind is Kind.ATOMS and noise and len(values) > _LONG and not self.job.epsilon
        if short and noise not in self._outgrown:
            if (total := (yield from self._add_short(kind, values, noise))) is not None:
                return total
            self._outgrown.add(noise)
        # The sum cannot wrap, since each site is within limit. A power of two keeps counts whole.
        bits_above_point = math.ceil(math.log2(limit * len(self.plan.sites))) + 1
        narrow = 2.0 ** (bits_above_point - 31) <= noise / 4
        word, real, bits = (np.int32, np.float32, 31) if narrow else (np.int64, np.float64, 63)
        scale = 2.0 ** (bits - bits_above_point)
        words = np.zeros(len(values) + 1, word)
        np.rint(values * scale, out=words[:-1], casting="unsafe")
        total = yield from self._add_words(kind, words)
        return np.multiply(total, 1 / scale, dtype=real, casting="unsafe")

    def _add_short(
        self, kind: Kind, values: np.ndarray, noise: float
    ) -> Exchanges[np.ndarray | None]:
        """In 16 bits, which usually hold all that the noise leaves; None if they did not."""
        step = 2.0 ** math.floor(math.log2(noise / 2))
        words, scaled = np.zeros(len(values) + 1, np.int16), values * np.float32(1 / step)
        if max(scaled.max(), -scaled.min()) < (2**15 - 1) // len(self.plan.sites):
            np.rint(scaled, out=words[:-1], casting="unsafe")
        else:  # Zeros would give away the sum of the other sites.
            SecretStream(secrets.token_bytes(32)).fill(words)[-1] = 1
        total = yield from self._add_masked(kind, words)
        return None if total[-1] else total[:-1] * np.float32(step)

    def _add_words(self, kind: Kind, words: np.ndarray) -> Exchanges[np.ndarray]:
        """The last word is zero at every site, and in the sum unless the masks disagree."""
        total = yield from self._add_masked(kind, words)
        if total[-1] != 0:
            raise Refusal(_MASKS_DIFFER)
        return total[:-1]

    def _add_masked(self, kind: Kind, words: np.ndarray) -> Exchanges[np.ndarray]:
        if self.masks:
            self.masks.cover_words(words)
        self.rounds += self._tree_rounds
        return (yield from tree_sum(self.plan, self.site, kind, words))

    def _gossip(self, release: Release, values: np.ndarray) -> Exchanges[np.ndarray]:
        reals = np.zeros(len(values) + 1)
        reals[:-1] = values
        if self.masks:
            self.masks.cover_reals(reals, MASK_SIZE * release.bound)
        total = yield from gossip_sum(self.plan, self.site, release.kind, reals)
        self.rounds += len(self.plan.gossip)
        if not abs(total[-1]) <= release.bound:
            raise Refusal(_MASKS_DIFFER)
        return total[:-1]
