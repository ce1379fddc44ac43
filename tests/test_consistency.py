"""A miscoded site never gives a clean-looking result, and a sound federation raises no alarm."""

import numpy as np
import pandas as pd
import pytest

from dksvd.data.partition import partition
from dksvd.methods import make_job
from dksvd.simulation.federation import LocalFederation
from tests.samples import digits, sites_of


def hospital(seed, rows=300):
    random = np.random.default_rng(seed)
    ill = random.random(rows) < 0.4
    return pd.DataFrame(
        {
            "age": random.normal(55 + 8 * ill, 10).round(),
            "creatinine": random.lognormal(0.3 * ill, 0.25).round(2),
            "outcome": ill.astype(int),
        }
    )


def compared(frames, label="outcome", **settings):
    """The notices of each site that got any, and the run's warnings."""
    told, job = {}, make_job(label=label, **settings)
    federation = LocalFederation(
        sites_of(frames), job, lambda site, text: told.update({site: text})
    )
    while federation.first.stage.name != "comparing sites":
        federation.step()
    told.clear()
    federation.step()
    return told, [note for note in federation.first.state.notes if note.startswith("Warning")]


MISCODINGS = {
    "larger unit": ("creatinine", lambda column: column * 88),
    "smaller unit": ("creatinine", lambda column: column / 88),
    "sentinel": ("age", lambda column: column.mask(column.index % 10 == 0, -999)),
    "zero for missing": ("age", lambda column: column.mask(column.index % 5 == 0, 0)),
    "swapped": ("outcome", lambda column: 1 - column),
}


@pytest.mark.parametrize("sites", [3, 5])
@pytest.mark.parametrize("miscoding", MISCODINGS)
def test_the_owner_is_told_and_the_notes_name_the_column(miscoding, sites):
    (name, change), frames = MISCODINGS[miscoding], [hospital(seed) for seed in range(sites)]
    frames[2][name] = change(frames[2][name])
    told, (warning,) = compared(frames)
    assert list(told) == ["s2"] and repr(name) in told["s2"] and repr(name) in warning


def test_half_of_the_sites_in_another_unit_are_noticed():
    frames = [hospital(seed) for seed in range(4)]
    for frame in frames[2:]:
        frame["creatinine"] *= 88
    assert "'creatinine'" in compared(frames)[1][0]


def test_under_epsilon_the_owner_is_still_told():
    frames = [hospital(seed, 6000) for seed in range(3)]
    frames[2]["creatinine"] *= 88
    assert "'creatinine'" in compared(frames, epsilon=8)[0]["s2"]


def test_the_noise_of_epsilon_raises_no_alarm():
    frames = [hospital(seed, 300).assign(smoker=np.arange(300) % 2) for seed in range(3)]
    told, _ = compared(frames, epsilon=3, classes="0,1")
    assert not any("unlike" in notice for notice in told.values())


@pytest.mark.parametrize("rows", [25, 100, 2000])
def test_sound_sites_raise_no_alarm(rows):
    for first in range(0, 40, 4):
        assert compared([hospital(first + site, rows) for site in range(4)]) == ({}, [])


@pytest.mark.parametrize(("factor", "scheme"), [(1, "shards"), (1, "dirichlet"), (255, "iid")])
def test_a_signal_is_judged_by_its_scale_whatever_classes_a_site_has(factor, scheme):
    x, y = digits()
    frames = [pd.DataFrame(x[p]).add_prefix("p").assign(y=y[p]) for p in partition(y, 5, scheme, 0)]
    frames[2] = (frames[2].drop(columns="y") / factor).assign(y=frames[2]["y"])
    told, warnings = compared(frames, "y")
    assert (list(told), len(warnings)) == ((["s2"], 1) if factor > 1 else ([], 0))
