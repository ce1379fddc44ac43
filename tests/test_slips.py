"""A hurried user's slips destroy nothing, and each is named."""

import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest

from coordinator import simulate
from dksvd import load_model
from dksvd.base.errors import DksvdError
from dksvd_cli.main import main
from tests.samples import QUICK, as_options, clinic
from tests.test_recovery import at_step, interrupt

SITES = "north.csv east.csv south.csv"
JOB = "--label=outcome --method=logistic --iterations=2"
FIT, SIMULATE = f"fit north.csv {JOB}", f"simulate --in-process {JOB}"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command among three sites' files, checks its status, and returns all that it said."""
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(SITES.split()):
        clinic(seed).to_csv(name, index=False)

    def run(line, status=0):
        assert main(line.split()) == status
        return "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("command", "out"),
    [
        (FIT, "out"),
        (f"{SIMULATE} {SITES}", "out"),
        ("predict m north.csv", "out.csv"),
        ("predict m north.csv --id=age --explain", "out.csv"),
        ("report m", "out.html"),
        *((f"describe {SITES} --label=outcome", f"out.{end}") for end in ("csv", "html", "json")),
    ],
)
def test_out_replaces_only_an_empty_file_or_the_commands_own(run, command, out):
    run(f"{FIT} --out=m")
    shutil.copy("east.csv", out)
    assert f"would replace {out}" in run(f"{command} --out={out}", 1)
    assert Path(out).read_bytes() == Path("east.csv").read_bytes()
    Path(out).write_bytes(b"")
    run(f"{command} --out={out}")
    run(f"{command} --out={out}")


def test_out_spares_a_key_and_anothers_results_before_any_work(run):
    run("provision --out=all")
    assert "not a model" in run("train all/coordinator --out=all/coordinator/tls.key", 1)
    Path("results.json").write_text("{}")
    assert "would replace results.json" in run("reproduce --data=absent.npz --out=.", 1)


def test_a_model_of_the_first_release_may_be_replaced(run):
    shutil.copy(Path(__file__).with_name("stored") / "1/table.dksvd", "m")
    run(f"{FIT} --out=m")


def test_out_may_not_promise_another_format(run):
    run(f"{FIT} --out=m")
    assert "only CSV" in run("predict m north.csv --out=p.XLSX", 1)
    assert "only HTML" in run("report m --out=r.pdf", 1)
    run("predict m north.csv --out=p.2024")


@pytest.mark.parametrize("command", [FIT, f"{SIMULATE} {SITES}"])
def test_a_label_to_rename_that_no_file_has_is_named(run, command):
    said = run(f"{command} --out=m --label-map=Bening=Malignant")
    assert "'Bening', which no row has. The labels are 'Benign', 'Malignant'." in said
    assert "--label-map" not in run(f"{command} --out=m --label-map=BENIGN=well")


def test_the_sites_note_a_renaming_that_made_no_class():
    job = {"label": "outcome", "method": "logistic", "label_map": "Bening=well,Malignant=ill"}
    model = simulate([clinic(seed) for seed in range(3)], **job)
    assert any("made no class of 'Bening'," in note for note in model.notes)


def test_one_file_is_not_two_sites(run):
    assert "east.csv is given twice" in run(f"{SIMULATE} {SITES} ./east.csv --out=m", 1)


def test_a_misspelt_class_is_named(run):
    said = run(f"{SIMULATE} {SITES} --out=m --classes=Benign,Malignent", 1)
    assert "Few or none have 'Malignent': check --classes" in said


def test_simulate_says_that_real_sites_need_a_third(run):
    assert "least_sites = 2" in run(f"{SIMULATE} north.csv east.csv --out=m")
    assert "least_sites" not in run(f"{SIMULATE} {SITES} --out=m")


@pytest.mark.parametrize("name", ["policy.toml", "roster.toml"])
def test_an_owners_slip_is_logged_without_a_traceback(federation, caplog, name):
    (federation.root / "s1" / name).write_text("least_sights = ")
    with pytest.raises(DksvdError):
        federation.train(**QUICK, wait=0)
    faults = [record for record in caplog.records if record.levelname == "ERROR"]
    assert faults and not any(record.exc_info for record in faults)
    assert f"{name} is not TOML" in faults[0].fields["cause"]


def test_a_misspelt_column_in_a_policy_is_named_to_its_owner_alone(federation, caplog):
    federation.set_policy("s1", columns=["1", "wieght"])
    with pytest.raises(DksvdError, match="its own log says which") as refusal:
        federation.train(**QUICK)
    assert "wieght" not in str(refusal.value) + str(federation.audit("s1"))
    assert any("'wieght'" in str(getattr(record, "fields", "")) for record in caplog.records)


def test_train_tells_of_a_run_that_can_be_resumed(run, federation, monkeypatch):
    monkeypatch.setattr("coordinator.conductor.CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(
        "dksvd_cli.commands.train.progress_bar", lambda: nullcontext(at_step(7, interrupt))
    )
    train = " ".join(["train coordinator --out=m", *as_options(QUICK)])
    said = run(train, 130)
    assert "add --resume to the same command" in said and "replaces" not in said
    assert "replaces the unfinished run" in run(train, 130)
    monkeypatch.setattr("dksvd_cli.commands.train.progress_bar", lambda: nullcontext(print))
    assert "replaces" not in run(f"{train} --resume")


def test_evaluate_lists_the_labels_and_the_classes_if_none_match(run):
    run(f"{FIT} --out=m")
    clinic(5).assign(Outcome="B").to_csv("new.csv", index=False)
    said = run("evaluate m new.csv", 1)
    assert "the labels are 'B', and the classes are 'Benign', 'Malignant'" in said


def test_python_says_to_read_a_file_first(run):
    run(f"{FIT} --out=m")
    with pytest.raises(DksvdError, match=r"site1 must be rows, not a path.*read_csv"):
        simulate(SITES.split(), label="outcome")
    with pytest.raises(DksvdError, match=r"not a path.*read_csv"):
        load_model("m").predict("north.csv")


def test_an_unknown_option_points_to_the_commands_own_help(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["report", "m", "--out=r.html", "--colour"])
    assert "--colour (see dksvd report --help)" in capsys.readouterr().err


@pytest.mark.parametrize("entry", ["South.csv:dose=0", "suoth.csv:-99"])
def test_a_missing_code_for_a_file_that_is_not_given_is_refused(run, entry):
    said = run(f"{SIMULATE} {SITES} --out=m --missing={entry}", 1)
    assert "but the files are 'north.csv', 'east.csv', 'south.csv'" in said


def test_a_job_file_may_capitalise_a_choice_as_the_command_line_may(run):
    Path("job.toml").write_text('method = "Logistic"\nprotection = "NONE"\nlabel = "Outcome"\n')
    run("fit north.csv --job=job.toml --out=m")
    job = load_model("m").job
    assert (job.method, job.protection, job.label) == ("logistic", "none", "Outcome")
