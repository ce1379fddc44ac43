"""All about encoders but the network itself, which .ci/encoders tests."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import coordinator
from benchmarks.daemons import Federation, wait_until
from coordinator.preflight import check
from dksvd import DksvdError, load_model
from dksvd.aggregation.contribution import Kind
from dksvd.data.schema import Schema
from dksvd.engine.offers import agree, make_offer
from dksvd.files import features
from dksvd.files.tables import Reading, read_table
from dksvd.methods import make_job
from dksvd.pki.folder import Folder
from dksvd_cli.main import main
from site_server.daemon import Daemon
from site_server.dataset import Dataset, EncodingWatch
from site_server.host import Host
from tests.pictures import WordCounter, notes, write_weights
from tests.samples import QUICK
from tests.test_sensitivity import SHORT, bounded_moves

TEXT = ["--encoder=net", "--text=note"]
READING = Reading(encoder="net", text="note", cache="cache")
TOPIC = {"label": "topic", "ignore": "age,sex,urgent"}


@pytest.fixture(autouse=True)
def batches(tmp_path, monkeypatch):
    """The sizes of the batches that the network has been given, in a folder with notes.csv."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    networks = SimpleNamespace(TextNetwork=WordCounter, ImageNetwork=None)
    monkeypatch.setitem(sys.modules, "dksvd.encoders.networks", networks)
    monkeypatch.setattr(WordCounter, "before_batch", (sizes := []).append)
    features._network.cache_clear()
    write_weights(tmp_path / "net")
    notes().to_csv("notes.csv", index=False)
    return sizes


def run(capsys, *words):
    status, printed = main([*words, "--json"]), capsys.readouterr()
    return printed.err if status else json.loads(printed.out)


def test_each_text_is_encoded_once_for_each_encoder(batches, tmp_path):
    first = read_table("notes.csv", READING)
    assert sum(batches) == 300
    pd.concat([notes()[::-1], notes(10, seed=1)]).to_csv("notes.csv", index=False)
    assert np.array_equal(read_table("notes.csv", READING).numbers[299::-1], first.numbers)
    assert sum(batches) == 310
    write_weights(tmp_path / "other", b"other weights")
    read_table("notes.csv", READING.model_copy(update={"encoder": "other"}))
    assert sum(batches) == 620


def test_a_text_is_the_same_however_it_was_saved():
    forms = "caf\xe9 au\nlait", "cafe\u0301\xa0au\r\nlait"
    pd.DataFrame({"note": forms}).to_parquet("notes.parquet")
    assert np.array_equal(*read_table("notes.parquet", READING).numbers)


def test_a_file_of_text_alone_is_one_column(tmp_path):
    (tmp_path / "notes.csv").write_text('note\na dry cough\n"a dry cough"\na, dry cough\n')
    numbers = read_table("notes.csv", READING).numbers
    assert len(numbers) == 3 and (numbers == numbers[0]).all()


def test_the_cache_is_private_and_holds_no_text(tmp_path):
    read_table("notes.csv", READING)
    (file,) = (tmp_path / "cache").glob("*.sqlite")
    assert not (file.stat().st_mode | file.parent.stat().st_mode) & 0o077
    assert b"cough" not in file.read_bytes()
    file.write_text("damaged" * 100)
    with pytest.raises(DksvdError, match="safe to delete"):
        read_table("notes.csv", READING)


def test_an_interrupted_encoding_goes_on_where_it_stopped(batches, monkeypatch):
    def stop_at_the_eighth(size):
        batches.append(size)
        if len(batches) == 8:
            raise KeyboardInterrupt

    monkeypatch.setattr(WordCounter, "before_batch", staticmethod(stop_at_the_eighth))
    with pytest.raises(KeyboardInterrupt):
        read_table("notes.csv", READING)
    resumed = read_table("notes.csv", READING)
    assert sum(batches) == 310
    whole = read_table("notes.csv", READING.model_copy(update={"cache": None}))
    assert np.array_equal(resumed.numbers, whole.numbers)


def test_the_coordinator_waits_for_a_site_that_is_still_encoding(tmp_path, monkeypatch):
    tables = dict.fromkeys("abc", (read_table("notes.csv", READING), None))
    go, watch, told = threading.Event(), EncodingWatch(), []
    monkeypatch.setattr(WordCounter, "before_batch", staticmethod(lambda size: go.wait(60)))
    slow = Reading(encoder="net", text="note", progress=watch)
    with Federation(tmp_path / "sites", tables) as federation, ThreadPoolExecutor() as pool:
        federation.stop("c")
        dataset = Dataset(lambda: (read_table("notes.csv", slow), None), watch=watch)
        host = Host(Folder(federation.root / "c"), dataset, compare_alone=False)
        federation.running["c"] = Daemon(host, federation.addresses["c"])
        try:
            assert federation.statuses()["c"].phase == "encoding"
            (finding,), _ = check(Folder(federation.coordinator), make_job(**TOPIC), True)
            assert finding.where == "c" and "still encoding" in finding.text
            training = pool.submit(federation.train, wait=0, tell=told.append, **TOPIC, **QUICK)
            wait_until(lambda: told)
            assert told == ["Waiting for c: it is still encoding its text or images."]
        finally:
            go.set()
        assert training.result().model.encoding.columns.encoder.column == "note"


def test_check_names_the_site_with_other_weights(tmp_path):
    write_weights(tmp_path / "other", b"other weights")
    write_weights(tmp_path / "copy")
    tables = {
        site: (read_table("notes.csv", Reading(encoder=folder, text="note")), None)
        for site, folder in {"a": "other", "b": "net", "c": "copy"}.items()
    }
    with Federation(tmp_path / "sites", tables) as federation:
        (finding,), _ = check(Folder(federation.coordinator), make_job(**TOPIC), True)
        assert finding.text.startswith("a reads column 'note'") and "b, c read" in finding.text
        with pytest.raises(DksvdError, match="the same encoder"):
            federation.train(**TOPIC)


def test_a_job_has_no_say_in_the_encoder():
    with pytest.raises(DksvdError, match="encoder"):
        make_job(encoder="a/b")
    schema, job = Schema(read_table("notes.csv", READING)), make_job(label="topic")
    for settings in {"label": "note"}, {"label": "topic", "categorical": "note"}:
        with pytest.raises(DksvdError, match="is encoded"):
            make_offer(schema, make_job(**settings))
    with pytest.raises(DksvdError, match="no column"):
        make_offer(schema, make_job(label="text[1]"))
    columns = agree({"a": (offer := make_offer(schema, job))}, job)
    with pytest.raises(DksvdError, match="an encoder that this site does not use"):
        offer.require_covers(columns.replace(encoder=columns.encoder.replace(sha256="0" * 64)))


def test_a_note_and_ordinary_columns_make_one_model(capsys, tmp_path):
    rows, new = notes(900), notes(200, seed=1)
    rows.assign(note=rows["note"].mask(rows.index % 20 == 0)).to_csv("notes.csv", index=False)
    new.to_csv("new.csv", index=False)
    job = ["--label=urgent", "--ignore=topic"]
    run(capsys, "simulate", "notes.csv", "--out=m", "--in-process", *TEXT, *job)
    # The note alone, or the age alone, would leave about a fifth wrong.
    assert run(capsys, "evaluate", "m", "new.csv")["error"] < 0.08
    run(capsys, "predict", "m", "new.csv", "--out=p.csv", "--id=note")
    written = pd.read_csv("p.csv")
    assert written["note"].equals(new["note"])
    assert (load_model("m").predict(new) == written["prediction"]).all()
    run(capsys, "report", "m", "--out=r.html")
    assert "an encoder from a folder" in (tmp_path / "r.html").read_text()
    assert str(tmp_path).encode() not in (tmp_path / "m").read_bytes()


def test_python_describes_and_evaluates_sites_with_notes():
    sites, options = [notes(seed=n) for n in range(3)], {"encoder": "net", "text": "note"}
    assert "age" in coordinator.describe(sites, label="urgent", **options).columns
    model = coordinator.simulate(sites[:2], label="urgent", ignore="topic", **options)
    assert {"note", "age"} == {*[*model.explanation.importance][:2]}
    assert coordinator.evaluate(model, {"new": sites[2]}).evaluation.error < 0.15


def test_a_model_loads_only_the_weights_that_it_was_trained_with(capsys, tmp_path):
    notes()[["note", "topic"]].to_csv("notes.csv", index=False)
    run(capsys, "fit", "notes.csv", "--out=m", "--label=topic", *TEXT)
    (tmp_path / "net").rename("moved")
    write_weights(tmp_path / "net", b"other weights")
    features._network.cache_clear()
    assert "give --encoder FOLDER" in run(capsys, "evaluate", "m", "notes.csv")
    assert "was trained with" in run(capsys, "evaluate", "m", "notes.csv", "--encoder=net")
    assert run(capsys, "evaluate", "m", "notes.csv", "--encoder=moved")["error"] < 0.05
    assert load_model("m", "moved").predict(["itch and rash", "a cough"]).tolist() == [
        "skin",
        "lung",
    ]


def test_a_model_file_cannot_cause_a_download(monkeypatch):
    rows, calls = notes(), []
    model = coordinator.simulate([(rows["note"], rows["topic"])], encoder="net", cache="cache")
    columns = model.encoding.columns
    named = columns.encoder.replace(name="a/b", revision="0" * 40)
    model.replace(encoding=model.encoding.replace(columns=columns.replace(encoder=named))).save("m")

    def snapshot_download(name, **options):
        calls.append(options["local_files_only"])
        raise FileNotFoundError

    hub = SimpleNamespace(snapshot_download=snapshot_download)
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    model = load_model("m")
    assert calls == []
    with pytest.raises(DksvdError, match="--encoder a/b to download it"):
        model.predict(["a cough"])
    assert calls == [True]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--text=note"], "--text needs --encoder"),
        (["--encoder=net"], "--encoder needs --text"),
        (["--encoder=net", "--text=absent"], "absent"),
        (["--encoder=./absent/net", "--text=note"], "neither a folder nor"),
        (["--encoder=pickled", "--text=note"], "can run code"),
    ],
)
def test_a_wrong_option_is_named(words, cause, capsys, tmp_path):
    (write_weights(tmp_path / "pickled") / "model.safetensors").rename("pickled/pytorch_model.bin")
    assert cause in run(capsys, "fit", "notes.csv", "--out=m", "--label=topic", *words)


@pytest.mark.parametrize("settings", [TOPIC, {"label": "urgent", "ignore": "topic"}])
def test_one_note_moves_each_sum_by_at_most_its_bound(settings, monkeypatch):
    rows = notes()
    rows.assign(note=rows["note"].mask(rows.index == 1)).to_csv("notes.csv", index=False)
    table = read_table("notes.csv", READING)
    table.numbers[0, 1:] *= 1e6
    assert bounded_moves(table, make_job(**SHORT | settings), monkeypatch)[Kind.MOMENTS] > 0.99
