import csv

import numpy as np
import pytest

from dksvd.files.predictions import write_predictions


def written(tmp_path, header, blocks):
    write_predictions(tmp_path / "out.csv", header, blocks)
    with (tmp_path / "out.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def one_row(text):
    return [np.array([text])], np.ones((1, 1))


def test_blocks_come_out_in_order(tmp_path):
    blocks = [
        ([np.array(["007", 'a,"b"\nÖ'])], np.array([[0.1, 0.9], [1e-9, 1]])),
        ([np.array(["100%s"], object)], np.array([[1 / 3, 2 / 3]])),
    ]
    _, *rows = written(tmp_path, ["id", "p", "q"], blocks)
    assert [row[0] for row in rows] == ["007", 'a,"b"\nÖ', "100%s"]
    numbers = np.array([row[1:] for row in rows], float)
    np.testing.assert_allclose(numbers, np.vstack([block[1] for block in blocks]), rtol=1e-7)


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-1+1", "@SUM(A1)", " =A1", "\t=A1", "-inf"])
def test_formulas_stay_text(tmp_path, text):
    assert written(tmp_path, [text, "1.0"], [one_row(text)]) == [["'" + text, "1.0"]] * 2


@pytest.mark.parametrize("text", ["-1", "+1", "-2.5e-3", "-", "+", "a=b", ""])
def test_harmless_cells_are_unchanged(tmp_path, text):
    assert written(tmp_path, ["prediction", "p"], [one_row(text)])[1:] == [[text, "1.0"]]


def test_a_failure_leaves_the_old_file(tmp_path):
    def blocks():
        yield one_row("a")
        raise RuntimeError

    (tmp_path / "out.csv").write_text("old")
    with pytest.raises(RuntimeError):
        written(tmp_path, ["prediction"], blocks())
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
