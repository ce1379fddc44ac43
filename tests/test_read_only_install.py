import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

import dksvd

MODEL = Path(__file__).parent / "stored/1/images.dksvd"


def test_a_model_predicts_where_no_cache_can_be_written(tmp_path):
    package = tmp_path / "dksvd"
    shutil.copytree(dksvd.__path__[0], package, ignore=shutil.ignore_patterns("__pycache__"))
    # A file in a folder's place stops root too, whom permissions would not.
    for module in package.rglob("__init__.py"):
        module.with_name("__pycache__").touch()
    model = dksvd.load_model(MODEL)
    x = np.random.default_rng(0).random((3, *model.encoding.columns.image_shape))
    np.save(tmp_path / "x.npy", x)
    script = """if True:
    import sys, numpy
    from dksvd import load_model
    numpy.save("predicted.npy", load_model(sys.argv[1]).predict_proba(numpy.load("x.npy")))"""
    command = [sys.executable, "-c", script, MODEL]
    subprocess.run(command, cwd=tmp_path, env={"HOME": os.devnull}, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "predicted.npy"), model.predict_proba(x))
