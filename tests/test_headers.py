"""Column names leave a site, so a row of data must never be taken for them."""

import random
import string

import pytest

from dksvd.base.errors import DksvdError
from dksvd.files.tables import Reading, read_table

NAMES = ["age", "Sex", "blood pressure", "HbA1c", "x1", "dose (mg)", "seen_on", "Größe", "Na"]


def word(draw):
    return "".join(draw.choices(string.ascii_lowercase, k=7))


MEASURED = [
    lambda draw: str(draw.randrange(100)),
    lambda draw: f"{draw.gauss(0, 9):.2f}",
    lambda draw: f"20{draw.randrange(10, 25)}-0{draw.randrange(1, 10)}-1{draw.randrange(10)}",
    lambda draw: draw.choice(["yes", "no"]),
]
WORDED = [
    word,
    lambda draw: draw.choice(["ill", "well"]),
    lambda draw: f"P{draw.randrange(10**6)}",
]


def save(tmp_path, rows):
    (tmp_path / "rows.csv").write_text("\n".join(map(",".join, rows)), encoding="utf-8")
    return tmp_path / "rows.csv"


def test_no_first_row_of_data_becomes_column_names(tmp_path):
    draw = random.Random(0)
    for _ in range(500):
        kinds = draw.choices(draw.choice([WORDED, MEASURED + WORDED]), k=draw.randint(1, 6))
        rows = [[kind(draw) for kind in kinds] for _ in range(draw.choice([2, 5, 40]))]
        for place, kind in enumerate(kinds):
            if draw.random() < 0.5:
                stand_in = draw.choice(["", "NA", "?", "<5", "unknown", "-", "not done"])
                rows[0][place] = stand_in if kind in MEASURED else word(draw)
        try:
            names = read_table(save(tmp_path, rows)).order
        except DksvdError:
            continue
        assert names == tuple(str(place + 1) for place in range(len(names))), rows[:3]


def test_an_ordinary_header_needs_no_option(tmp_path):
    draw = random.Random(1)
    for _ in range(200):
        kinds = [draw.choice(MEASURED), *draw.choices(MEASURED + WORDED, k=draw.randint(0, 7))]
        draw.shuffle(kinds)
        names = draw.sample(NAMES, len(kinds))
        rows = [[kind(draw) for kind in kinds] for _ in range(draw.choice([2, 5, 40]))]
        assert read_table(save(tmp_path, [names, *rows])).order == tuple(names)


@pytest.mark.parametrize(
    "first", ["Ann,<5,41,kuru", "Ann,high,low,ill", "Ann,high,?,kuru", "P77,high,low,kuru"]
)
def test_an_odd_first_row_is_left_to_the_owner_or_read_as_data(tmp_path, first):
    rows = [[f"P{n}", str(n), str(n + 20), ["ill", "well"][n % 2]] for n in range(60)]
    try:
        assert len(read_table(save(tmp_path, [first.split(","), *rows]))) == 61
    except DksvdError as error:
        assert "--header or --no-header" in str(error)


def test_a_code_among_numeric_codes_is_no_column_name(tmp_path):
    rows = [["V57", "kuru"], *[["250", "flu"], ["428", "cold"]] * 20, ["E849", "flu"]]
    with pytest.raises(DksvdError, match="--header or --no-header"):
        read_table(save(tmp_path, rows))


def test_one_name_that_is_like_data_does_not_outweigh_several_others(tmp_path):
    names = ["age", "dose", "weight", "pending"]
    assert read_table(save(tmp_path, [names, ["1", "2", "3", "4"]])).order == tuple(names)


def test_a_table_of_text_alone_needs_the_owners_word(tmp_path):
    path = save(tmp_path, [["Ann", "kuru"], *[["Bo", "flu"], ["Cy", "cold"]] * 20])
    with pytest.raises(DksvdError, match="--header or --no-header"):
        read_table(path)
    assert len(read_table(path, Reading(header=False))) == 41
    assert read_table(path, Reading(header=True)).order == ("Ann", "kuru")
