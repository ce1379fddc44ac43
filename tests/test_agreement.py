"""One site, in-memory sites and daemons are the same algorithm, however the rows are divided."""

import numpy as np
import pytest

from benchmarks.daemons import Federation
from coordinator import simulate
from dksvd import load_model
from dksvd.data.partition import PARTITIONS, partition
from dksvd.data.table import table_from_arrays
from dksvd.methods import METHODS, make_job
from dksvd.models.dictionary import DictionaryClassifier
from dksvd.models.metrics import Evaluation
from dksvd.simulation.federation import LocalFederation
from tests.samples import QUICK, blobs, digits, site_tables, split

X, Y = digits()


def divided(scheme, sites=4):
    parts = partition(Y, sites, scheme, seed=1)
    return {f"s{n}": (table_from_arrays(X[p], Y[p]), None) for n, p in enumerate(parts)}


@pytest.mark.parametrize("scheme", PARTITIONS)
@pytest.mark.parametrize("method", METHODS)
def test_each_step_from_one_state_agrees_to_rounding(method, scheme):
    sizes = {name: size for name, size in QUICK.items() if name in METHODS[method].model_fields}
    job = make_job(**sizes | {"method": method}, protection="none")
    pooled, many = LocalFederation(divided("iid", 1), job), LocalFederation(divided(scheme), job)
    while not pooled.first.finished:
        for trainer in many.trainers.values():
            trainer.restore(pooled.first.state)
        pooled.step()
        many.step()
        expected, found = pooled.first.state, many.first.state
        assert found.encoding == expected.encoding
        if expected.get(DictionaryClassifier):
            # A row between two atoms may go either way, which moves those two a little.
            apart = np.abs(
                found[DictionaryClassifier].atoms - expected[DictionaryClassifier].atoms
            ).max(axis=1)
            assert np.quantile(apart, 0.8) < 1e-4
    assert found[Evaluation].confusion == expected[Evaluation].confusion


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "dksvd"},
        {"method": "refined", "topology": "line"},
        {"method": "ksvd", "consensus": "gossip", "topology": "ring"},
    ],
)
def test_daemons_give_the_bits_of_in_memory_sites(tmp_path, settings):
    settings, tables = QUICK | settings | {"protection": "none"}, divided("dirichlet")
    in_memory = LocalFederation(tables, make_job(**settings))
    expected = in_memory.run()
    with Federation(tmp_path, tables, least_protection="none") as federation:
        outcome = federation.train(**settings)
    assert outcome.model.fingerprint == expected.fingerprint
    assert (outcome.run.rounds, outcome.run.bytes_sent) == (
        expected.run.rounds,
        expected.run.bytes_sent,
    )
    for site, trainer in in_memory.trainers.items():
        atoms = (
            load_model(tmp_path / site / "model.dksvd").ensemble.member(DictionaryClassifier).atoms
        )
        assert np.array_equal(atoms, trainer.state[DictionaryClassifier].atoms)


@pytest.mark.parametrize(
    "settings", [{}, {"epsilon": 8}, {"topology": "star", "method": "refined"}]
)
def test_protected_daemons_all_hold_the_same_file(tmp_path, settings):
    # Enough rows that no draw of the noise under epsilon spoils the model.
    with Federation(tmp_path, site_tables(*blobs(6000), 3)) as federation:
        model = federation.train(**QUICK | settings).model
    files = {(tmp_path / site / "model.dksvd").read_bytes() for site in federation.tables}
    assert files == {model.to_bytes()}
    x, y = blobs(seed=1)
    assert (model.predict(x) == y).mean() > 0.9
    assert (model.privacy and model.privacy.epsilon) == settings.get("epsilon")


def test_protected_gossip_over_daemons_learns(federation):
    model = federation.train(**QUICK, consensus="gossip", topology="line").model
    x, y = blobs(seed=1)
    assert (model.predict(x) == y).mean() > 0.9


def test_noise_does_not_come_from_the_seed():
    sites = split(X, Y, 3)
    assert simulate(sites, **QUICK).fingerprint != simulate(sites, **QUICK).fingerprint


def test_two_hundred_sites_learn_as_one_does():
    x, y = blobs(2000)
    model = LocalFederation(site_tables(x, y, 200), make_job(**QUICK, topology="random")).run()
    test_x, test_y = blobs(seed=1)
    assert (model.predict(test_x) == test_y).mean() > 0.95


def test_a_model_of_over_16_mib_crosses_the_wire(tmp_path):
    x, y = blobs(90, features=4300)
    with Federation(tmp_path, site_tables(x, y, 3), least_protection="none") as federation:
        settings = {"atoms": 1000, "sparsity": 2, "iterations": 1, "protection": "none"}
        model = federation.train(method="ksvd", **settings).model
    assert len(model.to_bytes()) > 16 * 2**20
    assert (model.predict(x) == y).all()
