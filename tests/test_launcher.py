import subprocess
import sys
from dataclasses import asdict, replace
from multiprocessing import Pipe

import numpy as np
import pandas as pd

from dksvd.data.table import table_from_arrays
from dksvd.files.frames import as_table
from dksvd_cli.launcher import receive_tables, send_tables


def test_every_field_of_a_table_reaches_the_daemon():
    frame = pd.DataFrame({"âge": [1.5, np.nan, 3], "array": ["a", None, "年"]})
    mixed = replace(as_table(frame, np.array([0, 1, 0])), source="caf\udce9.csv", faults={"x": "?"})
    images = table_from_arrays(np.arange(48, dtype=np.uint8).reshape(4, 3, 4)[::2], None)
    for tables in (mixed, images), (images.take(slice(0)), None):
        ours, theirs = Pipe()
        send_tables(ours, tables)
        for sent, received in zip(tables, receive_tables(theirs), strict=True):
            if sent is None:
                assert received is None
                continue
            expected = replace(sent, source="its file", faults=dict.fromkeys(sent.faults, ""))
            expected = replace(expected, written=dict(sent.written))
            np.testing.assert_equal(asdict(received), asdict(expected))
            assert repr(received) == repr(expected)  # so tuples and dtypes are kept too


def test_a_script_without_a_main_guard_runs_once(tmp_path):
    (tmp_path / "script.py").write_text(
        "from dksvd_cli.cluster import local_daemons\n"
        "from tests.samples import blobs, site_tables\n"
        "print('started')\n"
        "with local_daemons(site_tables(*blobs(), 2)) as cluster:\n"
        "    print(cluster.notices())\n"
    )
    printed = subprocess.check_output([sys.executable, tmp_path / "script.py"], text=True)
    assert printed.split() == ["started", "{}"]
