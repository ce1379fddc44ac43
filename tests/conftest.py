import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from benchmarks.daemons import Federation, reserved_ports
from dksvd.pipeline.warm_up import warm_up
from dksvd.sparse.threads import serial_blas
from tests.samples import blobs, site_tables
from tests.seeding import seeded_secrets

os.environ.setdefault("GRPC_VERBOSITY", "NONE")
settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=60,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def one_blas_thread():
    """Test workers share the cores, and BLAS's threads spin while they wait for each other."""
    with serial_blas():
        yield


@pytest.fixture(autouse=True, scope="session")
def compiled_kernels():
    """Or whichever test came first would compile them against the deadline of its call."""
    warm_up()


@pytest.fixture(autouse=True, scope="module")
def seeded_module():
    """A module's own fixtures are made before those of a test."""
    with seeded_secrets():
        yield


@pytest.fixture(autouse=True)
def seeded_test():
    with seeded_secrets():
        yield


@pytest.fixture(autouse=True, scope="session")
def seeded_children(tmp_path_factory):
    """Seeds every Python process that a test starts, and the daemons that those start."""
    folder = tmp_path_factory.mktemp("seeding")
    (folder / "sitecustomize.py").write_text(
        "from tests.seeding import seeded_secrets\n(held := seeded_secrets()).__enter__()\n"
    )
    with pytest.MonkeyPatch.context() as patch:
        for path in Path(__file__).parents[1], folder:
            patch.setenv("PYTHONPATH", str(path), prepend=os.pathsep)
        yield


@pytest.fixture(autouse=True)
def released_ports():
    with reserved_ports:
        yield


@pytest.fixture
def federation(tmp_path):
    """Three daemons with the default policy."""
    with Federation(tmp_path, site_tables(*blobs(), 3)) as running:
        yield running
