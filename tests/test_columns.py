"""Sites need not agree beforehand, and what few rows hold stays at its site."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator import simulate
from dksvd.aggregation.contribution import Kind
from dksvd.base.errors import DksvdError
from dksvd.engine.site import Site
from dksvd.engine.state import State
from dksvd.files.frames import as_table
from dksvd.methods import make_job
from dksvd.simulation.federation import LocalFederation
from dksvd.steps import iblt
from tests.samples import QUICK, clinic, site_tables, sites_of

SETTINGS = QUICK | {"label": "outcome"}


def trained(frames, told=None, **settings):
    tell = lambda site, notice: told is not None and told.append((site, notice))  # noqa: E731
    return LocalFederation(sites_of(frames), make_job(**SETTINGS | settings), tell).run()


def test_order_case_and_spacing_change_nothing():
    tidy = [clinic(seed) for seed in range(3)]
    untidy = tidy[1].iloc[:, ::-1].rename(columns=lambda name: f" {name.upper()} ")
    untidy[" OUTCOME "] = untidy[" OUTCOME "].str.lower() + " "
    untidy[" SMOKER "] = untidy[" SMOKER "].str.upper()
    model = trained([tidy[0], untidy, tidy[2]], protection="none")
    assert model.fingerprint == trained(tidy, protection="none").fingerprint
    assert (model.encoding.classes, model.encoding.categories) == (
        ("Benign", "Malignant"),
        (("No", "Yes"),),
    )
    assert (model.predict(untidy) == model.predict(tidy[1])).all()


def test_one_and_one_point_zero_are_one_class():
    x, y = np.random.default_rng(0).random((300, 3)), np.arange(300) % 2 * 9 + 1
    sites = [(x, y), (x, y.astype(float)), (x, [f"{label}.0" for label in y])]
    assert simulate(sites, **QUICK).classes.tolist() == [1, 10]


@pytest.mark.parametrize("labels", [[False, True], [0.5, 2], ["11", "1_1"]])
def test_labels_come_back_as_they_were_given(labels):
    y = np.array(labels * 100)
    x = np.random.default_rng(0).standard_normal((200, 3)) + 9 * (y == y[0])[:, None]
    assert (simulate([(x, y)] * 3, **QUICK).predict(x) == y).mean() > 0.95


def test_a_category_of_one_site_is_kept_and_other_spellings_are_pointed_out():
    frames, told = [clinic(seed) for seed in range(3)], []
    frames[2]["Smoker"] = frames[2]["Smoker"].replace({"No": "Never", "Yes": "Daily"})
    model = trained(frames, told)
    assert model.encoding.categories == (("Daily", "Never", "No", "Yes"),)
    assert any(site == "s2" and "never has No, Yes" in notice for site, notice in told)
    assert model.drift(as_table(clinic(5).assign(Smoker=1), None)).unseen == {"Smoker": 200}


def test_missing_values_and_unseen_categories_still_get_a_prediction():
    frames = [clinic(seed) for seed in range(3)]
    frames[0].loc[::3, ["Dose", "Smoker"]] = None
    frames[1]["Dose"] = np.nan
    new = clinic(9).assign(Smoker="Pipe", Dose=np.nan)
    model = trained(frames, method="refined")
    assert (model.predict(new.drop(columns="Outcome")) == new["Outcome"]).mean() > 0.85


@pytest.mark.parametrize(
    ("change", "settings", "cause"),
    [
        (lambda f: f.drop(columns="Dose"), {}, "'Dose' is at s0 but not at s2"),
        (lambda f: f.rename(columns={"Dose": "Doses"}), {}, "it has 'Doses'"),
        (lambda f: f.assign(Dose="high"), {}, "numbers at s1 but text at s2"),
        (lambda f: f.drop(columns="Outcome"), {}, "no column 'outcome'"),
        (lambda f: f, {"ignore": "Dos"}, "no site has a column 'Dos'"),
        (lambda f: f, {"label": "Age"}, "too many distinct values"),
        (lambda f: f, {"class_weight": "Bengin=2"}, "'Bengin', which is not one"),
        (lambda f: f, {"class_weight": "c=2", "classes": "a,b"}, "--classes does not list"),
    ],
)
def test_what_does_not_fit_is_named(change, settings, cause):
    with pytest.raises(DksvdError, match=cause):
        trained([clinic(0), clinic(1), change(clinic(2))], **settings)


def test_rare_values_and_names_never_leave(monkeypatch):
    frames, written, write = [clinic(seed, 600) for seed in range(3)], [], iblt.write
    monkeypatch.setattr(iblt, "write", lambda n, width: (written.extend(n), write(n, width))[1])
    for site, frame in enumerate(frames):
        frame["Record"] = [f"record {site}-{row}" for row in range(600)]
        frame["Patient"] = [f"patient {site}-{row % 30}" for row in range(600)]
        frame["Regular"] = [
            f"regular {site}-{row % 15}" if row < 150 else None for row in range(600)
        ]
    frames[0].loc[:1, ["Smoker", "Outcome"]] = ["Opium", "Kuru"]
    told = []
    model = trained(frames, told)
    with pytest.raises(DksvdError, match="--label"):
        trained(frames, label="Patient")
    with pytest.raises(DksvdError, match="too many distinct"):
        trained(frames, label="Record", classes="record 0-1,record 0-2")
    records = {name: "rest" for frame in frames for name in frame["Record"]}
    with pytest.raises(DksvdError, match="too many distinct"):
        trained(frames, label="Record", label_map=records | {"record 0-1": "picked"})
    assert {name for _, name in written} == {"Yes", "No", "Benign", "Malignant"}
    assert any(note.startswith("Left out") and "'Record'" in note for note in model.notes)
    assert any(
        site == "s0" and notice.startswith("2 rows here are left out") for site, notice in told
    )


@pytest.mark.parametrize("epsilon", [3, 100])
def test_under_epsilon_common_names_pass_and_a_lone_one_does_not(epsilon):
    frames = [clinic(seed, 1500) for seed in range(3)]
    frames[0].loc[0, "Smoker"] = "Opium"
    assert trained(frames, epsilon=epsilon).encoding.categories == (("No", "Yes"),)


@pytest.mark.parametrize("settings", [{}, {"epsilon": 1}])
@pytest.mark.parametrize("viewers_rows", [4, 8, 12, 2000])
def test_a_site_that_holds_a_name_cannot_see_anothers_one_row_of_it(viewers_rows, settings):
    frames = [clinic(seed, 3000) for seed in range(3)]
    frames[0].loc[: viewers_rows - 1, "Smoker"] = frames[1].loc[0, "Smoker"] = "Opium"
    for _ in range(10):
        federation, seen = LocalFederation(sites_of(frames), make_job(**SETTINGS | settings)), {}
        federation.first.aggregator.after_sum = lambda sent, own, total, seen=seen: seen.update(
            {sent.kind: total - own}
        )
        federation.step()
        others = {name for _, name in iblt.read(seen[Kind.NAMES])}
        assert others == {"Yes", "No", "Benign", "Malignant"}


def test_a_class_that_is_spread_thinly_over_the_sites_is_named():
    frames = [clinic(seed, 6) for seed in range(30)]
    assert trained(frames).encoding.classes == ("Benign", "Malignant")


def test_one_patients_many_rows_support_no_name():
    frames = [clinic(seed, 600).assign(Patient=np.arange(600) // 3) for seed in range(3)]
    frames[0].loc[:99, ["Smoker", "Patient"]] = "Opium", 0
    assert "Opium" in trained(frames, ignore="patient").encoding.categories[0]
    assert trained(frames, group="patient").encoding.categories == (("No", "Yes"),)


def test_with_groups_the_risks_still_hold_for_rows():
    def patients(seed):
        """A fifth of them come four times and are ill, so half of all rows are."""
        frame = clinic(seed, 4000).assign(Age=lambda rows: rows["Dose"] ** 2)
        ill = frame["Outcome"] == "Malignant"
        return frame.assign(Patient=np.where(ill, -(ill.cumsum() // 4), frame.index + 1))

    model = trained([patients(seed) for seed in range(3)], group="patient", method="refined")
    assert model.predict_proba(patients(9))[:, 1].mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("sites", [1, 20])
def test_copies_of_rows_at_many_sites_are_split_as_at_one(sites):
    """A tenth of the rows of each of eight kinds are test rows, give or take chance."""
    x = np.tile(np.unpackbits(np.arange(8, dtype=np.uint8)[:, None], axis=1)[:, 5:], (250, 1))
    x = np.random.default_rng(0).permutation(x)
    federation = LocalFederation(site_tables(x, x[:, 0], sites), make_job(protection="none"))
    federation.step(), federation.step()
    rows = [own.site.rows(own.state, "test").features() for own in federation.trainers.values()]
    kinds = np.bincount((np.vstack(rows) @ [1, 2, 4]).astype(int), minlength=8)
    assert kinds.min() >= 12 and kinds.max() <= 40


def test_a_declared_class_is_kept_and_unlabelled_rows_are_reported():
    frames = [clinic(seed) for seed in range(3)]
    frames[0].loc[:1, "Outcome"] = "Kuru"
    frames[1].loc[:39, "Outcome"] = None
    model = trained(frames, classes="Benign,Malignant,Kuru")
    assert model.predict_proba(frames[0]).shape == (200, 3)
    assert "rows have no label" in " ".join(model.notes) and "Kuru" in " ".join(model.notes)


def test_labels_can_be_merged():
    frames = [clinic(seed) for seed in range(3)]
    frames[2]["Outcome"] = frames[2]["Outcome"].replace("Malignant", "Stage 2")
    told = []
    assert len(trained(frames, told).classes) == 3
    assert any(site == "s2" and "class Malignant" in notice for site, notice in told)
    model = trained(frames, label_map="stage 2=Malignant", method="refined")
    assert model.classes.tolist() == ["Benign", "Malignant"]
    assert model.evaluate(sites_of(frames)["s2"][0])[0].error < 0.15


def test_a_groups_rows_stay_on_one_side_of_the_split():
    frames = [clinic(seed).assign(Patient=np.arange(200) // 4) for seed in range(3)]
    frames = [frame.assign(Dose=frame["Patient"]) for frame in frames]
    model = trained(frames, group="patient", test_share=0.3)
    assert model.encoding.columns.numbers == ("Age", "Dose")
    state = State(encoding=model.encoding).having(model.census)
    patients = {"test": set(), "validation": set(), "train": set()}
    for table, _ in sites_of(frames).values():
        for part, found in patients.items():
            found.update(Site(model.job, table).all_rows(state, part).features()[:, 1])
    assert all(patients.values()) and sum(map(len, patients.values())) == 50


def test_test_rows_take_no_part_in_training():
    frame = clinic(0, 600)
    table, other = sites_of([frame, clinic(1).assign(Age=1e6)]).values()
    job = make_job(**SETTINGS, protection="none")
    first, second = (LocalFederation({"s": (table[0], t[0])}, job).run() for t in (table, other))
    assert first.fingerprint == second.fingerprint
    assert first.evaluation.error < 0.15 < second.evaluation.error


@given(
    st.lists(
        st.sets(st.text("aßç日 1", min_size=1, max_size=40), max_size=30), min_size=1, max_size=5
    )
)
def test_the_summed_table_of_names_reads_back_as_their_union(held):
    union = {(1, name) for site in held for name in site}
    tables = [iblt.write([(1, name) for name in site], 2 * len(union) + 64) for site in held]
    assert set(iblt.read(np.sum(tables, axis=0))) == union
