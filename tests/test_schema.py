"""Outside the noisy sums, a reply depends only on the job, the policy and the schema."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.daemons import Federation
from coordinator.conductor import join_command
from coordinator.journal import Journal
from coordinator.polling import ask_all
from dksvd.files.frames import as_table
from dksvd.methods import make_job
from dksvd.pki.folder import Folder

COLUMNS = ["name", "patient", "code", "ward", "age", "outcome"]
VALUES = ["P7", "P8", "P900", "7", "900", "C3", "C900", "east", "attic", "ill", "well", "kuru"]


def clinic(first, wards, outcomes, rows):
    """The values and their counts differ with the arguments, and the schema does not."""
    number = np.arange(rows)
    frame = pd.DataFrame(
        {
            "name": [f"P{first + n}" for n in number],
            "patient": first + number % (rows // 2),
            "code": [f"C{first + n % (21 + first % 40)}" for n in number],
            "ward": np.resize(wards, rows),
            "age": np.random.default_rng(first).random(rows),
            "outcome": np.resize(outcomes, rows),
        }
    )
    return as_table(frame, None), None


TABLES = {
    "one": clinic(0, ["east", "west"], ["ill", "well"], 300),
    "other": clinic(899, ["attic", "west", "west"], ["kuru"] + ["well"] * 399, 400),
}
columns, values = st.sampled_from(COLUMNS), st.sampled_from(VALUES)
jobs = st.fixed_dictionaries(
    {"label": columns},
    optional={
        "classes": st.lists(values, max_size=3) | st.just([f"C{n}" for n in range(25)]),
        "label_map": st.dictionaries(values, values, max_size=2),
        "categorical": st.lists(columns, max_size=2),
        "ignore": st.lists(columns, max_size=2),
        "group": columns,
        "epsilon": st.just(3),
    },
)


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    with Federation(tmp_path_factory.mktemp("sites"), TABLES, least_sites=1) as running:
        yield running


def replies(federation, policy, **job):
    for site in TABLES:
        federation.set_policy(site, least_sites=1, **policy)
    join = join_command(Journal.begin(make_job(**job), TABLES, True))
    checked = ask_all(Folder(federation.coordinator), federation.addresses, lambda s: s.Check(join))
    return [reply.report for reply in checked.values()]


@settings(max_examples=120)
@given(jobs, st.sampled_from([{}, {"labels": tuple(COLUMNS)}, {"least_protection": "none"}]))
def test_two_tables_with_one_schema_give_the_same_reply_to_any_job(federation, job, policy):
    one, other = replies(federation, policy, **job)
    assert one == other


@pytest.mark.parametrize(
    ("policy", "cause"),
    [({"approve_jobs": True}, "must approve"), ({"budget_epsilon": 1}, "budget has")],
)
def test_consent_comes_before_anything_about_the_columns(federation, policy, cause):
    for label in "name", "no such column":
        assert cause in replies(federation, policy, label=label, epsilon=3)[0].failure.text


def test_values_of_a_varied_label_can_be_picked_only_if_the_owner_lists_it(federation):
    job = {"label": "patient", "classes": "7,8"}
    assert "under `labels`" in replies(federation, {}, **job)[0].failure.text
    assert replies(federation, {"labels": ("Patient",)}, **job)[0].joined.offer.label == "patient"
    assert "does not list" in replies(federation, {"labels": ("ward",)}, **job)[0].failure.text
