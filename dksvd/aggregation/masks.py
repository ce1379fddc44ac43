"""Pairwise masks: of each pair of sites, one adds a secret stream and the other subtracts it."""

import hmac
from collections.abc import Mapping

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from dksvd.aggregation.streams import SecretStream

_MIN_DRAWN_WORDS = 2**14  # With many peers, drawing a short mask would cost mostly its calls.


class Masks:
    """One site's masks for one attempt of a run.

    context must hold a nonce that this site has just drawn. Then the keys are new, and
    no mask is ever used twice, whatever the coordinator sends.
    """

    def __init__(
        self, name: str, key: X25519PrivateKey, peers: Mapping[str, bytes], context: bytes
    ) -> None:
        self._proof_keys: dict[str, bytes] = {}
        self._pairs: list[tuple[np.ufunc, SecretStream]] = []
        self._unused = np.empty(0, np.uint64)  # the next words of all the streams, added up
        for peer in sorted(peers.keys() - {name}):
            stream_key, self._proof_keys[peer] = _pair_keys(key, peers[peer], context)
            self._pairs.append((np.add if name < peer else np.subtract, SecretStream(stream_key)))

    def proof(self, peer: str, statement: str) -> bytes:
        """A tag that only this site and that peer can make, and only in this attempt."""
        return hmac.digest(self._proof_keys[peer], statement.encode(), "sha256")

    def cover_words(self, words: np.ndarray) -> None:
        """Make integers uniformly random, in place. They wrap around, so masks cancel exactly."""
        if (lacking := len(words) - len(self._unused)) > 0:
            total = np.zeros(max(lacking, _MIN_DRAWN_WORDS), np.uint64)
            mask = np.empty_like(total)
            for combine, stream in self._pairs:
                combine(total, stream.fill(mask), out=total)
            self._unused = np.concatenate([self._unused, total])
        words += self._unused[: len(words)]
        self._unused = self._unused[len(words) :]

    def cover_reals(self, values: np.ndarray, size: float) -> None:
        """Add masks of up to ±size for each peer to float64 values, in place."""
        mask = np.empty(len(values), np.int64)
        for combine, stream in self._pairs:
            combine(values, stream.fill(mask) * (size * 2.0**-63), out=values)


def _pair_keys(key: X25519PrivateKey, public: bytes, context: bytes) -> tuple[bytes, bytes]:
    """One key for masks and one for proofs."""
    shared = key.exchange(X25519PublicKey.from_public_bytes(public))
    both = HKDF(SHA256(), 64, salt=context, info=b"dksvd masks 1").derive(shared)
    return both[:32], both[32:]
