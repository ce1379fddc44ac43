"""Folders, databases, queries, encodings, limits, and tables larger than memory."""

import gzip
import mmap
import os
import sqlite3
import subprocess
import sys
import zipfile
from contextlib import closing

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dksvd.base import limits
from dksvd.base.errors import DksvdError
from dksvd.data.columns import written_texts
from dksvd.files import source, spill
from dksvd.files.locations import stamp
from dksvd.files.tables import Reading, read_table, stream_table
from dksvd_cli.main import main
from tests.test_files import columns

ROWS = {"age": [61, 47, 35], "dose": [0.1 + 0.2, None, 2.5], "ward": ["a/b", "c", None]}
FRAME = pd.DataFrame(ROWS)


def sqlite_url(tmp_path, frame):
    with closing(sqlite3.connect(tmp_path / "site.db")) as database:
        frame.to_sql("visits", database, index=False)
    return f"sqlite:///{tmp_path}/site.db"


@pytest.fixture
def folder(tmp_path):
    names = [
        "year=2023/ward=a%2Fb",
        "year=2023/ward=c",
        "year=2024/ward=__HIVE_DEFAULT_PARTITION__",
    ]
    for row, name in enumerate(names):
        (part := tmp_path / "export" / name).mkdir(parents=True)
        order = ["age", "dose"][:: -1 if row else 1]
        FRAME[order].iloc[[row]].to_parquet(part / "part-0.snappy.parquet", index=False)
        (part / ".part-0.snappy.parquet.crc").write_bytes(b"crc")
    (tmp_path / "export" / "_SUCCESS").touch()
    return tmp_path / "export"


def test_a_spark_folder_is_one_table(folder):
    expected = ROWS | {"year": [2023, 2023, 2024]}
    assert columns(read_table(folder)) == expected
    assert columns(*stream_table(str(folder) + "/")) == expected


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("_temporary", "still being written"),
        ("_delta_log", "deleted rows"),
        ("more.csv", r"more\.csv is not readable as Parquet"),
        ("more.parquet", "only one of .* has the column 'year'"),
    ],
)
def test_no_part_of_a_folder_is_skipped_in_silence(folder, name, cause):
    (FRAME.to_parquet if name.endswith(".parquet") else FRAME.to_csv)(folder / name)
    with pytest.raises(DksvdError, match=cause):
        read_table(folder)


def test_sparks_timestamps_keep_far_dates(tmp_path):
    far = pa.table({"until": pa.array([253_402_214_400], pa.timestamp("s"))})  # 9999-12-31
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pq.write_table(far, tmp_path / "a.parquet", **options)
    assert columns(read_table(tmp_path / "a.parquet")) == {"until": [253_402_214_400]}


def test_a_stamp_changes_with_the_data(folder):
    before = stamp(folder)
    assert stamp(folder) == before
    next(folder.rglob("*.parquet")).unlink()
    assert stamp(folder) != before
    assert stamp("sqlite:///a.db") != stamp("sqlite:///a.db")


def test_sqlite_keeps_every_digit_and_stays_unchanged(tmp_path):
    url = sqlite_url(tmp_path, FRAME)
    assert columns(read_table(url, Reading(query="select * from visits;"))) == ROWS
    blanks = Reading(query="select coalesce(dose, '') as dose from visits -- with blanks")
    assert columns(read_table(url, blanks)) == {"dose": ROWS["dose"]}
    for query in None, "delete from visits returning age", "select * from absent":
        with pytest.raises(DksvdError, match=r"site\.db"):
            read_table(url, Reading(query=query))
    with pytest.raises(DksvdError, match="There is no file"):
        read_table(f"{url}x", blanks)
    assert len(read_table(tmp_path / "site.db", Reading(query="select 1 from visits"))) == 3


def test_commands_take_a_database_url(tmp_path):
    frame = pd.DataFrame({"x": np.arange(200) / 7, "ill": np.arange(200) // 100})
    data = [sqlite_url(tmp_path, frame), "--query", "select * from visits"]
    model, out = str(tmp_path / "model"), tmp_path / "out.csv"
    assert main(["fit", *data, "--label", "ill", "--out", model]) == 0
    assert main(["evaluate", model, *data]) == 0
    assert main(["predict", model, *data, "--out", str(out)]) == 0
    assert len(pd.read_csv(out)) == 200
    assert main(["predict", model, *data, "--out", str(tmp_path / "site.db")]) == 1


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://ann:hunter2@127.0.0.1:1/db",
        "postgresql://ann:1/hunter2?@127.0.0.1:1/db",
        "postgres://127.0.0.1:1/db?user=ann&password=hunter2",
        "mysql://ann:hunter2@127.0.0.1:1/db",
    ],
)
def test_a_password_in_a_url_is_refused_and_not_repeated(tmp_path, capsys, url):
    out = ["--query", "select 1", "--label", "y", "--out", str(tmp_path / "model")]
    assert main(["simulate", url, *out]) == 1
    said = capsys.readouterr().err
    assert "URL" in said and "hunter2" not in said


@pytest.mark.skipif("DKSVD_POSTGRES" not in os.environ, reason=".ci/run starts the server")
def test_postgresql(monkeypatch):
    url = os.environ["DKSVD_POSTGRES"]
    query = """select n, (n / 8.0)::numeric(9, 3) as dose, n = 1 as ill,
        date '1970-01-01' + n as day,
        timestamptz '1970-01-01 02:00:07+02' as seen, nullif('w' || n, 'w2') as ward
        from generate_series(1, 2) n order by n"""
    assert columns(read_table(url, Reading(query=query))) == {
        "n": [1, 2],
        "dose": [0.125, 0.25],
        "ill": ["true", "false"],
        "day": [86_400, 172_800],
        "seen": [7, 7],
        "ward": ["w1", None],
    }
    many = Reading(query="select n from generate_series(1, 3000000) n")
    assert sum(block.numbers.sum() for block in stream_table(url, many)) == 4_500_001_500_000
    with pytest.raises(DksvdError, match="read-only"):
        read_table(url, Reading(query="select * from pg_class for update"))
    with pytest.raises(DksvdError, match="division by zero"):
        read_table(
            url, Reading(query="select 1 / (3000000 - n) from generate_series(1, 3000000) n")
        )
    monkeypatch.setenv("PGPASSWORD", "hunter2")
    with pytest.raises(DksvdError, match="password authentication failed") as refusal:
        read_table(url, Reading(query=query))
    assert "hunter2" not in str(refusal.value)


def test_a_query_chooses_rows_and_derives_columns(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("age;kg;code;seen\n61;80,5;010;25.01.2024\n47;-9;10;01.02.2024\n9;30;7;NA\n")
    query = """select kg * 2 as twice, code, month(seen) as month from data
        where age > (select avg(age) from data)"""
    table = read_table(path, Reading(query=query, missing=("kg=-9", "month=2")))
    assert columns(table) == {"twice": [161, None], "code": [10, 10], "month": [1, None]}
    with pytest.raises(DksvdError, match="no column 'kilos'"):
        read_table(path, Reading(query=query, missing=("kilos=-9",)))
    assert written_texts(table, "code").values == ("010", "10")


@pytest.mark.parametrize(
    "query",
    ["from 'a.csv'", "copy data to 'b.csv'", "select absent from data", "from data limit 0"],
)
def test_a_query_reads_its_own_file_and_writes_nothing(tmp_path, monkeypatch, query):
    monkeypatch.chdir(tmp_path)
    FRAME.to_csv("a.csv", index=False)
    with pytest.raises(DksvdError, match="query"):
        read_table("a.csv", Reading(query=query))
    assert os.listdir() == ["a.csv"]  # noqa: PTH208


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_the_owner_names_the_encoding(tmp_path, encoding):
    (tmp_path / "a.csv").write_text("Größe,Ort\n1,Köln\n", encoding)
    with pytest.raises(DksvdError, match="--encoding"):
        read_table(tmp_path / "a.csv")
    table = read_table(tmp_path / "a.csv", Reading(encoding=encoding))
    assert columns(table) == {"Größe": [1], "Ort": ["Köln"]}


@pytest.mark.parametrize("version", [114, 118])
def test_a_stata_file_is_called_by_its_name(tmp_path, version):
    FRAME.to_stata(tmp_path / "a.dta", version=version)
    with pytest.raises(DksvdError, match="is a Stata file"):
        read_table(tmp_path / "a.dta")


@pytest.mark.parametrize("start", [b"", b"x,y\n" + b"1,2\n" * 2000])
def test_a_long_line_is_refused_before_its_end_is_read(tmp_path, start):
    packed = gzip.compress(start + b"1" * 4 * limits.MAX_LINE_CHARACTERS, 1)
    (tmp_path / "a.csv.gz").write_bytes(packed[:-100])
    with pytest.raises(DksvdError, match="too long a line"):
        read_table(tmp_path / "a.csv.gz")


def test_a_stray_cell_is_refused_but_stray_formatting_is_not(tmp_path):
    book = openpyxl.Workbook()
    for row in ["x", "y"], [1, 2]:
        book.active.append(row)
    book.active["XFD5000"].number_format = "0.00"
    book.save(tmp_path / "a.xlsx")
    assert len(read_table(tmp_path / "a.xlsx")) == 1
    book.active["XFD5000"] = 1
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(DksvdError, match="reaches to XFD5000"):
        read_table(tmp_path / "a.xlsx")


@pytest.mark.parametrize("shape", [(9, limits.MAX_FEATURES + 1), (limits.MAX_ROWS + 1, 1)])
def test_an_npz_over_a_limit_is_refused_from_its_header(tmp_path, shape):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("x.npy", "w") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(DksvdError, match="the limit is"):
        read_table(tmp_path / "a.npz")


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_too_many_rows(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(limits, "MAX_ROWS", 2)
    getattr(FRAME, f"to_{kind}")(tmp_path / f"a.{kind}")
    with pytest.raises(DksvdError, match="too many rows"):
        read_table(tmp_path / f"a.{kind}")


def is_mapped(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(getattr(array, "obj", array), mmap.mmap)


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_a_large_table_lies_in_a_file_without_a_name(tmp_path, monkeypatch, kind):
    path, count = tmp_path / f"a.{kind}", np.arange(90)
    cells = {"x": count / 2, "fee": [f"${n}" for n in count], "ward": ["a", "b", None] * 30}
    cells["late"] = [*map(str, count[1:]), "high"]
    getattr(pd.DataFrame(cells), f"to_{kind}")(path, index=False)
    small = read_table(path)
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setattr(source, "BLOCK_CELLS", 20)
    monkeypatch.setattr(spill, "CELLS_IN_MEMORY", 100)
    monkeypatch.setattr(spill, "TEXT_BYTES_IN_MEMORY", 500)
    large = read_table(path)
    assert is_mapped(large.numbers) and is_mapped(large.texts["ward"].codes)
    assert not any(scratch.iterdir())
    assert (columns(large), large.faults) == (columns(small), small.faults)
    assert written_texts(large.take(np.array([89, 0])), "fee").values == ("$0", "$89")
    scratch.rmdir()
    with pytest.raises(DksvdError, match="TMPDIR"):
        read_table(path)


def test_late_values_that_float64_cannot_hold_make_a_column_text(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "BLOCK_CELLS", 1)
    rows = {"id": [1, 2, 3, 2**60, 2**60 + 1], "x": [1, 2, 3, 4, np.inf]}
    pq.write_table(pa.table(rows), tmp_path / "a.parquet")
    table = read_table(tmp_path / "a.parquet")
    assert columns(table)["id"] == list(map(str, rows["id"]))
    assert "row 5, column 'x': 'inf'" in table.faults["x"]


def test_an_npz_needs_no_arrow(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.eye(2))
    script = (
        "import sys, dksvd_cli.commands.serve\n"
        "from dksvd.files.tables import read_table\n"
        "read_table(sys.argv[1])\n"
        "assert not {'pyarrow', 'duckdb', 'pandas'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "a.npz"], check=True)
