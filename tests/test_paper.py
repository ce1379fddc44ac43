"""The paper's equations, against a naive implementation in float64 with a true SVD."""

import json
import re

import numpy as np
import pytest

from benchmarks.daemons import Federation
from dksvd.aggregation.contribution import Kind
from dksvd.data.table import table_from_arrays
from dksvd.methods import make_job
from dksvd.methods.dictionary.dksvd import StackedAtoms
from dksvd.models.dictionary import DictionaryClassifier
from dksvd.pipeline.model import make_model
from dksvd.simulation.federation import LocalFederation
from dksvd_cli import output
from dksvd_cli.main import main
from tests.samples import as_options, blobs, site_tables

X, LABELS = blobs(rows=150, features=10)
Y, H = X / np.linalg.norm(X, axis=1, keepdims=True), np.eye(3)[LABELS]
SPARSITY, GAMMA, BETA = 2, 0.83, 0.5
AS_WRITTEN = {
    "method": "dksvd",
    "schedule": "per-atom",
    "power_steps": 60,
    "atoms": 12,
    "sparsity": SPARSITY,
    "gamma": GAMMA,
    "beta": BETA,
    "warmup": 1,
    "iterations": 2,
    "scaling": "none",
    "protection": "none",
    "test_share": 0,
    "validation_share": 0,
}
SITES = {
    "one site": site_tables(X, LABELS, 1),
    "four sites": site_tables(X, LABELS, 4),
    # No site uses the atoms of the other sites' classes.
    "a class a site": {
        f"s{c}": (table_from_arrays(X[c == LABELS], LABELS[c == LABELS]), None) for c in range(3)
    },
}


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def omp(rows, atoms):
    """Eq. 1."""
    codes = np.zeros((len(rows), len(atoms)))
    for row, code in zip(rows, codes, strict=True):
        chosen = []
        for _ in range(SPARSITY):
            chosen.append(np.abs(atoms @ (row - code @ atoms)).argmax())
            code[chosen] = np.linalg.lstsq(atoms[chosen].T, row)[0]
    return codes


def ksvd(rows, atoms, iterations):
    """Eq. 5 and 6."""
    atoms = atoms.astype(float)
    for _ in range(iterations):
        codes = omp(rows, atoms)
        for k in np.flatnonzero(codes.any(axis=0)):
            users = codes[:, k] != 0
            codes[users, k] = 0
            left, values, right = np.linalg.svd(rows[users] - codes[users] @ atoms)
            atoms[k], codes[users, k] = right[0], values[0] * left[:, 0]
    return atoms


def ksvd_of_each_class(start, iterations):
    return np.vstack(
        [ksvd(Y[c == LABELS], d, iterations) for c, d in enumerate(np.split(start, 3))]
    )


def ridge(rows, targets, atoms):
    """Eq. 10 to 12."""
    codes = omp(rows, atoms)
    return np.linalg.inv(codes.T @ codes + BETA * np.eye(len(atoms))) @ codes.T @ targets


def dksvd(start):
    """Eq. 4, then 7 and 8: the atoms beside W."""
    atoms = ksvd_of_each_class(start, 1)
    stacked = unit(np.hstack([atoms, GAMMA**0.5 * ridge(Y, H, atoms)]))
    atoms, weights = np.hsplit(ksvd(np.hstack([Y, GAMMA**0.5 * H]), stacked, 2), [Y.shape[1]])
    return np.hstack([atoms, weights / GAMMA**0.5]) / np.linalg.norm(atoms, axis=1, keepdims=True)


def begun(sites, until="K-SVD", observer=None, **changes):
    federation = LocalFederation(sites, make_job(**AS_WRITTEN | changes), observer=observer)
    while federation.first.stage.name != until:
        federation.step()
    return federation


def learned(classifier):
    parts = classifier.atoms, classifier.weights
    return np.hstack([part for part in parts if part is not None])


def assert_same_atoms(found, expected):
    signs = np.sign((found * expected).sum(axis=1, keepdims=True))
    np.testing.assert_allclose(found * signs, expected, atol=1e-3)


def naive(method, start):
    return dksvd(start) if method == "dksvd" else ksvd_of_each_class(start, 3)


@pytest.mark.parametrize("sites", SITES)
@pytest.mark.parametrize("method", ["dksvd", "ksvd"])
def test_eq_4_to_6_and_13_per_atom_matches_the_svd(method, sites):
    federation = begun(SITES[sites], method=method)
    expected = naive(method, federation.first.state[DictionaryClassifier].atoms)
    federation.run()
    for trainer in federation.trainers.values():
        assert_same_atoms(learned(trainer.state[DictionaryClassifier]), expected)


@pytest.mark.parametrize("method", ["dksvd", "ksvd"])
def test_eq_13_per_atom_matches_the_svd_over_daemons(method, tmp_path):
    sites = SITES["a class a site"]
    expected = naive(method, begun(sites, method=method).first.state[DictionaryClassifier].atoms)
    with Federation(tmp_path, sites, least_protection="none") as daemons:
        model = daemons.train(**AS_WRITTEN | {"method": method, "topology": "line"}).model
    assert_same_atoms(learned(model.ensemble.member(DictionaryClassifier)), expected)


def test_eq_13_gossip_nears_the_svd_as_its_rounds_grow():
    def miss(rounds):
        gossip = {"consensus": "gossip", "gossip_rounds": rounds, "topology": "ring"}
        federation = begun(SITES["four sites"], method="ksvd", iterations=0, **gossip)
        expected = ksvd_of_each_class(federation.first.state[DictionaryClassifier].atoms, 1)
        federation.run()
        found = np.stack(
            [own.state[DictionaryClassifier].atoms for own in federation.trainers.values()]
        )
        return (1 - np.abs((found * expected).sum(axis=2))).max()

    assert miss(1) > 10 * miss(4) > 1e-5 > miss(16)


def test_eq_13_a_site_that_does_not_use_an_atom_sends_zeros():
    sent = []
    federation = begun(
        SITES["a class a site"],
        observer=lambda site, peer, exchange: site == "s2" and sent.append(exchange),
        method="ksvd",
    )
    federation.step()
    vectors = [exchange.vector[:-1] for exchange in sent if exchange.kind is Kind.ATOMS]
    assert len(vectors) == 2 * 4 * AS_WRITTEN["power_steps"]  # to each of the two other sites
    for vector in vectors:
        assert vector.reshape(3, -1).any(axis=1).tolist() == [False, False, True]


@pytest.mark.parametrize("schedule", ["block", "per-atom"])
def test_eq_7_and_8_divide_both_parts_by_the_length_of_the_atom(schedule):
    federation = begun(SITES["four sites"], schedule=schedule)
    federation.run()
    state = federation.first.state
    atoms, weights = np.hsplit(state[StackedAtoms].atoms, [Y.shape[1]])
    lengths = np.linalg.norm(atoms, axis=1, keepdims=True)
    np.testing.assert_allclose(np.linalg.norm(state[StackedAtoms].atoms, axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(state[DictionaryClassifier].atoms, atoms / lengths, atol=1e-5)
    np.testing.assert_allclose(
        state[DictionaryClassifier].weights, weights / GAMMA**0.5 / lengths, atol=1e-5
    )


@pytest.mark.parametrize("decision", ["absolute", "signed"])
def test_eq_9_and_the_decision_rule(decision):
    model = begun(SITES["four sites"], decision=decision, schedule="block").run()
    # A row's negative has the same magnitudes and the opposite signs, so it tells the rules apart.
    rows = np.vstack([Y, -Y])
    scores = (
        omp(rows, model.ensemble.member(DictionaryClassifier).atoms)
        @ model.ensemble.member(DictionaryClassifier).weights
    )
    expected = (np.abs(scores) if decision == "absolute" else scores).argmax(axis=1)
    assert np.array_equal(model.predict(rows), expected)
    assert np.mean(expected[: len(Y)] == LABELS) > 0.95
    assert np.array_equal(*np.split(expected, 2)) == (decision == "absolute")


@pytest.mark.parametrize("first_classifier", ["local", "federated"])
def test_eq_10_to_12_give_the_first_classifier(first_classifier):
    federation = begun(SITES["four sites"], "D-KSVD", first_classifier=first_classifier)
    for number, trainer in enumerate(federation.trainers.values()):
        rows = slice(number, None, 4) if first_classifier == "local" else slice(None)
        classifier = trainer.state[DictionaryClassifier]
        expected = ridge(Y[rows], H[rows], classifier.atoms)
        np.testing.assert_allclose(classifier.weights, expected, atol=1e-4)


@pytest.mark.parametrize("schedule", ["block", "per-atom"])
def test_eq_13_draws_local_first_classifiers_together(schedule):
    federation = begun(SITES["four sites"], "D-KSVD", first_classifier="local", schedule=schedule)

    def spread():
        each = [trainer.state[StackedAtoms].atoms for trainer in federation.trainers.values()]
        return np.ptp(each, axis=0).max()

    assert spread() > 0.01
    federation.step()
    assert spread() == 0


def test_cloud_ksvd_gives_a_row_to_the_class_with_the_least_residual():
    uneven = (LABELS > 0) | (np.arange(len(X)) < 40)
    sites = site_tables(X[uneven], LABELS[uneven], 4)
    model = begun(sites, method="ksvd", schedule="block").run()
    rows = unit(np.random.default_rng(1).standard_normal(Y.shape))
    residuals = [
        rows - omp(rows, atoms) @ atoms
        for atoms in np.split(model.ensemble.member(DictionaryClassifier).atoms, 3)
    ]
    assert np.array_equal(model.predict(rows), np.linalg.norm(residuals, axis=2).argmin(axis=0))


def test_cloud_ksvd_without_labels_is_plain_dictionary_learning():
    sites = {f"s{c}": (table_from_arrays(X[c == LABELS], None), None) for c in range(3)}
    federation = begun(sites, method="ksvd", atoms=6)
    start = federation.first.state[DictionaryClassifier].atoms
    federation.run()
    model = make_model(federation.first.site.job, federation.first.state)
    assert not model.encoding.classes
    assert_same_atoms(model.ensemble.member(DictionaryClassifier).atoms, ksvd(Y, start, 3))

    def residual(atoms):
        return ((Y - omp(Y, atoms) @ atoms) ** 2).sum()

    block = begun(sites, method="ksvd", atoms=6, schedule="block", iterations=20).run()
    assert residual(block.ensemble.member(DictionaryClassifier).atoms) < 1.05 * residual(
        model.ensemble.member(DictionaryClassifier).atoms
    )


@pytest.mark.parametrize("gossip", [{}, {"consensus": "gossip", "gossip_rounds": 3}])
@pytest.mark.parametrize("method", ["dksvd", "ksvd"])
def test_the_exchanges_are_known_before_the_first_iteration(method, gossip):
    federation = begun(SITES["four sites"], method=method, topology="ring", **gossip)
    expected = federation.first.progress.exchanges
    assert federation.run().run.rounds == pytest.approx(expected, rel=0.03)


def test_a_long_run_says_how_many_exchanges_it_needs(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(output, "_MANY_EXCHANGES", 1000)
    np.savez(tmp_path / "blobs.npz", x=X, y=LABELS)
    words = as_options(AS_WRITTEN)
    files = [str(tmp_path / "blobs.npz"), "--out", str(tmp_path / "model")]
    assert main(["simulate", *files, "--sites=3", "--in-process", "--json", *words]) == 0
    result, progress = capsys.readouterr()
    (said,) = re.findall(r"needs about ([\d,]+) exchanges", progress)
    assert json.loads(result)["rounds"] == pytest.approx(int(said.replace(",", "")), rel=0.03)
