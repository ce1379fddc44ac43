"""The command, run as a user runs it."""

import json
import os
import signal
import subprocess
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest

from benchmarks.daemons import COMMAND, dksvd, wait_until
from dksvd import load_model
from dksvd_cli.main import COMMANDS, main
from tests.samples import QUICK, as_options, blobs, clinic

WORDS = as_options(QUICK)
X, Y = blobs(features=4)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """The command in this process, among some files. Returns its JSON, or its one-line error."""
    monkeypatch.chdir(tmp_path)
    # On a slow machine a line of progress would come before the error.
    monkeypatch.setattr("dksvd_cli.output.time", SimpleNamespace(monotonic=lambda: 0))
    np.savez("rows.npz", x=X, y=Y)
    frame = pd.DataFrame(X, columns=[*"abcd"]).assign(kind=np.array(["=1+1", "b", "c"])[Y])
    frame.assign(id=[f"{n:04}" for n in range(len(X))]).to_csv("rows.csv", index=False)

    def run(*words):
        status, printed = main([*words, "--json"]), capsys.readouterr()
        if status:
            (line,) = printed.err.splitlines()
            assert not printed.out
            return line
        return json.loads(printed.out)

    return run


def test_demo_shows_that_federating_helps():
    errors = json.loads(dksvd("demo", "--json", check=True).stdout)
    assert errors.keys() == {"refined", "dksvd"}
    for found in errors.values():
        assert found["federated"] < found["alone"] and found["federated"] < found["pooled"] + 0.05


def test_simulate_evaluate_and_predict(run):
    trained = run(
        "simulate", "rows.csv", "--label=KIND", "--ignore=id", "--out=m", "--compare", *WORDS
    )
    assert trained["rounds"] > 0 and trained["bytes_sent"] > 0 and trained["train_seconds"] > 0
    assert trained["comparison"].keys() == {"alone", "federated", "pooled"}
    scored = run("evaluate", "m", "rows.csv")
    pd.read_csv("rows.csv", dtype=str).drop(columns="kind").iloc[:, ::-1].to_csv(
        "new.csv", index=False
    )
    assert run("predict", "m", "new.csv", "--out=p.csv", "--id=id")["rows"] == scored["rows"] == 600
    written = pd.read_csv("p.csv", dtype={"id": str})
    assert written["id"].tolist() == [f"{n:04}" for n in range(600)]
    wrong = written["prediction"] != np.array(["'=1+1", "b", "c"])[Y]
    assert wrong.mean() == pytest.approx(scored["error"]) and scored["error"] < 0.2
    np.testing.assert_allclose(written.filter(like="probability").sum(axis=1), 1, atol=1e-5)


def test_the_comparison_says_why_its_figures_differ_from_the_runs(run, capsys):
    assert main(["simulate", "rows.npz", "--out=m", "--compare", "--in-process", *WORDS]) == 0
    _, table = capsys.readouterr().out.split("same test rows, counted without noise")
    names = [line.split()[0] for line in table.splitlines()[1:5]]
    assert names == ["trained", "alone", "federated", "pooled"]


def test_there_is_nothing_to_compare_without_labels(run):
    np.savez("plain.npz", x=X)
    words = "--method=ksvd", "--iterations=2", "--compare", "--in-process"
    assert "comparison" not in run("simulate", "plain.npz", "--out=m", *words)


def test_a_files_name_need_not_be_unicode(run, tmp_path):
    (tmp_path / "rows.npz").rename(tmp_path / "caf\udce9.npz")
    assert run("simulate", "caf\udce9.npz", "--out=m", *WORDS)["rounds"] > 0


def test_predict_names_a_word_among_numbers(run, tmp_path):
    run("fit", "rows.csv", "--label=kind", "--ignore=id", "--out=m", *WORDS)
    (tmp_path / "new.csv").write_text("a,b,c,d\n1,1,1,1\nfifty,1,1,1\n")
    assert "'fifty'" in run("predict", "m", "new.csv", "--out=p.csv")
    assert not (tmp_path / "p.csv").exists()


def test_a_job_file_is_read_and_the_command_line_wins(run, tmp_path):
    (tmp_path / "job.toml").write_text('method = "ksvd"\natoms = 9\ntest-share = 0\nseed = 5\n')
    assert run("fit", "rows.npz", "--job=job.toml", "--seed=6", "--out=m")["evaluation"] is None
    job = load_model("m").job
    assert (job.method, job.atoms, job.seed, job.protection) == ("ksvd", 9, 6, "none")


def test_a_file_without_a_header_predicts_with_or_without_its_label(run):
    x = np.where(np.arange(600)[:, None] % 9 == 0, [-99, 0, 0, 0], X)
    np.savetxt("with.csv", np.column_stack([Y, x]), delimiter=",")
    np.savetxt("without.csv", x, delimiter=",")
    np.savetxt("short.csv", x[:, 1:], delimiter=",")
    run("fit", "with.csv", "--label=1", "--missing=2=-99", "--out=m", *WORDS)
    expected = load_model("m").predict_proba(np.where(x == -99, np.nan, x))
    for name in "with.csv", "without.csv":
        run("predict", "m", name, "--out=p.csv")
        np.testing.assert_allclose(pd.read_csv("p.csv").iloc[:, 1:], expected, atol=1e-4)
    assert "3 unnamed columns" in run("predict", "m", "short.csv", "--out=p.csv")
    assert len(pd.read_csv("p.csv")) == 600


def test_a_headerless_file_that_may_lack_the_id_and_not_the_label_is_refused(run):
    ids, labels = np.arange(600), np.where(np.arange(600) % 4 == 0, 9, Y)
    for name, columns in ("all", [ids, X, labels]), ("no-label", [ids, X]), ("no-id", [X, Y]):
        np.savetxt(name, np.column_stack(columns), delimiter=",")
    run("fit", "all", "--label=-1", "--ignore=1", "--missing=6=9", "--out=m", *WORDS)
    assert run("predict", "m", "no-label", "--id=1", "--id=2", "--out=p.csv")["rows"] == 600
    assert "which is absent is unclear" in run("predict", "m", "no-id", "--out=p.csv")
    assert run("evaluate", "m", "all")["unlabelled_rows"] == 150


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("fit absent.csv --out m", "absent.csv"),
        ("fit rows.csv --out m", "--label"),
        ("fit rows.csv --out m --label id", "too many distinct"),
        ("fit rows.npz --out rows.npz", "also an input"),
        ("fit rows.npz --out absent/m", "no folder"),
        ("fit rows.npz --out m --atoms 0", "atoms"),
        ("fit rows.npz --out m --atoms 999999", "32768"),
        ("fit rows.npz --out m --atoms 5 --sparsity 6", "--sparsity"),
        ("simulate rows.npz --out m --schedule per-atom --method ksvd", "--protection none"),
        ("simulate rows.npz --out m --consensus gossip --gossip-rounds 3", "--protection none"),
        ("simulate rows.npz --out m --topology site1-site2", "from site3"),
        ("simulate rows.npz --out m --sites 601", "600 rows"),
        ("evaluate rows.csv rows.csv", "not a cloud-dksvd model"),
        ("train . --out m", "has no tls.key"),
    ],
)
def test_errors_take_one_line_and_name_the_cause(run, tmp_path, words, cause):
    assert cause in run(*words.split())
    assert not (tmp_path / "m").exists()


@pytest.mark.parametrize("command", ["check", "train", "status", "describe"])
def test_a_slip_in_enrolment_is_named_with_its_remedy(run, command):
    run("provision", "--out=all")
    assert "such as all/coordinator" in run(command, "all")
    assert "copy the authority's roster.toml" in run(command, "all/coordinator")


def test_a_member_that_lacks_its_reply_is_told_so(run):
    run("request", "north=north.example:7000", "--out=north")
    assert "that `dksvd sign` wrote" in run("serve", "north", "--data=rows.csv")


def test_provision_names_the_authoritys_folder_when_it_makes_it(tmp_path, capsys):
    for site, made in ("a=a.example:1", "authority, coordinator, a"), ("b=b.example:1", "b"):
        assert main(["provision", "--site", site, "--out", str(tmp_path)]) == 0
        assert f": {made}.\n" in capsys.readouterr().out


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert "--json" in capsys.readouterr().out


def test_help_and_accented_classes_work_in_an_ascii_locale(tmp_path):
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    command = partial(dksvd, cwd=tmp_path, env=ascii_only, check=True)
    clinic(0).replace({"Benign": "Bénin"}).to_csv(tmp_path / "rows.csv", index=False)
    assert "--epsilon" in command("fit", "--help").stdout
    trained = command("simulate", "rows.csv", "--label=outcome", "--out=m", *as_options(QUICK))
    assert r"B\xe9nin" in trained.stdout
    command("predict", "m", "rows.csv", "--out=predictions.csv")
    assert "Bénin" in (tmp_path / "predictions.csv").read_text("utf-8")


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:  # it was reaped between the two questions
        return True


@pytest.fixture
def endless_simulation(run, tmp_path, monkeypatch):
    """The command, and its launcher and three daemons."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    words = ["simulate", "rows.npz", "--out=m", *WORDS, "--iterations=99999"]
    # The tests may run under nohup, which the command would inherit.
    hang_up = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)
    parent = psutil.Popen([*COMMAND, *words], stderr=subprocess.PIPE, text=True, preexec_fn=hang_up)
    wait_until(lambda: list(tmp_path.glob("dksvd-*/site1/run/*.checkpoint")))
    (launcher,) = parent.children()
    assert len(launcher.children()) == 3
    return parent, [launcher, *launcher.children()]


def test_simulate_names_a_daemon_that_died(endless_simulation):
    parent, daemons = endless_simulation
    daemons[-1].kill()
    last = parent.communicate()[1].splitlines()[-1]
    assert parent.returncode == 1 and "has died: it was killed" in last


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGHUP, signal.SIGKILL])
def test_simulate_leaves_no_process_behind(endless_simulation, tmp_path, stop):
    parent, daemons = endless_simulation
    if stop == signal.SIGINT:
        daemons[-1].suspend()
    parent.send_signal(stop)
    assert "Traceback" not in parent.communicate()[1]
    wait_until(lambda: all(map(has_ended, daemons)))
    assert stop == signal.SIGKILL or not list(tmp_path.glob("dksvd-*"))
