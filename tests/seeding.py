"""Secrets that are the same in every run, so that no test passes or fails by the draw."""

import random
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from dksvd.aggregation.streams import content_key
from site_server.run_store import RunStore

_create_store = RunStore.create


def _store_with_secret_by_name(site_folder, manifest):
    """Daemons enlist in any order, so they cannot share one stream."""
    secret = random.Random(site_folder.name).randbytes(32).hex()
    return _create_store(site_folder, manifest.replace(secret=secret))


def _key_by_place(secret, context, values):
    """The real key hashes the values, so another processor's rounding would redraw all noise."""
    place, _noise = context.split()
    return content_key(secret, place, np.empty(0))


@contextmanager
def seeded_secrets():
    draw = random.Random(2).randbytes
    keys = SimpleNamespace(generate=lambda: X25519PrivateKey.from_private_bytes(draw(32)))
    with (
        patch("dksvd.simulation.federation.secrets", SimpleNamespace(token_bytes=draw)),
        patch("dksvd.simulation.federation.X25519PrivateKey", keys),
        patch("dksvd.aggregation.aggregator.content_key", _key_by_place),
        patch.object(RunStore, "create", _store_with_secret_by_name),
    ):
        yield
