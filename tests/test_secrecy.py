"""What daemons put on the wire is masked, and their noise cannot be foreseen."""

import shutil
from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest
from scipy import stats

from benchmarks.daemons import Federation, ProcessFederation
from coordinator.journal import Journal
from dksvd.methods import make_job
from site_server.links import Links
from site_server.run_store import RunStore
from tests.samples import QUICK, blobs, site_tables

FALSE_ALARM = 1e-12  # masks are drawn anew in each run of these tests


def is_uniform(content):
    """No byte is too common, which short samples can show, and all fit a flat histogram."""
    counts = np.bincount(np.frombuffer(content, np.uint8), minlength=256)
    if stats.binom.sf(counts.max() - 1, len(content), 1 / 256) < FALSE_ALARM:
        return False
    return counts.mean() < 20 or stats.chisquare(counts).pvalue > FALSE_ALARM


def partial_sums(root, monkeypatch, **settings):
    """The chunks that arrive from each site at its parent, by kind. Totals go the other way."""
    arrived, read = [], Links._read

    def tapped(self, peer, frames, outbox):
        def tap():
            for frame in frames:
                arrived.append((peer, self.site, frame))
                yield frame

        read(self, peer, tap(), outbox)

    monkeypatch.setattr(Links, "_read", tapped)
    with Federation(root, site_tables(*blobs(), 4), least_protection="none") as federation:
        tree = federation.train(**settings, topology="line").run.tree
    chunks = defaultdict(list)
    for sender, receiver, frame in arrived:
        if tree.get(sender) == receiver:
            chunks[sender, frame.kind].append(frame.chunk)
    assert {sender for sender, _ in chunks} == tree.keys()
    return chunks


@pytest.mark.parametrize("settings", [QUICK, {"iterations": 3}], ids=["dksvd", "default"])
def test_every_partial_sum_on_the_wire_is_uniform(tmp_path, monkeypatch, settings):
    chunks = partial_sums(tmp_path, monkeypatch, **settings)
    assert len({kind for _, kind in chunks}) >= 6
    for source, sent in chunks.items():
        assert is_uniform(b"".join(sent)) and all(map(is_uniform, sent)), source
        # A mask that was used twice would cancel in the difference.
        for first, second in pairwise(np.frombuffer(chunk, np.uint8) for chunk in sent):
            assert len(first) != len(second) or is_uniform((first - second).tobytes()), source


def test_sums_without_masks_are_seen_not_to_be_uniform(tmp_path, monkeypatch):
    chunks = partial_sums(tmp_path, monkeypatch, **QUICK, protection="none")
    assert not any(is_uniform(b"".join(sent)) for sent in chunks.values())


def test_a_daemon_draws_another_noise_secret_when_all_else_is_the_same(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")  # which would seed the daemons' processes
    federation = ProcessFederation(tmp_path / "sites", site_tables(*blobs(), 3))
    shutil.copytree(federation.root, tmp_path / "fresh")
    journal = Journal.begin(make_job(**QUICK), federation.addresses, True)
    monkeypatch.setattr(Journal, "begin", lambda *_: journal)
    secrets, models = [], set()
    for _ in range(2):
        with federation:
            models.add(federation.train().model.fingerprint)
        stores = [RunStore.open(federation.root / site) for site in federation.tables]
        secrets += [bytes.fromhex(store.manifest.secret) for store in stores]
        shutil.rmtree(federation.root)
        shutil.copytree(tmp_path / "fresh", federation.root)
    assert len(set(secrets)) == 6 and min(map(len, secrets)) >= 32
    assert is_uniform(b"".join(secrets)) and len(models) == 2
