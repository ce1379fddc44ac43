import csv

import numpy as np
import pytest

from dksvd.files.predictions import write_predictions


def written(tmp_path, header, blocks):
    write_predictions(tmp_path / "out.csv", header, blocks)
    with (tmp_path / "out.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_blocks_come_out_in_order(tmp_path):
    blocks = [
        [np.array(["007", 'a,"b"\nÖ']), np.array([0.1, 1e-9], np.float32)],
        [np.array(["100%s"], object), np.array([np.nan])],
    ]
    rows = [["id", "p"], ["007", "0.1"], ['a,"b"\nÖ', "1e-09"], ["100%s", ""]]
    assert written(tmp_path, ["id", "p"], blocks) == rows


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-1+1", "@SUM(A1)", " =A1", "\t=A1", "-inf"])
def test_formulas_stay_text(tmp_path, text):
    assert written(tmp_path, [text], [[np.array([text])]]) == [["'" + text]] * 2


@pytest.mark.parametrize("text", ["-1", "+1", "-2.5e-3", "-", "+", "a=b", ""])
def test_harmless_cells_are_unchanged(tmp_path, text):
    assert written(tmp_path, ["prediction"], [[np.array([text])]])[1:] == [[text]]


def test_a_failure_leaves_the_old_file(tmp_path):
    def blocks():
        yield [np.array(["a"])]
        raise RuntimeError

    (tmp_path / "out.csv").write_text("old")
    with pytest.raises(RuntimeError):
        written(tmp_path, ["prediction"], blocks())
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
