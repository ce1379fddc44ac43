"""Dates, flags, amounts and codes: one meaning, however a site spells it."""

import sqlite3
from contextlib import closing
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest

from dksvd.base.errors import DksvdError
from dksvd.data.columns import column_texts, written_texts
from dksvd.data.encoding import EncodedTable
from dksvd.files.frames import table_from_frame
from dksvd.files.tables import Reading, read_table
from dksvd.pipeline.model import load_model
from dksvd_cli.main import main

MOMENTS = pd.to_datetime(["2021-07-25 14:30:05", "1955-01-02 00:00:00", None])
SECONDS = [
    datetime(2021, 7, 25, 14, 30, 5, tzinfo=UTC).timestamp(),
    datetime(1955, 1, 2, tzinfo=UTC).timestamp(),
    np.nan,
]


@pytest.fixture
def read(tmp_path):
    def column(cells, **options):
        pd.DataFrame({"x": cells, "n": 1}).to_csv(tmp_path / "a.csv", index=False)
        return read_table(tmp_path / "a.csv", Reading(**options))

    return column


def spelt(texts):
    return [None if code < 0 else texts.values[code] for code in texts.codes]


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%S.%fZ",
        "%Y/%m/%d %H:%M:%S",
        "%d.%m.%Y %H:%M:%S",
        "%m/%d/%Y %I:%M:%S %p",
        "%d%b%Y:%H:%M:%S",
        "%d %B %Y %H:%M:%S",
        "%b %d, %Y %H:%M:%S",
    ],
)
def test_every_spelling_of_a_date_is_one_number(read, form):
    np.testing.assert_array_equal(read(MOMENTS.strftime(form)).numbers[:, 0], SECONDS)


def test_every_format_gives_a_date_the_same_number(tmp_path):
    frame = pd.DataFrame({"x": MOMENTS, "n": 1})
    zoned = frame.assign(x=MOMENTS.tz_localize("UTC").tz_convert("Etc/GMT-2"))
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    zoned.to_parquet(tmp_path / "zoned.parquet")
    zoned.to_csv(tmp_path / "zoned.csv", index=False)
    tables = [*map(read_table, tmp_path.iterdir()), *map(table_from_frame, (frame, zoned))]
    with closing(sqlite3.connect(tmp_path / "a.db")) as database:
        frame.to_sql("visits", database, index=False)
    tables.append(read_table(tmp_path / "a.db", Reading(query="select * from visits")))
    for table in tables:
        np.testing.assert_array_equal(table.numbers[:, 0], SECONDS)
        assert table.units == {"x": "date"}


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["01/02/2024", "03/04/2024"], "row 2.*--dates"),
        (["13/02/2024", "02/13/2024"], "row 3.*not a date when read day-first"),
        (["7/25/21", "1/2/55"], "four digits"),
        (["2024-01-02", "2024-01-03", "soon"], "row 4.*'soon' is not a date"),
        (["$5", "€6"], "differ in unit"),
        (["5%", "0.06"], "differ in unit"),
        (["$5,113", "$4,000"], "--decimal"),
    ],
)
def test_doubtful_cells_are_not_guessed(read, cells, cause):
    with pytest.raises(DksvdError, match=cause):
        raise DksvdError(read(cells).faults["x"])


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["51.5%", "-3 %", "NA"], [0.515, -0.03, np.nan]),
        (["51,5%", "7%"], [0.515, 0.07]),
        (["$5,113.16", "-$2", "($3.50)", "$-4", "$ 5"], [5113.16, -2, -3.5, -4, 5]),
        (["5.113,16 €", "-2 €"], [5113.16, -2]),
        (["CHF 1'200.50"], [1200.5]),
    ],
)
def test_amounts_are_numbers(read, cells, numbers):
    np.testing.assert_array_equal(read(cells).numbers[:, 0], numbers)


def test_numbers_keep_their_written_text(read):
    cells = ["010", "10", "NA", "250.1", "250.10"]
    table = read(cells).take(np.array([0, 1, 2, 4])).renamed({"x": "code"})
    assert spelt(written_texts(table, "code")) == ["010", "10", None, "250.10"]
    assert spelt(column_texts(table, "code")) == ["10", "10", None, "250.1"]


def test_a_date_can_be_a_missing_code(read):
    table = read(["1900-01-01", "1970-01-02"], missing=("x=1900-01-01",))
    np.testing.assert_array_equal(table.numbers[:, 0], [np.nan, 86_400])


def test_a_fractional_code_matches_in_float32(tmp_path):
    x = np.array([[-999.9], [1.5]], np.float32)
    np.savez(tmp_path / "a.npz", x=x)
    pd.DataFrame(x, columns=["x"]).to_parquet(tmp_path / "a.parquet")
    for path in tmp_path.iterdir():
        table = read_table(path, Reading(missing=("-999.9",)))
        np.testing.assert_array_equal(table.numbers[:, 0], [np.nan, 1.5])


SIGNAL = np.arange(300) % 2
NOISE = np.random.default_rng(0).normal(size=300).round(2)


def worded(no, yes):
    return np.array([no, yes])[SIGNAL]


@pytest.fixture
def train(tmp_path):
    def simulate(sites, *options):
        files = [str(tmp_path / f"site{number}.csv") for number in range(len(sites))]
        for file, columns in zip(files, sites, strict=True):
            pd.DataFrame({"noise": NOISE, "ill": SIGNAL} | columns).to_csv(file, index=False)
        job = ["--label", "ill", "--in-process", "--out", str(tmp_path / "model"), *options]
        return None if main(["simulate", *files, *job]) else load_model(tmp_path / "model")

    return simulate


def predicted(model, **columns):
    return model.predict(pd.DataFrame(columns).assign(noise=0.0)).tolist()


@pytest.mark.parametrize("third", [("0", "1"), ("n", "y")])
def test_sites_may_spell_yes_and_no_differently(train, third):
    pairs = [("FALSE", "TRUE"), ("no", "Yes"), third]
    model = train([{"x": worded(*pair), "ill": worded(*pair)} for pair in pairs])
    assert len(model.classes) == 2
    for cells in [False, True], ["No", "yes"], [0, 1], ["f", "t"]:
        assert predicted(model, x=cells) == model.classes.tolist()
    table = table_from_frame(pd.DataFrame({"x": [0, 1], "noise": 0, "ill": [False, True]}))
    assert model.evaluate(table)[0].error == 0


def test_labels_come_back_as_they_were_given(train):
    model = train([{"x": SIGNAL, "ill": worded("No", "Yes")}] * 3)
    assert predicted(model, x=[True, False]) == ["Yes", "No"]


def test_a_site_that_holds_only_no_joins_sites_with_more_answers(train):
    model = train([{"x": worded("No", "Steady")}] * 2 + [{"x": worded("No", "No")}])
    assert model.encoding.categories == (("No", "Steady"),)


@pytest.mark.parametrize(
    ("first", "other", "cause"),
    [
        (("$1.50", "$9"), ("€1.50", "€9"), "amounts in $ at site0 but amounts in € at site2"),
        (("2020-01-01", "2021-01-01"), ("43831", "44197"), "dates at site0 but plain numbers"),
        (("no", "yes"), ("2", "1"), "holds plain numbers, but the model takes yes or no"),
    ],
)
def test_sites_in_other_units_are_refused(train, capsys, first, other, cause):
    assert train([{"x": worded(*pair)} for pair in (first, first, other)]) is None
    assert cause in " ".join(capsys.readouterr().err.split())


def test_a_few_dates_are_read_as_in_training(train, tmp_path):
    model = train([{"x": worded("20/01/2024", "20/12/2024")}] * 3)
    (tmp_path / "new.csv").write_text("x,noise\n01/12/2024,0\n12/01/2024,0\n")
    files = [str(tmp_path / name) for name in ("model", "new.csv", "out.csv")]
    assert main(["predict", *files[:2], "--out", files[2]]) == 0
    assert pd.read_csv(files[2])["prediction"].tolist() == [1, 0]
    with pytest.raises(DksvdError, match="plain numbers, but the model takes dates"):
        (tmp_path / "new.csv").write_text("x,noise\n20241201,0\n")
        model.predict(read_table(files[1]))


def test_columns_may_differ_only_in_case(train):
    model = train(
        [{"Rate": SIGNAL, "rate": 1 - SIGNAL}, *[{"rate": 1 - SIGNAL, "Rate": SIGNAL}] * 2]
    )
    assert set(model.encoding.columns.numbers) == {"noise", "Rate", "rate"}
    assert predicted(model, rate=[1, 0], Rate=[0, 1]) == [0, 1]
    with pytest.raises(DksvdError, match="no column 'rate'"):
        predicted(model, Rate=[0, 1])
    model = train([{"Rate": SIGNAL, "rate": worded("a", "b")}] * 3, "--ignore", "Rate")
    assert (model.encoding.columns.numbers, model.encoding.columns.texts) == (("noise",), ("rate",))


def test_a_model_remembers_that_na_is_a_real_value(train):
    model = train([{"x": worded("EU", "NA")}] * 3, "--not-missing", "x=NA")
    assert model.encoding.categories == (("EU", "NA"),)
    for cells in ["NA"], ["NA", "EU", None]:
        table = table_from_frame(pd.DataFrame({"x": cells, "noise": 0}))
        assert EncodedTable(table, model.encoding).places[0].tolist() == [1, 0, -1][: len(cells)]


def test_dates_and_amounts_can_still_be_categories(train):
    """Models of release 0.1.0 hold them so."""
    cells = {"day": worded("2024-01-01", "2024-02-01"), "dose": worded("5%", "10%")}
    model = train([cells] * 3, "--categorical", "day,dose")
    assert model.encoding.categories == (("2024-01-01", "2024-02-01"), ("10%", "5%"))
    assert predicted(model, day=["2024-02-01"], dose=["10%"]) == [1]
