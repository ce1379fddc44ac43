import os
import random
from types import SimpleNamespace

import pytest
from hypothesis import settings

from dksvd.sparse.threads import serial_blas
from tests.daemons import Federation
from tests.samples import blobs, site_tables

os.environ.setdefault("GRPC_VERBOSITY", "NONE")
settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def one_blas_thread():
    """Test workers share the cores, and BLAS's threads spin while they wait for each other."""
    with serial_blas():
        yield


@pytest.fixture(autouse=True)
def seeded_secrets(monkeypatch):
    """In-memory sites draw their noise from a seeded stream, so a test's result repeats."""
    stream = SimpleNamespace(token_bytes=random.Random(0).randbytes)
    monkeypatch.setattr("dksvd.training.local.secrets", stream)


@pytest.fixture
def federation(tmp_path):
    """Three daemons with the default policy."""
    with Federation(tmp_path, site_tables(*blobs(), 3)) as running:
        yield running
