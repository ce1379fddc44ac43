"""Sums over in-memory links, with real masks and noise."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import kstest

from dksvd.aggregation import fixed_point, mixing
from dksvd.aggregation.accounting import noise_multiplier
from dksvd.aggregation.aggregator import Aggregator
from dksvd.aggregation.contribution import Contribution, Kind
from dksvd.aggregation.plan import MixingPlan, tree_depth
from dksvd.aggregation.streams import content_key, secret_normals
from dksvd.audit.run import audit
from dksvd.audit.views import MESSAGES
from dksvd.base.errors import DksvdError, Refusal
from dksvd.methods import make_job
from dksvd.pipeline.topology import build_graph, make_plan
from dksvd.simulation import federation as local
from dksvd.simulation.links import deliver
from dksvd.wire.v1 import site_pb2 as pb
from tests.samples import blobs, site_tables

SHAPES = ["complete", "ring", "line", "star", "random"]


def plan_for(count, **settings):
    job = make_job(**settings)
    return make_plan(build_graph([f"s{n}" for n in range(count)], job), job), job


def aggregators_for(count, **settings):
    plan, job = plan_for(count, **settings)
    masks = local.fresh_masks(plan) if job.protected else {}
    draw = local.secrets.token_bytes  # the one that is seeded
    return [
        Aggregator(site, plan, job.safeguards, draw(32), masks.get(site)) for site in plan.sites
    ]


def add(aggregators, values, min_noise=0.0, place="0.1", budget=1.0, rows=1000, load=None):
    """Each site's result, and the vectors sent. load counts the bytes that each site sends."""
    sent, load = [], Counter() if load is None else load

    def observe(sender, receiver, exchange):
        assert receiver in aggregators[0].plan.neighbours(sender)
        sent.append(exchange.vector.copy())
        load[sender] += exchange.vector.nbytes

    adding = {
        aggregator.site: aggregator.add(
            Contribution(Kind.ATOMS, own, 1, min_noise, max_rows=rows, iterative=True),
            place,
            budget,
        )
        for aggregator, own in zip(aggregators, values, strict=True)
    }
    sums = deliver(adding, observe)
    return np.array([sums[aggregator.site].values for aggregator in aggregators]), sent


def vectors(count, size=50, seed=0):
    return np.random.default_rng(seed).uniform(-100, 100, (count, size))


@given(st.integers(1, 30), st.sampled_from(SHAPES), st.integers(0, 9))
def test_exact_gives_every_site_the_same_bits_in_few_messages(count, topology, seed):
    values = vectors(count, seed=seed)
    aggregators = aggregators_for(count, topology=topology, seed=seed)
    sums, sent = add(aggregators, values)
    assert (sums == sums[0]).all()
    np.testing.assert_allclose(sums[0], values.sum(axis=0), atol=1e-9)
    few_and_complete = count <= 5 and len(aggregators[0].plan.edges) == count * (count - 1) / 2
    assert len(sent) == (count if few_and_complete else 2) * (count - 1)


@pytest.mark.parametrize(
    ("count", "topology", "size", "hops"),
    [
        (2, "complete", 50, 1),
        (5, "complete", 50, 1),
        (6, "complete", 50, 2),
        (4, "star", 50, 2),
        (4, "complete", 9000, 2),
    ],
)
def test_a_few_linked_sites_add_a_short_vector_in_one_hop(count, topology, size, hops):
    aggregators = aggregators_for(count, topology=topology, protection="none")
    add(aggregators, vectors(count, size))
    assert {aggregator.rounds for aggregator in aggregators} == {hops}


@pytest.mark.parametrize("topology", SHAPES)
@pytest.mark.parametrize("count", [2, 3, 10, 27])
def test_a_long_vector_gives_every_site_the_same_bits_on_any_graph(count, topology):
    values = vectors(count, 33_001)
    sums, _ = add(aggregators_for(count, topology=topology), values)
    assert (sums == sums[0]).all()
    np.testing.assert_allclose(sums[0], values.sum(axis=0), atol=1e-9)


@pytest.mark.parametrize("count", [4, 10, 13, 50, 200])
def test_the_busiest_site_sends_about_two_copies_however_many_there_are(count):
    aggregators, load = aggregators_for(count, protection="none"), Counter()
    add(aggregators, vectors(count, 2**15), load=load)
    assert max(load.values()) < 2.51 * 8 * 2**15


def test_the_audit_puts_the_parts_of_a_message_together(monkeypatch):
    monkeypatch.setattr(mixing, "_MIN_PART_BYTES", 64)
    job = make_job(protection="none", warmup=2, iterations=0)
    findings = audit(site_tables(*blobs(120, 30), 12), job).verdict.findings
    (messages,) = (f for f in findings if (f.view, f.target) == (MESSAGES, "residuals"))
    assert messages.found and messages.training.cosine > 0.99999


def test_sites_on_one_machine_have_one_tree():
    job = make_job()
    graph = build_graph([f"s{n}" for n in range(10)], job)
    assert make_plan(graph, job, one_machine=True).trees == make_plan(graph, job).trees[:1]


def test_a_cut_link_leaves_the_other_trees_as_shallow():
    job = make_job()
    graph = build_graph([f"s{n}" for n in range(10)], job)
    graph.remove_edge("s0", "s1")
    assert [tree_depth(tree) for tree in make_plan(graph, job).trees] == [1] * 8


@pytest.mark.parametrize("topology", ["ring", "line", "star"])
def test_a_graph_with_no_links_to_spare_has_one_tree(topology):
    assert not plan_for(10, topology=topology)[0].more_trees


@pytest.mark.parametrize("protection", ["default", "none"])
@pytest.mark.parametrize("topology", SHAPES)
@pytest.mark.parametrize("count", [2, 4, 10, 21])
def test_gossip_meets_its_tolerance_on_the_unmasked_sum(count, topology, protection):
    values = vectors(count) / 100
    aggregators = aggregators_for(
        count, topology=topology, consensus="gossip", protection=protection
    )
    sums, _ = add(aggregators, values)
    assert np.abs(sums - values.sum(axis=0)).max() < 1e-6


def test_chebyshev_beats_plain_rounds_which_leave_sites_apart():
    settings = {"topology": "random", "consensus": "gossip", "protection": "none"}
    values, rounds = vectors(40), plan_for(40, **settings)[0].gossip
    assert rounds[-1].before
    plain, _ = add(aggregators_for(40, gossip_rounds=len(rounds), **settings), values)
    accelerated, _ = add(aggregators_for(40, **settings), values)
    assert np.ptp(plain, axis=0).max() > 1000 * np.ptp(accelerated, axis=0).max()


@pytest.mark.parametrize(("topology", "rounds"), [("ring", 5), ("line", 9), ("star", 2)])
def test_a_small_graph_takes_one_round_for_each_eigenvalue(topology, rounds):
    assert len(plan_for(10, topology=topology, consensus="gossip")[0].gossip) == rounds


def test_the_users_own_mixing_weights_are_used():
    weights = "0.667 0.333 0; 0.333 0.333 0.333; 0 0.333 0.667"
    aggregators = aggregators_for(3, topology="line", consensus="gossip", mixing_weights=weights)
    assert aggregators[0].plan.weights["s0"]["s1"] == 0.333
    np.testing.assert_allclose(add(aggregators, vectors(3))[0][2], vectors(3).sum(0), atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"topology": "s0-s1,s2-s3"}, "disconnected: no path leads from s2, s3"),
        ({"topology": "s0-s9"}, "'s0-s9' is not one pair"),
        ({"mixing_weights": "1 0; 0 1"}, "4×4"),
        ({"mixing_weights": np.full((4, 4), 0.3).tolist()}, "sums to 1"),
        ({"mixing_weights": np.eye(4).tolist()}, "never converge"),
        ({"mixing_weights": np.full((4, 4), 0.25).tolist(), "topology": "ring"}, "s0 and s2"),
    ],
)
def test_a_bad_graph_is_refused_by_name(settings, cause):
    with pytest.raises(DksvdError, match=cause):
        plan_for(4, consensus="gossip", **settings)


def test_a_site_refuses_a_plan_that_is_no_tree_of_the_graph():
    edges = [("a", "b"), ("b", "c")]
    for parents in {"a": "b", "b": "a"}, {"b": "a", "c": "a"}, {"b": "a"}:
        with pytest.raises(ValueError, match=r"tree|graph"):
            MixingPlan(sites=("a", "b", "c"), edges=edges, parents=parents)
        with pytest.raises(ValueError, match=r"tree|graph"):
            MixingPlan(
                sites=("a", "b", "c"), edges=edges, parents=dict(edges), more_trees=[parents]
            )


def test_the_default_tree_stays_shallow():
    assert [plan_for(count)[0].depth() for count in (10, 30, 200)] == [1, 2, 3]


def test_what_a_site_sends_is_uniform_and_never_repeats():
    aggregators, zeros = aggregators_for(3), np.zeros((3, 5000))
    first, again = (add(aggregators, zeros, min_noise=1)[1][0] for _ in range(2))
    assert kstest(first.view(np.uint16) / 2**16, "uniform").pvalue > 1e-9
    assert (first == again).mean() < 0.01


@pytest.mark.parametrize("consensus", ["exact", "gossip"])
def test_masks_that_do_not_cancel_are_noticed(consensus):
    aggregators = aggregators_for(3, consensus=consensus)
    aggregators[1].masks = aggregators_for(3)[1].masks
    with pytest.raises(Refusal, match="masks did not cancel"):
        add(aggregators, vectors(3))


@pytest.mark.parametrize("value", [1001, -1001, np.nan])
def test_a_value_out_of_range_is_refused_before_it_can_wrap(value):
    with pytest.raises(Refusal, match="range"):
        add(aggregators_for(3), np.full((3, 4), value))


def test_the_largest_allowed_values_do_not_wrap():
    sums, _ = add(aggregators_for(4), np.full((4, 4), 1024.0), min_noise=1e-3, rows=1024)
    np.testing.assert_allclose(sums, 4096, atol=0.1)


def anew(aggregators):
    """As in a new attempt, which knows no earlier total."""
    return [replace(aggregator) for aggregator in aggregators]


def bits_a_value(aggregators, values, **options):
    _, sent = add(aggregators, values, min_noise=1, **options)
    return round(8 * sum(vector.nbytes for vector in sent) / 6 / values.shape[1])


def test_a_long_noisy_sum_takes_sixteen_bits_a_value_and_then_what_its_totals_need():
    aggregators, values = aggregators_for(4, topology="star"), vectors(4, 20_000) / 30
    assert [bits_a_value(aggregators, values) for _ in range(3)] == [16, 8, 8]
    sums, _ = add(aggregators, values, min_noise=1)
    assert (sums[0] - values.sum(axis=0)).std() == pytest.approx((4 / 3) ** 0.5, rel=0.03)
    assert np.array_equal(sums, add(anew(aggregators), values, min_noise=1)[0])


def test_only_the_total_decides_whether_the_lanes_were_wide_enough():
    aggregators, values = aggregators_for(4, topology="star"), vectors(4, 20_000)
    values[1:3, 7] = 9e5, -9e5
    assert bits_a_value(aggregators, values, rows=10**6) == 16
    values[:, 7:9] = 3000, -3000  # each fits alone, and their overflows are of opposite signs
    assert bits_a_value(anew(aggregators), values, rows=10**6) == 16 + 32
    for _ in range(2):
        sums, _ = add(aggregators, values, min_noise=1, rows=10**6)
        np.testing.assert_allclose(sums[0], values.sum(axis=0), atol=7)
    assert bits_a_value(aggregators, values, rows=10**6) == 21


@given(st.integers(1, 16), st.integers(0, 40), st.integers(0, 99))
def test_packed_integers_add_up_or_fail_their_checksum(lanes, count, seed):
    half, random = 2 ** min(64 // lanes - 1, 50), np.random.default_rng(seed)
    total = random.choice([-half, -1, 0, 1, half - 1, half], count, p=[0.198] * 5 + [0.01])
    share = random.integers(-(2**40), 2**40, count)
    words = sum(fixed_point.pack(part.astype(float), lanes) for part in (share, total - share))
    fits = fixed_point.unpack(words, lanes, found := np.empty(count))
    assert fits == np.array_equal(found, total) == (lanes == 1 or half not in total)


@pytest.mark.parametrize("settings", [{}, {"epsilon": 3}, {"consensus": "gossip"}])
def test_the_low_bits_of_a_noisy_count_say_nothing(settings):
    aggregators = aggregators_for(2, **settings)
    sums, _ = add(aggregators, np.full((2, 5000), 3.0), min_noise=1, rows=2**30)
    np.testing.assert_allclose(sums * 2, np.rint(sums * 2), atol=1e-4)


@pytest.mark.parametrize("colluders", [1, 3])
def test_the_noise_left_after_colluders_take_out_theirs_is_the_minimum(colluders):
    sums, _ = add(aggregators_for(5, colluders=colluders), np.zeros((5, 40_000)), min_noise=2)
    assert sums[0].std() * np.sqrt((5 - colluders) / 5) == pytest.approx(2, rel=0.03)


def test_epsilon_sizes_the_noise_by_the_share_of_the_budget():
    assert noise_multiplier(1, 2e-5) == pytest.approx(3.7306, abs=1e-3)  # Balle and Wang's bound
    sums, _ = add(aggregators_for(3, epsilon=1, delta=2e-5), np.zeros((3, 40_000)), budget=0.25)
    assert sums[0].std() * np.sqrt(2 / 3) == pytest.approx(2 * 3.7306, rel=0.03)


def test_a_retry_repeats_its_noise_and_nothing_else_does(monkeypatch):
    monkeypatch.setattr(
        "dksvd.aggregation.aggregator.content_key", content_key
    )  # seeding replaces it
    aggregators, values = aggregators_for(3), vectors(3, 2000)

    def noise(aggregators, values, place="0.1"):
        return add(aggregators, values, min_noise=1, place=place)[0][0] - values.sum(axis=0)

    first = noise(aggregators, values)
    assert np.array_equal(first, noise(aggregators, values))
    others = (
        noise(aggregators, values + 1e-3),
        noise(aggregators, values, "1.1"),
        noise(aggregators_for(3), values),
    )
    assert all(abs(np.corrcoef(first, other)[0, 1]) < 0.15 for other in others)


@pytest.mark.parametrize("real", [np.float32, np.float64])
def test_secret_normals_are_normal(real):
    assert kstest(secret_normals(bytes(32), 400_001, real), "norm").pvalue > 0.001


def test_the_proto_lists_every_kind_of_release():
    assert dict(pb.Kind.items()) == {"KIND_UNSPECIFIED": 0} | {k.name: k.value for k in Kind}
