"""Pairwise masks: of each pair of sites, one adds a secret stream and the other subtracts it."""

import hmac
from collections.abc import Iterator, Mapping

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from dksvd.privacy.streams import fill_secretly


class Masks:
    """One site's masks for one epoch of a run.

    context must hold a nonce that this site has just drawn. Then, as every call takes the next
    stream, no mask is ever used twice, whatever the coordinator sends.
    """

    def __init__(
        self, name: str, key: X25519PrivateKey, peers: Mapping[str, bytes], context: bytes
    ) -> None:
        self._name, self._used = name, 0
        self._keys = {
            peer: _pair_keys(key, public, context) for peer, public in peers.items() if peer != name
        }

    def proof(self, peer: str, statement: str) -> bytes:
        """A tag that only this site and that peer can make, and only in this epoch."""
        return hmac.digest(self._keys[peer][1], statement.encode(), "sha256")

    def _streams(self, size: int, dtype: np.dtype) -> Iterator[tuple[np.ufunc, np.ndarray]]:
        self._used += 1
        stream = np.empty(size, dtype)
        for peer, (key, _) in self._keys.items():
            yield (
                np.add if self._name < peer else np.subtract,
                fill_secretly(key, self._used, stream),
            )

    def cover_words(self, words: np.ndarray) -> None:
        """Make integers uniformly random, in place. They wrap around, so masks cancel exactly."""
        for combine, stream in self._streams(len(words), words.dtype):
            combine(words, stream, out=words)

    def cover_reals(self, values: np.ndarray, size: float) -> None:
        """Add masks of up to ±size for each peer to float64 values, in place."""
        for combine, stream in self._streams(len(values), np.dtype(np.int64)):
            combine(values, stream * (size * 2.0**-63), out=values)


def _pair_keys(key: X25519PrivateKey, public: bytes, context: bytes) -> tuple[bytes, bytes]:
    """One key for masks and one for proofs."""
    shared = key.exchange(X25519PublicKey.from_public_bytes(public))
    both = HKDF(SHA256(), 64, salt=context, info=b"dksvd masks 1").derive(shared)
    return both[:32], both[32:]
