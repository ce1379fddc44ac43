"""Ordinary columns as hospitals keep them give the right model, and it says what it used."""

import json

import numpy as np
import pandas as pd
import pytest

from benchmarks.daemons import Federation, dksvd
from dksvd import DksvdError, DriftWarning, load_model
from dksvd.data import sampling
from dksvd.files.tables import Reading, read_table
from dksvd.methods import make_job
from dksvd.pki.folder import Folder
from dksvd.simulation.federation import LocalFederation
from dksvd_cli.main import main
from site_server.daemon import Daemon
from site_server.dataset import Dataset, Snapshot
from site_server.host import Host
from tests.samples import QUICK, blobs, clinic, site_tables, sites_of

SHORT = {"method": "refined", "iterations": 12}


def coded(values, seed, rows=400):
    """The outcome is whether the value stands at an odd place."""
    random = np.random.default_rng(seed)
    place = random.integers(len(values), size=rows)
    other = random.normal(size=rows).round(2)
    return pd.DataFrame({"value": np.array(values)[place], "other": other, "outcome": place % 2})


def train(frames, tmp_path, **settings):
    """Through CSV files, where 010 is not 10. The last frame is returned as a table to test on."""
    tables = []
    for number, frame in enumerate(frames):
        frame.to_csv(path := tmp_path / f"{number}.csv", index=False)
        tables.append(read_table(path))
    sites = {f"s{n}": (table, None) for n, table in enumerate(tables[:-1])}
    model = LocalFederation(sites, make_job(**SHORT | {"label": "outcome"} | settings)).run()
    return model, tables[-1]


@pytest.mark.parametrize("protection", ["default", "none"])
@pytest.mark.parametrize(
    "values",
    [
        ["AA", "Aa", "aa"],
        ["AABB", "AaBb", "aabb", "AAbb"],
        ["010", "10", "007", "7"],
        ["250.1", "250.10", "V57", "E849"],
        ["250", "250.0", "250.00"],
    ],
)
def test_codes_that_a_site_tells_apart_stay_apart(values, protection, tmp_path):
    frames = [coded(values, seed) for seed in range(4)]
    model, test = train(frames, tmp_path, categorical="value", protection=protection)
    assert sorted(model.encoding.categories[0]) == sorted(values)
    assert model.evaluate(test)[0].error < 0.03


def test_slips_of_the_shift_key_and_other_sites_spellings_merge(tmp_path):
    frames = [coded(["No", "Former"], 0), coded(["no", "FORMER", "NO", "former "], 1)]
    frames += [coded(["No", "Former"], seed) for seed in (2, 3)]
    assert train(frames, tmp_path)[0].encoding.categories == (("Former", "No"),)
    spellings = [["1", "2"], ["1.0", "2.0"], ["01", "2"], ["1.00", "02"]]
    frames = [coded(values, seed) for seed, values in enumerate(spellings)]
    model, test = train(frames, tmp_path, categorical="value")
    assert len(model.encoding.categories[0]) == 2 and model.evaluate(test)[0].error < 0.03


def test_classes_that_differ_in_case_alone_stay_apart(tmp_path):
    frames = [coded([1, 5, 9], seed) for seed in range(4)]
    frames = [f.assign(outcome=f["value"].map({1: "AA", 5: "Aa", 9: "aa"})) for f in frames]
    model, test = train(frames, tmp_path)
    assert len(model.classes) == 3 and model.evaluate(test)[0].error < 0.03


@pytest.mark.parametrize("protection", ["default", "none"])
def test_common_codes_are_kept_and_rare_ones_pooled(protection, tmp_path):
    frames = [coded(["D0", "D1", "D2", "D3"], seed, 600) for seed in range(4)]
    for seed, frame in enumerate(frames):
        rare = np.random.default_rng(seed).integers(900, size=300)
        frame.loc[:299, "value"], frame.loc[:299, "outcome"] = [f"R{n}" for n in rare], 1
    model, test = train(frames, tmp_path, protection=protection)
    assert model.encoding.categories == (("D0", "D1", "D2", "D3", "(other)"),)
    assert model.evaluate(test)[0].error < 0.03


def test_patients_who_visit_every_site_are_not_categories(tmp_path):
    frames = [coded([f"P{n}" for n in range(300)], seed, 3000) for seed in range(4)]
    model, _ = train(frames, tmp_path)
    assert "left out" in model.encoding.column_notes()["value"]


def test_record_numbers_are_left_out_unless_they_are_kept(tmp_path):
    rows = clinic(0, 1200).sort_values("Outcome").assign(pid=np.arange(1200) + 5000)
    rows["Income"] = np.random.default_rng(0).choice(10**7, 1200, replace=False)
    frames = [rows.sample(frac=1, random_state=0)[n::4] for n in range(4)]
    model, _ = train(frames, tmp_path)
    assert model.encoding.columns.numbers == ("Age", "Dose", "Income")
    assert any("record numbers" in note and "'pid'" in note for note in model.notes)
    assert "pid" in train(frames, tmp_path, keep="pid")[0].encoding.columns.numbers


def test_a_constant_column_has_no_effect_and_every_column_is_accounted_for(tmp_path):
    frames = [
        clinic(n).assign(Same=14.62, Blank=np.nan, Note=[*map(str, range(200))]) for n in range(4)
    ]
    model, _ = train([f.assign(Note="N" + f["Note"]) for f in frames], tmp_path)
    with pytest.warns(DriftWarning, match="'Same'"):
        moved = model.predict_proba(frames[3].assign(Same=14.63))
    assert np.array_equal(moved, model.predict_proba(frames[3]))
    notes = model.encoding.column_notes()
    assert notes.keys() == {"Age", "Smoker", "Dose", "Same", "Blank", "Note"}
    assert "empty" in notes["Blank"] and "like a name" in notes["Note"]
    assert any(note.startswith("Constant") and "'Same'" in note for note in model.notes)


def test_a_measurement_as_the_label_is_told_that_this_is_a_classifier(tmp_path):
    with pytest.raises(DksvdError, match="This is a classifier"):
        train([clinic(seed) for seed in range(4)], tmp_path, label="Dose")


def test_levels_keep_categories_that_epsilon_could_not_name(tmp_path):
    wards, private = [*"ABCDEFGH"], {"epsilon": 3, "iterations": 2, "classes": "Benign,Malignant"}
    frames = [clinic(n, 160).assign(Ward=wards * 20, Stage=[0, 1] * 80) for n in range(4)]
    assert "--levels" in train(frames, tmp_path, **private)[0].encoding.column_notes()["Ward"]
    model, _ = train(frames, tmp_path, levels=["ward=" + ",".join(wards), "Stage=0,1,2"], **private)
    assert model.encoding.categories[1:] == (tuple(wards), ("0", "1", "2"))


def test_predict_says_when_many_values_are_unlike_training(tmp_path, capsys, recwarn):
    model, _ = train([clinic(seed) for seed in range(4)], tmp_path)
    model.predict(clinic(9))
    assert not recwarn
    odd = clinic(9).assign(Age=lambda rows: rows["Age"] * 12, Smoker="Pipe")
    with pytest.warns(DriftWarning, match="100% of the rows .*'Age'.*'Smoker'"):
        model.predict(odd)
    model.save(tmp_path / "m")
    odd.to_csv(tmp_path / "new.csv", index=False)
    main(
        ["predict", *(str(tmp_path / n) for n in ("m", "new.csv")), f"--out={tmp_path}/p", "--json"]
    )
    said = json.loads(capsys.readouterr().out)
    assert (said["outside_range"], said["unseen"]) == ({"Age": 200}, {"Smoker": 200})


def test_tails_that_the_noise_of_epsilon_hides_raise_no_warning(recwarn):
    x, y = blobs()
    job = make_job(method="ksvd", iterations=1, epsilon=20, classes="0,1,2")
    model = LocalFederation(site_tables(x, y, 3), job).run()
    assert (x < model.ranges.low).mean(axis=0).max() > 0.05
    model.predict(x)
    assert not recwarn
    with pytest.warns(DriftWarning):
        model.predict(x + 100)


def serve(federation, site, dataset):
    host = Host(Folder(federation.root / site), dataset, compare_alone=False)
    federation.stop(site)
    federation.running[site] = Daemon(host, federation.addresses[site])


def test_missing_codes_that_all_sites_declare_reach_the_model_and_check_lists_columns(tmp_path):
    frames = [clinic(seed) for seed in range(3)]
    with Federation(tmp_path, sites_of(frames)) as federation:
        for site, codes in {"s0": ["1=0"], "s1": ["AGE=0.0"], "s2": ["0", "Dose=-1"]}.items():
            frames[0].to_csv(path := tmp_path / f"{site}.csv", index=False)
            table = read_table(path, Reading(missing=codes))
            serve(federation, site, Dataset(lambda table=table: (table, None), missing=codes))
        model = federation.train(**QUICK, label="outcome").model
        checked = dksvd("check", federation.coordinator, "--label=outcome", "--json").stdout
    assert json.loads(checked)["columns"] == model.encoding.column_notes()
    assert model.missing == {"Age": ("0",)} and "codes for 'Dose'" in " ".join(model.notes)
    assert load_model(tmp_path / "s2/model.dksvd").missing["Dose"] == ("-1",)
    zeros, gaps = (model.predict_proba(frames[0].assign(Age=age)) for age in (0, np.nan))
    assert np.array_equal(zeros, gaps)


def test_a_daemon_reads_changed_data_for_the_next_job_and_not_during_one(tmp_path):
    frames = [clinic(seed) for seed in range(3)]

    def read():
        if frames[1] is None:
            raise DksvdError("row 7 holds 'Ann'")
        return sites_of(frames)["s1"]

    def grow(progress):
        if progress.step == 5 and len(frames[1]) == 200:
            frames[1] = clinic(1, 2000)
            dksvd("check", federation.coordinator, "--label=outcome")
            federation.stop("s0"), federation.start("s0")

    with Federation(tmp_path, sites_of(frames)) as federation:
        serve(federation, "s1", Dataset(read, stamp=lambda: id(frames[1])))
        for rows in 600, 2400:
            model = federation.train(**QUICK, label="outcome", on_progress=grow).model
            assert model.census.counts.sum() == pytest.approx(rows, abs=10)
        frames[1] = None
        with pytest.raises(DksvdError, match=r"s1: it cannot read its data; its own log says why$"):
            federation.train(**QUICK, label="outcome")


def test_the_same_rows_in_another_order_are_the_same_data():
    frames = [clinic(0), clinic(0)[::-1], clinic(0).replace({"Smoker": {"No": "Never"}})]
    first, reversed_rows, changed = (Snapshot(*own).digest for own in sites_of(frames).values())
    assert first == reversed_rows != changed


def test_all_sites_sample_alike_when_one_is_very_large(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_ROWS_IN_USE", 2000)
    frames = [clinic(0, 7000).assign(Outcome="Benign"), *(clinic(n, 2000) for n in (1, 2))]
    with Federation(tmp_path, sites_of(frames)) as federation:
        model = federation.train(**QUICK, label="outcome").model
    np.testing.assert_allclose(model.census.counts, [9000 / 4, 2000 / 4], rtol=0.15)
    assert any("one in 4" in note for note in model.notes)
