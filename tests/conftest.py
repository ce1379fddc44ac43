import os

import pytest
from hypothesis import settings

from tests.daemons import Federation
from tests.samples import blobs, site_tables

os.environ.setdefault("GRPC_VERBOSITY", "NONE")
settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def federation(tmp_path):
    """Three daemons with the default policy."""
    with Federation(tmp_path, site_tables(*blobs(), 3)) as running:
        yield running
