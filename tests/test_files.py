import gzip
import subprocess
import sys

import duckdb
import numpy as np
import openpyxl
import pandas as pd
import pytest

from dksvd.base import limits
from dksvd.base.errors import DksvdError
from dksvd.files import source, spill
from dksvd.files.frames import table_from_frame
from dksvd.files.tables import Reading, read_own_test, read_table, stream_table

CLEAN = "age,dose,kind\n61,1.5,a\n47,,None\n35,-1200.25,\n"
EXPECTED = {"age": [61, 47, 35], "dose": [1.5, None, -1200.25], "kind": ["a", "None", None]}


def columns(*tables):
    found = {name: [] for name in tables[0].order}
    for table in tables:
        for name, values in zip(table.number_names, table.numbers.T.tolist(), strict=True):
            found[name] += [None if np.isnan(value) else value for value in values]
        for name, text in table.texts.items():
            found[name] += [None if code < 0 else text.values[code] for code in text.codes]
    return found


@pytest.fixture
def save(tmp_path):
    def write(text, name="site.csv"):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / name

    return write


@pytest.fixture
def npz(tmp_path):
    def write(**arrays):
        np.savez(tmp_path / "site.npz", **arrays)
        return tmp_path / "site.npz"

    return write


@pytest.fixture(params=[2, 2**20], ids=["tiny blocks", "one block"])
def any_block_size(request, monkeypatch):
    monkeypatch.setattr(source, "BLOCK_CELLS", request.param)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        *(CLEAN.replace(",", separator) for separator in ("\t", "|", ";", " , ")),
        *(CLEAN.replace("\n", ending) for ending in ("\r\n", "\r", ",\n", "\n\n , ,\n,\n")),
        *(CLEAN.replace(",,", f",{code},") for code in ("NA", "n/a", "NaN", "NULL", " ? ")),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
        CLEAN.replace("-1200.25", '"-1,200.25"'),
        CLEAN.replace("kind", "kind,,"),
        CLEAN.replace("\n", "\r\n", 2),
        "\ufeff" + CLEAN.replace("age,dose", '"age","dose"'),
        "Ward 3, March\n\n" + CLEAN,
        "Export,,\n,,\n" + CLEAN,
        ",age,dose,kind\n0,61,1.5,a\n1,47,,None\n2,35,-1200.25,\n",
        "age  dose kind\n 61 1.5 a\n 47 ? None \n 35 -1200.25 NA\n",
    ],
)
def test_exports_equal_the_clean_file(save, any_block_size, text):
    table = read_table(save(text))
    assert columns(table) == EXPECTED
    assert (table.order, table.faults) == (tuple(EXPECTED), {})


def test_every_format_gives_the_same_table(save, tmp_path, any_block_size):
    frame = pd.DataFrame(EXPECTED, index=[7, 3, 5])
    frame.to_excel(tmp_path / "site.xlsx", startrow=2, startcol=1)
    rows = "(61, 1.5, 'a', 7), (47, null, 'None', 3), (35, -1200.25, null, 5)"
    for name, limit in ("s[1]*.parquet", 3), ("s1.parquet", 1):
        query = f"from (values {rows}) t(age, dose, kind, __index_level_0__) limit {limit}"
        duckdb.sql(query).write_parquet(str(tmp_path / name))
    save(gzip.compress(CLEAN.encode()), "site.data.gz")
    for name in "site.xlsx", "s[1]*.parquet", "site.data.gz":
        assert columns(read_table(tmp_path / name)) == EXPECTED
        assert columns(*stream_table(tmp_path / name)) == EXPECTED
    assert columns(table_from_frame(frame, None)) == EXPECTED


@pytest.mark.parametrize(
    ("text", "names", "rows"),
    [
        ("63,.7,?,0\n41,1,?,1\n", "1 2 3 4", 2),
        ("5.1,3.5,setosa\n4.9,3,setosa\n6,3,virginica\n", "1 2 3", 3),
        ("5.1,3.5,setosa\n", "1 2 3", 1),
        ("1,5;2,5\n3,5;4,5\n", "1 2", 2),
        ("x,s,p\nx,y,e\nb,s,p\n", "1 2 3", 3),
        ("7,,,\n1,2,3,4\n5,6,7,8\n", "1 2 3 4", 3),
        ("colour,ill\nred,yes\nblue,no\n", "colour ill", 2),
        ("0,1,2,label\n4,5,6,1\n7,8,9,0\n", "0 1 2 label", 2),
        ("0,1,2,3,4,label\n4,5,6,1,1,a\n7,8,9,1,1,b\n", "0 1 2 3 4 label", 2),
        (",0,1\n0,0.5,1\n1,0.7,0\n", "0 1", 2),
        (",x\n0,0.5\n1,0.7\n", "x", 2),
        ("x\n1\n2\n", "x", 2),
    ],
)
def test_header_is_told_from_data(save, text, names, rows):
    table = read_table(save(text))
    assert (list(table.order), len(table)) == (names.split(), rows)


def test_the_owner_settles_a_doubtful_header(save):
    path = save("400,410,420,label\n0.3,0.1,0.2,1\n0.4,0.2,0.1,0\n")
    with pytest.raises(DksvdError, match=r"row 1 .* --header"):
        read_table(path)
    assert read_table(path, Reading(header=True)).order == ("400", "410", "420", "label")
    assert len(read_table(path, Reading(header=False))) == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "\n1,2\n", "row 6 ends after column 2 of 3"),
        (CLEAN + "1,2,5,b\n", "row 5: column 4 holds 'b'"),
        ("x,y\n1,5,a\n2,5,b\n3,5,a\n", "row 2: column 3"),
        ("x,,y\n" + "1,,3\n" * 1000 + "1,2,3\n", "row 1002: column 2 holds '2' but has no name"),
        (CLEAN + '1,2,"a\n3,4,b\n', "row 5: a quoted cell"),
        (CLEAN + "Total,7,\n", "Remove the totals"),
        ("age,x, age\n1,2,3\n", "columns 1 and 3"),
        ("age,kind\n1,Köln\n".encode("latin-1"), "not UTF-8"),
        (CLEAN.encode("utf-16-le"), "not UTF-8"),
        ("age,kind\n", "no rows"),
        ("\n", "empty"),
    ],
)
def test_broken_files_are_named(save, any_block_size, text, message):
    with pytest.raises(DksvdError, match=rf"site\.csv.*{message}"):
        read_table(save(text))


@pytest.mark.parametrize("name", ["a.npz", "a.parquet", "a.xlsx", "a.csv.gz"])
def test_damaged_and_absent_files_are_named(save, tmp_path, name):
    with pytest.raises(DksvdError, match=f"Cannot read .*{name}"):
        read_table(tmp_path / name)
    with pytest.raises(DksvdError, match=name):
        read_table(save(b"PK\3\4 cut short", name))


def test_too_many_columns(save):
    with pytest.raises(DksvdError, match="the limit is"):
        read_table(save(",".join("1" * (limits.MAX_FEATURES + 2))))


@pytest.mark.parametrize("stray", ["high", "inf", "1e999", "1_0", "+-1", "5%", "(5)"])
def test_stray_text_is_a_fault_of_its_column(save, any_block_size, stray):
    table = read_table(save(f'id,x,note\n1,07,"a\nb"\n\n2,8,c\n3,{stray},c\n'))
    assert columns(table)["x"] == ["07", "8", stray]
    assert table.number_names == ("id",)
    assert list(table.faults) == ["x"]
    assert table.faults["x"].startswith(f"site.csv, row 6, column 'x': {stray!r}")


def test_measurements_with_units_are_not_categories(save):
    table = read_table(save("w,term\n" + "".join(f"7{n} kg,{n % 2} year\n" for n in range(10))))
    assert list(table.faults) == ["w"]


@pytest.mark.parametrize(
    ("text", "decimal", "value"),
    [
        ('x,y\n"1,234",1\n', ".", 1234),
        ("x;y\n1,234;1\n", ",", 1.234),
        ("x;y\n1.234;1\n", ",", 1234),
    ],
)
def test_ambiguous_numbers_are_not_guessed(save, text, decimal, value):
    assert "--decimal" in read_table(save(text)).faults["x"]
    assert columns(read_table(save(text), Reading(decimal=decimal)))["x"] == [value]


def test_a_late_cell_settles_the_mark_for_all_blocks(save, any_block_size):
    path = save("x;y\n1,234;1\n" + "2;1\n" * 20 + "0,5;1\n")
    assert columns(*stream_table(path))["x"] == [1.234, *[2] * 20, 0.5]


def test_missing_codes(save, npz):
    path = save("a,Chol,c\n0,0,x\n-9,0.0,unknown\n-,5,x\n")
    expected = {"a": [0, None, None], "Chol": [None, None, 5], "c": ["x", None, "x"]}
    for column in "2", " chol", "-2":
        reading = Reading(missing=(f"{column}=0", "-9", "-", "c=Unknown"))
        assert columns(read_table(path, reading)) == expected
    with pytest.raises(DksvdError, match="no column 'd'"):
        read_table(path, Reading(missing=("d=0",)))
    table = read_table(npz(x=[[0, 0], [1, 2]], y=[-1, 1]), Reading(missing=("2=0", "y=-1")))
    assert columns(table) == {"1": [0, 1], "2": [None, 2], "y": [None, "1"]}


def test_stream_keeps_ids_as_written_and_rows_in_order(save, monkeypatch):
    monkeypatch.setattr(source, "BLOCK_CELLS", 10_000)
    ids = ["NA", *(f"{n:06}" for n in range(1, 20_000))]
    path = save("ID,x\n" + "".join(f"{name},{n}\n" for n, name in enumerate(ids)))
    blocks = list(stream_table(path))
    assert len(blocks) > 3
    written = [block.written["ID"] for block in blocks]
    assert [texts.values[code] for texts in written for code in texts.codes] == ids
    assert columns(*blocks)["x"] == list(range(20_000))


def test_large_tables_are_float32_unless_an_integer_would_change(save, monkeypatch):
    monkeypatch.setattr(source, "BLOCK_CELLS", 2)
    monkeypatch.setattr(spill, "CELLS_IN_MEMORY", 10)
    text = "x,code\n" + "0.1,3\n" * 20
    assert read_table(save(text)).numbers.dtype == np.float32
    table = read_table(save(f"{text}0.1,{2**24 + 1}\n"))
    assert columns(table) == {"x": [0.1] * 21, "code": [3] * 20 + [2**24 + 1]}


def test_record_numbers_past_float64_stay_distinct(save):
    ids = [str(2**60), str(2**60 + 1)]
    table = read_table(save("id,x\n" + "".join(f"{name},1\n" for name in ids)))
    assert (columns(table)["id"], table.faults) == (ids, {})


def test_sheets_are_not_guessed(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    for title, value in ("North", 1), ("South", 2):
        sheet = book.create_sheet(title)
        for row in [], [None, "x", "y"], [None, value, 0], [None, 5, 1], [None, 6, "high"]:
            sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(DksvdError, match=r"'North', 'South'.*--sheet"):
        read_table(tmp_path / "a.xlsx")
    table = read_table(tmp_path / "a.xlsx", Reading(sheet="south"))
    assert columns(table)["x"] == [2, 5, 6]
    assert "row 5, column 'y'" in table.faults["y"]


def test_npz_parts_images_and_labels(npz, any_block_size):
    x = np.arange(2 * 3 * 5 * 6, dtype=np.uint8).reshape(2, 3, 5, 6)
    path = npz(x_train=x, y_train=[[b"a"], [b"b"]], x_test=x[:1], y_test=[True])
    table = read_table(path)
    assert (table.image_shape, table.numbers.dtype) == ((5, 6, 3), np.uint8)
    assert table.numbers[0, :3].tolist() == x[0, :, 0, 0].tolist()
    assert columns(table)["y"] == ["a", "b"]
    assert columns(read_own_test(path))["y"] == ["True"]
    path = npz(x=[[7, 1], [8, 2]])
    assert read_own_test(path) is None
    assert columns(*stream_table(path)) == {"1": [7, 8], "2": [1, 2]}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.array([[None]])}, "Python objects"),
        ({"x": [[1j]]}, "real numbers"),
        ({"x": [[1, 2], [3, np.inf]]}, "row 2, column 2"),
        ({"x": np.zeros((0, 3))}, "empty"),
        ({"x": [1, 2]}, "shape"),
        ({"x": np.eye(2), "y": [1]}, "1 labels for 2 rows"),
        ({"x": np.eye(2), "y": np.eye(2)}, "one-hot"),
        ({"data": np.eye(2)}, r"\[data\]"),
    ],
)
def test_bad_arrays_are_named(npz, arrays, message):
    with pytest.raises(DksvdError, match=rf"site\.npz.*{message}"):
        read_table(npz(**arrays))


def test_data_frames_of_every_column_type():
    frame = pd.DataFrame(
        {
            "y": pd.array([1, None], "Int64"),
            "flag": pd.array([True, None], "boolean"),
            "kind": pd.Categorical([None, "b"]),
            "mixed": np.array([2.5, None], object),
            0: [np.nan, 0.5],
        }
    )
    table = table_from_frame(frame, pd.Series(["a", None]))
    assert columns(table) == {
        "y": [1, None],
        "flag": ["True", None],
        "kind": [None, "b"],
        "mixed": [2.5, None],
        "0": [None, 0.5],
        table.label: ["a", None],
    }


def test_reading_needs_no_pandas(save, tmp_path):
    duckdb.sql("select 1 as x, 'a' as y").write_parquet(str(tmp_path / "a.parquet"))
    script = (
        "import sys\n"
        "class Absent:\n"
        "    def find_spec(name, *_):\n"
        "        if name == 'pandas': raise ImportError\n"
        "sys.meta_path.insert(0, Absent)\n"
        "from dksvd.files.tables import read_table\n"
        "print([len(read_table(path)) for path in sys.argv[1:]])"
    )
    command = [sys.executable, "-c", script, save(CLEAN), tmp_path / "a.parquet"]
    assert subprocess.check_output(command, text=True) == "[3, 1]\n"
