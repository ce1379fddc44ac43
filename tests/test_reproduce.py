import json
from urllib.error import URLError

import numpy as np
import pytest
from PIL import Image

from dksvd_cli.commands import reproduce
from dksvd_cli.main import main
from dksvd_cli.out_files import RESULTS, require_writable
from dksvd_cli.paper.digits import downsampled, fetch_digits, read_digits
from dksvd_cli.paper.distances import distance
from dksvd_cli.paper.fold import make_folds
from dksvd_cli.paper.results import Errors
from dksvd_cli.paper.setting import FULL, Setting
from tests.samples import digits

TINY = Setting(
    sites=6, atoms=25, sparsity=3, warmup=2, iterations=6, gossip_rounds=3, folds=2, rows=850
)


@pytest.fixture(autouse=True)
def small_and_offline(monkeypatch):
    def unreachable(*_, **__):
        raise URLError("no network")

    monkeypatch.setattr("sklearn.datasets.fetch_openml", unreachable)
    monkeypatch.setattr(reproduce, "QUICK", TINY)


@pytest.fixture
def data(tmp_path):
    x, y = digits()
    x, path = x.reshape(-1, 8, 8).astype(np.uint8), tmp_path / "digits.npz"
    np.savez(path, x_train=x[:1500], y_train=y[:1500], x_test=x[1500:], y_test=y[1500:])
    return path


def run(out, *words):
    return main(["reproduce", "--quick", "--out", str(out), *map(str, words)])


def test_it_writes_the_figure_and_its_numbers(data, tmp_path, capsys):
    out = tmp_path / "new" / "paper"
    assert run(out, "--data", data, "--per-atom", "--json") == 0
    results = json.loads(capsys.readouterr().out)
    assert results == json.loads((out / "results.json").read_text())
    assert results["rows"] == TINY.rows
    require_writable(out / "results.json", RESULTS)  # so the command can be run again
    for panel in "abc":
        with Image.open(out / f"fig2{panel}.png") as plot:
            assert np.asarray(plot).std() > 0

    for split in results["errors"].values():
        assert len(split) == 5
        assert np.shape(split["cloud K-SVD"]["folds"]) == (TINY.folds, TINY.sites)
        assert split["cloud D-KSVD"]["mean"] < split["local D-KSVD"]["mean"]
        assert split["cloud D-KSVD"]["mean"] < 0.1

    far, apart = (results["distances"][to]["mean"] for to in ("to_centralised", "between_sites"))
    assert results["distances"]["iterations"] == list(range(-2, 7))
    assert far[0] < 1e-9 and apart[0] == 0  # the shared start
    assert 0 < apart[-1] < min(max(apart), far[-1])  # sites differ, but do not drift apart

    costs = results["costs"]
    assert costs["per-atom, exact"]["exchanges"] > 10 * costs["block, exact"]["exchanges"]
    assert costs["block, gossip"]["bytes_sent"] > costs["block, exact"]["bytes_sent"]


def test_each_row_is_tested_once_and_otherwise_at_one_site():
    x, y = np.arange(2000.0)[:, None], np.arange(2000) % 5
    folds = list(make_folds(x, y, FULL))
    assert sorted(np.concatenate([fold.x_test[:, 0] for fold in folds])) == list(x[:, 0])
    for split, larger_half in ("balanced", 0.5), ("unbalanced", 0.8):
        held = [table.numbers[:, 0] for table, _ in folds[0].sites(10, split).values()]
        assert sorted(np.concatenate([*held, folds[0].x_test[:, 0]])) == list(x[:, 0])
        assert sum(map(len, held[:5])) / 1600 == pytest.approx(larger_half, abs=0.01)
    assert FULL.job(0).test_share == FULL.job(0).validation_share == 0


def test_eq_14_ignores_the_signs_of_atoms():
    atoms = np.eye(4)
    sites = np.stack([atoms * [[1], [-1], [-1], [1]], atoms[[1, 0, 2, 3]]])
    assert distance(sites, atoms) == pytest.approx([0, (2 + 2) / 4])


def test_best_and_worst_sites_are_found_within_each_fold():
    errors = Errors.of([np.array([[0.0, 0.1], [0.4, 0.3]]), np.array([[0.2, 0.5], [0.0, 0.1]])])
    assert (errors.best, errors.mean, errors.worst) == pytest.approx((0.1, 0.25, 0.4))
    assert errors.digits.worst == pytest.approx((0.3,))


def test_fetched_digits_equal_those_from_a_file(tmp_path, monkeypatch):
    x, y = np.random.default_rng(0).integers(256, size=(1000, 784)), np.arange(1000) % 10
    fetched = x, y.astype(str).astype(object)
    monkeypatch.setattr("sklearn.datasets.fetch_openml", lambda *_, **__: fetched)
    np.savez(tmp_path / "mnist.npz", x=x.reshape(-1, 28, 28), y=y)
    for rows, labels in fetch_digits(), read_digits(tmp_path / "mnist.npz"):
        assert np.array_equal(rows, downsampled(x[y < 5].reshape(-1, 28, 28)))
        assert rows.shape == (500, 256) and np.array_equal(labels, y[y < 5])


def test_a_failed_fetch_points_to_the_data_option(tmp_path, capsys):
    assert run(tmp_path) == 1
    assert "with --data" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("shape", "labels", "cause"),
    [((600, 64), 5, "grey images"), ((600, 8, 8), 4, "fewer than 100")],
)
def test_other_data_is_refused(tmp_path, capsys, shape, labels, cause):
    np.savez(tmp_path / "other.npz", x=np.ones(shape), y=np.arange(600) % labels)
    assert run(tmp_path, "--data", tmp_path / "other.npz") == 1
    assert cause in capsys.readouterr().err
