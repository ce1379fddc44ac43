"""The cohort table, a model's figures across sites, and cross-validation, each as a job."""

import csv
import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from benchmarks.daemons import Federation
from coordinator import describe, evaluate, simulate
from coordinator.journal import Journal
from dksvd import DksvdError
from dksvd.base.errors import Refusal
from dksvd.methods import make_job
from dksvd.models.cohort import Cohort, CohortColumn, Distribution
from dksvd.models.dictionary import DictionaryClassifier
from dksvd.models.linear import LinearClassifier
from dksvd.models.predictor import Ensemble
from dksvd.models.scaler import Scaler
from dksvd.pipeline.folds import Trained
from dksvd.pipeline.studies import make_any_job
from dksvd.pipeline.validation import received_model, validation_job
from dksvd.report.cohort import cohort_csv, cohort_page, cohort_rows
from dksvd.simulation.federation import LocalFederation
from dksvd_cli.main import main
from site_server.consent import Approvals, Budget
from site_server.run_store import Checkpoint
from tests.samples import QUICK, clinic, sites_of

LABEL = {"label": "Outcome"}


def ward(seed, rows=300):
    frame, random = clinic(seed, rows), np.random.default_rng(seed)
    frame["Age"] += random.normal(0, 12, rows)
    frame.loc[random.random(rows) < 0.2, "Dose"] = np.nan
    return frame.assign(Stage=random.choice([1, 2, 3], rows, p=[0.6, 0.3, 0.1]))


WARDS = [ward(seed) for seed in range(3)]


@pytest.fixture(scope="module")
def model():
    return simulate({f"old{n}": ward(10 + n) for n in range(3)}, **LABEL, **QUICK)


@pytest.fixture
def wards(tmp_path):
    with Federation(tmp_path, sites_of([*WARDS, ward(3)])) as running:
        yield running


def command(capsys, *words):
    """The JSON object, or the error."""
    failed = main([*map(str, words), "--json"])
    output = capsys.readouterr()
    return output.err if failed else json.loads(output.out)


def test_the_cohort_table_is_near_that_of_the_pooled_rows():
    cohort, pooled = describe(WARDS, **LABEL), pd.concat(WARDS)
    for name, rows in [(None, pooled), *pooled.groupby("Outcome")]:
        own = {n: c.by_class[name] if name else c.overall for n, c in cohort.columns.items()}
        assert cohort.classes.get(name, cohort.rows) == pytest.approx(len(rows), abs=6)
        quartiles = own["Age"].lower_quartile, own["Age"].median, own["Age"].upper_quartile
        assert quartiles == pytest.approx([*rows["Age"].quantile([0.25, 0.5, 0.75])], abs=1.5)
        assert own["Dose"].missing == pytest.approx(rows["Dose"].isna().mean(), abs=0.02)
        assert own["Smoker"].shares["Yes"] == pytest.approx((rows.Smoker == "Yes").mean(), abs=0.02)
        assert own["Stage"].shares["3"] == pytest.approx((rows.Stage == 3).mean(), abs=0.02)


@pytest.mark.parametrize("protection", ["default", "none"])
def test_no_extreme_or_rare_value_is_in_the_cohort_table(protection):
    first = WARDS[0].copy()
    first.loc[0, ["Age", "Smoker", "Stage", "Outcome"]] = 98765.0, "Pipe", 4321, "Rare"
    settings = {"classes": "Benign,Malignant,Rare", "protection": protection}
    cohort = describe([first, *WARDS[1:]], **LABEL, **settings)
    assert "Pipe" not in cohort.columns["Smoker"].overall.shares
    assert "4321" not in cohort.columns["Stage"].overall.shares and cohort.classes["Rare"] is None
    for column in cohort.columns.values():
        rare = column.by_class["Rare"]
        assert {rare.median, rare.missing, *rare.shares.values()} == {None}
        assert (column.overall.upper_quartile or 0) < 100


def test_the_cohort_table_gives_no_figure_that_the_noise_drowns():
    age = describe(WARDS, **LABEL, classes="Benign,Malignant", epsilon=0.5).columns["Age"].overall
    assert age.median is age.missing is None


def test_a_class_keeps_its_rounded_quartiles_where_all_rows_have_none():
    own = Distribution(lower_quartile=198.152, median=230, upper_quartile=267.622)
    columns = {"chol": CohortColumn(kind="numbers", overall=Distribution(), by_class={"no": own})}
    cohort = Cohort(label="ill", rows=90, classes={"no": 40}, columns=columns, left_out={}, noise=1)
    assert ["chol", "–", "230 (198 to 268)"] in cohort_rows(cohort)
    assert "chol,median,,,230\n" in cohort_csv(cohort)


def test_names_stay_text_in_the_cohort_table(tmp_path, capsys):
    names = {"Yes": "=1+1", "No": "<i>no</i>"}
    frame = WARDS[0].assign(Smoker=WARDS[0].Smoker.map(names))
    frame.to_csv(rows := tmp_path / "rows.csv", index=False)
    assert "<i>" not in cohort_page(describe([frame], **LABEL), "<i>")
    assert command(capsys, "describe", rows, "--out", out := tmp_path / "out.csv")["label"] is None
    assert "'=1+1" in [line["value"] for line in csv.DictReader(out.read_text().splitlines())]
    assert "must end in" in command(capsys, "describe", rows, "--out", tmp_path / "out.xlsx")


def test_running_sites_count_charge_and_approve_studies(wards, model, capsys):
    folder, path, site = wards.coordinator, wards.root / "model.dksvd", wards.root / "s0"
    model.save(path)
    assert command(capsys, "describe", folder, "--label=Outcome")["classes"].keys() == {
        *model.classes
    }
    assert command(capsys, "evaluate", path, folder, "--epsilon=3")["auroc"] > 0.7
    budget = Budget.load(site)
    assert [*budget.jobs.values()] == [1] and [debit.epsilon for debit in budget.debits] == [3]
    assert not (site / "model.dksvd").exists() and not (folder / "run.json").exists()

    wards.set_policy("s0", approve_jobs=True)
    assert "must approve" in command(capsys, "evaluate", path, folder)
    wards.wait_until_idle()
    Approvals(site).approve(*Approvals(site).pending())
    with pytest.raises(DksvdError, match="must approve"):  # The approval is for that model alone.
        evaluate(model.replace(notes=()), folder)
    wards.wait_until_idle()
    assert command(capsys, "evaluate", path, folder)["rows"] == pytest.approx(1200, abs=30)
    wards.set_policy("s0", least_protection="epsilon")
    assert "--epsilon" in command(capsys, "describe", folder)

    Journal.begin(model.job, wards.tables, True).replace(step=9).save(folder)
    assert "unfinished training" in command(capsys, "describe", folder)


def test_a_sites_own_figures_need_its_consent(wards, model):
    def shown(*sites):
        for site in sites:
            wards.set_policy(site, share_figures=True)
        return evaluate(model, wards.coordinator).evaluation.sites

    assert shown() == {}
    assert len(shown("s0", "s1", "s2")) == 2  # or those of s3 would follow from the rest
    own = shown("s3")["s1"]
    exact = roc_auc_score(WARDS[1].Outcome, model.predict_proba(WARDS[1])[:, 1])
    assert own.auroc == pytest.approx(exact, abs=0.04)

    with pytest.raises(DksvdError, match="allow_leave_site_out"):
        wards.train(**LABEL, **QUICK, leave_site_out=True)
    wards.wait_until_idle()
    for site in wards.tables:
        wards.set_policy(site, allow_leave_site_out=True)
    found = wards.train(**LABEL, **QUICK, leave_site_out=True).evaluation
    assert found.sites.keys() == wards.tables.keys() and found.auroc_interval[0] > 0.6
    assert [*Budget.load(wards.root / "s0").jobs.values()] == [4]


def test_exact_figures_across_sites_are_those_of_one_file_and_small_sites_have_none(model):
    frames = [*WARDS, ward(4, 30), ward(5, 30)]
    extra = [frames[0].assign(Note=["a", 1.5] * 150), *frames[1:]]  # no model column, so no fault
    found = evaluate(model, extra, protection="none").evaluation
    exact = model.evaluate(pd.concat(frames))[0]
    assert found.confusion == exact.confusion and found.log_loss == pytest.approx(exact.log_loss)
    assert [*found.sites] == ["site1", "site2", "site3"]
    with pytest.raises(DksvdError, match="no column 'Dose', which the model needs"):
        evaluate(model, [frame.drop(columns="Dose") for frame in WARDS])
    with pytest.raises(DksvdError, match="too few rows of the model's classes"):
        evaluate(model, [frame.assign(Outcome="Other") for frame in WARDS])


def linear(model, gain, weights, intercept):
    """A model that scores the columns as it likes."""
    zeros = np.zeros(model.encoding.width)
    scaler = Scaler(scaling="none", fill=zeros, center=zeros, gain=gain, limit=1e9, constant=1)
    member = LinearClassifier(extractor=scaler, weights=weights, intercept=np.array(intercept))
    return model.replace(ensemble=Ensemble(members=[member], weights=[1], bias=np.zeros(2)))


def test_a_model_that_singles_out_a_row_does_not_see_its_class(model):
    width, first = model.encoding.width, WARDS[0].copy()
    weights = np.zeros((width + 1, 2))
    weights[0, 1] = 100
    spy = linear(model, 1e-4 * np.eye(width)[0], weights, [0, -50.0])
    first.loc[0, "Age"] = 1e6
    assert (spy.predict(first) == "Malignant").sum() == 1

    def sums(outcome):
        first.loc[0, "Outcome"], content, seen = outcome, spy.to_bytes(), []
        job = validation_job(spy, content)
        federation = LocalFederation(sites_of([first, *WARDS[1:]]), job, model=content)
        for trainer in federation.trainers.values():
            trainer.aggregator.secret = bytes(32)  # Other sites' noise is then the same each time.
        federation.first.aggregator.after_sum = lambda own, *_: seen.append(own)
        federation.finish()
        return np.concatenate([own.values.ravel() for own in seen if own.kind.name == "EVALUATION"])

    assert np.array_equal(sums("Benign"), sums("Malignant"))


def test_a_model_cannot_look_for_a_rare_name():
    frames = [frame.assign(Town=[f"T{n % 25}" for n in range(300)]) for frame in WARDS]
    listed = {"Town": ["Mrs Smith's", *(f"T{n}" for n in range(25))]}
    model = simulate(frames, **LABEL, **QUICK, levels=listed)
    frames[0].loc[0, "Town"] = "Mrs Smith's"
    assert any("1 of the model's categories in 'Town'" in n for n in evaluate(model, frames).notes)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_no_row_can_make_a_model_fail(model, monkeypatch):
    member = model.ensemble.member(DictionaryClassifier)
    scaler = member.extractor.replace(gain=1e300 * member.extractor.gain, limit=1e300)
    members = [member.replace(extractor=scaler)]
    wild = model.replace(ensemble=Ensemble(members=members, weights=[1e300], bias=np.zeros(2)))
    assert np.isfinite(evaluate(wild, WARDS).evaluation.brier)

    def failing(self, features, logits=Ensemble.logits):
        assert not (features[:, 0] > 1e5).any()
        return logits(self, features)

    monkeypatch.setattr(Ensemble, "logits", failing)
    first = WARDS[0].assign(Age=[1e6, *WARDS[0].Age[1:]])
    found = evaluate(model, [first, *WARDS[1:]], protection="none").evaluation
    assert found.rows == 900
    assert found.auroc == pytest.approx(model.evaluate(pd.concat(WARDS))[0].auroc, abs=0.005)


def test_a_site_refuses_a_model_that_is_costly_or_not_the_jobs(model):
    member = model.ensemble.member(DictionaryClassifier)
    atoms = np.zeros((8000, member.extractor.width), np.float32)
    slow = member.replace(atoms=atoms, sizes=np.array([4000, 4000]), weights=None, sparsity=256)
    slow = model.replace(ensemble=Ensemble(members=[slow], weights=[1], bias=np.zeros(2)))
    job = validation_job(model, slow.to_bytes())
    with pytest.raises(Refusal, match="too long"):
        received_model(job, slow.to_bytes())
    with pytest.raises(Refusal, match="not the one"):
        received_model(job, model.to_bytes())
    with pytest.raises(Refusal, match="not a cloud-dksvd model"):
        received_model(validation_job(model, b"junk"), b"junk")


def test_each_fold_is_scored_by_a_model_that_did_not_see_it():
    random = np.random.default_rng(0)
    x, y = random.standard_normal((240, 300)), random.integers(2, size=240)
    sites = [(x[n::3], y[n::3]) for n in range(3)]
    settings = {"method": "ksvd", "atoms": 200, "sparsity": 1, "iterations": 1}
    model = simulate(sites, **settings, folds=3, protection="none")
    found = model.evaluation
    assert model.score(x, y) > 0.8 and found.accuracy < 0.62  # the classes are pure chance
    assert found.rows == sum(fold.rows for fold in found.folds.values()) == 240


def test_a_cross_validation_goes_on_from_any_checkpoint():
    job = make_job(**LABEL, **QUICK, folds=2, protection="none")
    unbroken, resumed = (LocalFederation(sites_of(WARDS), job) for _ in range(2))
    while not resumed.first.finished:
        resumed.step()
        state = Checkpoint.from_bytes(Checkpoint(state=resumed.first.state).to_bytes(), "").state
        for trainer in resumed.trainers.values():
            trainer.restore(state)
    assert resumed.run().evaluation == unbroken.run().evaluation


def test_a_site_that_is_left_out_has_no_say_in_its_model():
    def fold_models(first):
        job = make_job(**LABEL, **QUICK, leave_site_out=True, protection="none")
        federation = LocalFederation(sites_of([first, *WARDS[1:]]), job)
        federation.finish()
        return [own.ensemble.members[0].atoms for own in federation.first.state[Trained].models]

    same = map(np.array_equal, fold_models(WARDS[0]), fold_models(ward(7)))
    assert [*same] == [True, False, False]


@pytest.mark.parametrize(
    "settings",
    [
        {"folds": 1},
        {"folds": 3, "test_share": 0.2},
        {"folds": 3, "leave_site_out": True},
        {"method": "describe", "folds": 3},
    ],
)
def test_options_that_do_not_fit_cross_validation_are_refused(settings):
    with pytest.raises(DksvdError, match="folds"):
        make_any_job(**settings)
