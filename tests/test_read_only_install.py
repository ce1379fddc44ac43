import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import dksvd

MODEL = Path(__file__).parent / "stored/1/images.dksvd"


@pytest.mark.parametrize("environment", [{"HOME": os.devnull}, {}], ids=["unwritable", "no home"])
def test_a_model_predicts_where_no_cache_can_be_written(tmp_path, environment):
    package = tmp_path / "dksvd"
    shutil.copytree(dksvd.__path__[0], package, ignore=shutil.ignore_patterns("__pycache__"))
    # A file in a folder's place stops root too, whom permissions would not.
    for module in package.rglob("__init__.py"):
        module.with_name("__pycache__").touch()
    model = dksvd.load_model(MODEL)
    x = np.random.default_rng(0).random((3, *model.encoding.columns.image_shape))
    np.save(tmp_path / "x.npy", x)
    script = """if True:
    import pwd, sys, numpy
    pwd.getpwuid = {}.__getitem__  # as for a user id with no account
    from dksvd import load_model
    numpy.save("predicted.npy", load_model(sys.argv[1]).predict_proba(numpy.load("x.npy")))"""
    command = [sys.executable, "-c", script, MODEL]
    # Another BLAS kernel would round differently.
    blas = {name: value for name, value in os.environ.items() if name.startswith("OPENBLAS_")}
    subprocess.run(command, cwd=tmp_path, env=environment | blas, check=True)
    assert not (tmp_path / "~").exists()
    np.testing.assert_array_equal(np.load(tmp_path / "predicted.npy"), model.predict_proba(x))
