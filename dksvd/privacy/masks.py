"""Pairwise masks: of each pair of sites, one adds a secret stream and the other subtracts it."""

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
        self._pairs = [
            (np.add if name < peer else np.subtract, _pair_key(key, public, context))
            for peer, public in peers.items()
            if peer != name
        ]
        self._used = 0

    def _streams(self, size: int, dtype: np.dtype) -> Iterator[tuple[np.ufunc, np.ndarray]]:
        self._used += 1
        stream = np.empty(size, dtype)
        for combine, key in self._pairs:
            yield combine, fill_secretly(key, self._used, stream)

    def cover_words(self, words: np.ndarray) -> None:
        """Make integers uniformly random, in place. They wrap around, so masks cancel exactly."""
        for combine, stream in self._streams(len(words), words.dtype):
            combine(words, stream, out=words)

    def cover_reals(self, values: np.ndarray, size: float) -> None:
        """Add masks of up to ±size for each peer to float64 values, in place."""
        for combine, stream in self._streams(len(values), np.dtype(np.int64)):
            combine(values, stream * (size * 2.0**-63), out=values)


def _pair_key(key: X25519PrivateKey, public: bytes, context: bytes) -> bytes:
    shared = key.exchange(X25519PublicKey.from_public_bytes(public))
    return HKDF(SHA256(), 32, salt=context, info=b"dksvd masks 1").derive(shared)
