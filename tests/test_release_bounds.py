"""What the noise and the accountant rest on: one row moves each release by at most its bound."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
import pytest

from coordinator.simulation import federate
from dksvd.consensus.summing import Summer
from dksvd.data.table import Texts, table_from_arrays
from dksvd.job import make_job
from dksvd.privacy.accounting import noise_multiplier
from dksvd.privacy.releases import Kind
from dksvd.storage import digest
from dksvd.training.site import Site
from tests.samples import blobs, digits

ODD_ROWS = 6  # the first of each table
COUNTERS = "step", "stage", "iteration", "spent"  # the trainer's, not the step's
SHORT = {"warmup": 2, "iterations": 3}


def with_odd_rows(x, y):
    """Huge, zero, half missing, a lone spike, mislabelled, and a copy of another row."""
    x, y = x.astype(float), y.copy()
    flat = x.reshape(len(x), -1)
    flat[0] *= 1e6
    flat[1], flat[2, ::2], flat[3], flat[3, 1] = 0, np.nan, 0, -1e3
    y[4] = (y[4] + 1) % (y.max() + 1)
    flat[5], y[5] = flat[7], y[7]
    return table_from_arrays(x, y)


def mixed_table(rows=900):
    x, y = blobs(rows, 6)
    x[:, 5] += 1e6  # a date, which takes closer histograms
    table = with_odd_rows(x, y)
    ward = Texts.of(np.array(["unique", *np.resize(["east", "west"], rows - 1)]))
    return replace(table, texts=table.texts | {"ward": ward}, order=(*table.order, "ward"))


def wide_table():
    return with_odd_rows(*blobs(300, 400))


def images():
    x, y = digits()
    return with_odd_rows(x[y < 3].reshape(-1, 8, 8), y[y < 3])


def copies_in_groups():
    """Enough rows that steps sample them, and so few distinct ones that most are copies."""
    x, y = blobs(4, 3, classes=2, seed=1)
    table = table_from_arrays(np.tile(x, (3000, 1)), np.tile(y, 3000))
    patient = Texts.of(np.arange(12_000).astype(str))
    return replace(table, texts=table.texts | {"id": patient}, order=(*table.order, "id"))


@dataclass
class Step:
    stage: object
    before: object
    after: object
    sums: list  # (release, sum)


def record_run(table, job, monkeypatch):
    """The first site's steps, in a federation of three that each hold the table."""
    federation = federate(dict.fromkeys("abc", (table, None)), job)
    first, sums, steps = federation.first, [], []

    def add(release, place, budget):
        total = yield from Summer.add(first.summer, release, place, budget)
        sums.append((release, replace(total, values=total.values.copy())))
        return total

    monkeypatch.setattr(first.summer, "add", add)
    while not first.finished:
        stage, before, earlier = first.stage, first.state, len(sums)
        federation.step()
        steps.append(Step(stage, before, first.state, sums[earlier:]))
    return steps


def replay(step, site):
    """The releases and the next state of another site that is given the same sums."""
    running, releases, answer = step.stage.step(site, step.before), [], None
    try:
        for _, total in [*step.sums, (None, None)]:
            releases.append(running.send(answer))
            answer = total and replace(total, values=total.values.copy())
    except StopIteration as end:
        return releases, end.value
    raise AssertionError(f"{step.stage.name} makes more sums without one of its rows")


def outline(release):
    return replace(release, values=release.values.shape)


CASES = {
    "refined": (mixed_table, {}),
    "refined, wide": (wide_table, {}),
    "dksvd": (mixed_table, {"method": "dksvd"}),
    "dksvd, long codes": (mixed_table, {"method": "dksvd", "sparsity": 8, "gamma": 50}),
    "ksvd": (mixed_table, {"method": "ksvd", "sparsity": 6}),
    "no labels": (lambda: table_from_arrays(blobs(300)[0], None), {"method": "ksvd"}),
    "images": (images, {}),
    "epsilon": (mixed_table, {"epsilon": 8, "classes": "0,1,2"}),
    "epsilon, images": (images, {"epsilon": 8, "classes": "0,1,2"}),
    "copies": (copies_in_groups, {"ignore": "id"}),
    "copies in groups": (copies_in_groups, {"group": "id"}),
}


@pytest.mark.parametrize("case", CASES)
def test_one_row_moves_each_release_by_at_most_its_bound(case, monkeypatch):
    make_table, settings = CASES[case]
    table, job = make_table(), make_job(**SHORT | settings)
    steps, reached = record_run(table, job, monkeypatch), defaultdict(float)
    for row in range(ODD_ROWS + 6):
        site = Site(job, table.take(np.delete(np.arange(len(table)), row)), sites=3)
        for step in steps:
            releases, after = replay(step, site)
            # All but the values, and so each message's size and the model, follows from the sums.
            counted = {name: getattr(step.after, name) for name in COUNTERS}
            assert digest(after.but(**counted)) == digest(step.after), step.stage.name
            for (whole, _), less in zip(step.sums, releases, strict=True):
                assert outline(whole) == outline(less)
                if whole.kind is not Kind.NAMES:
                    moved = np.linalg.norm(whole.values - less.values) / whole.bound
                    assert moved <= 1.002, (step.stage.name, whole.kind.name, row)
                    reached[whole.kind] = max(reached[whole.kind], moved)
    assert reached[Kind.CLASS_MEANS] > 0.9 and reached[Kind.ATOMS] > 0


@pytest.mark.parametrize("method", ["refined", "dksvd", "ksvd"])
@pytest.mark.parametrize(("make_table", "colluders"), [(mixed_table, 1), (images, 2)])
def test_the_sums_of_a_run_together_keep_to_epsilon(method, make_table, colluders, monkeypatch):
    job = make_job(method=method, epsilon=8, colluders=colluders, classes="0,1,2", **SHORT)
    sums = [pair for step in record_run(make_table(), job, monkeypatch) for pair in step.sums]
    assert {release.kind for release, total in sums if not total.noise} <= {Kind.NAMES}
    left = (3 - colluders) / 3  # of the noise's variance, once the colluders take out their own
    spent = sum((release.bound / total.noise) ** 2 for release, total in sums if total.noise) / left
    # The other half of δ is the chance that a rare name gets through.
    assert 0.5 < spent * noise_multiplier(job.epsilon, job.delta / 2) ** 2 <= 1
