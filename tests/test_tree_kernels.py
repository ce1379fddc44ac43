"""The trees' kernels work on blocks of rows. Here naive code, row by row, is their oracle."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dksvd.methods.tabular.histograms import sum_by_bin, sum_by_leaf
from dksvd.models.trees import BLOCK_ROWS, BinnedColumn, Bins, add_changes, add_trees

ROWS = st.sampled_from([0, 1, BLOCK_ROWS, 2 * BLOCK_ROWS + 3])
SEEDS, COLUMNS, BINS, DEPTH = st.integers(0, 99), 4, 20, 3
NODES = 2**DEPTH - 1


def forest(random, rows, trees):
    bins = random.integers(0, BINS, (rows, COLUMNS), np.uint16)
    columns = random.integers(0, COLUMNS, (trees, NODES), np.int32)
    return bins, columns, random.integers(0, 256, (trees, NODES, 3), np.uint8)


def node_of(row, columns, right, levels):
    node = 0
    for _ in range(levels):
        node = 2 * node + 1 + int(np.unpackbits(right[node], bitorder="little")[row[columns[node]]])
    return node


@given(ROWS, st.integers(0, 40), SEEDS)
def test_a_value_on_an_edge_is_in_the_bin_below_and_a_gap_in_the_missing_bin(rows, count, seed):
    random = np.random.default_rng(seed)
    edges, places = np.arange(count) / 2, random.integers(0, 7, rows)
    values = random.choice([-np.inf, np.inf, np.nan, *np.arange(-1, 2 * count) / 4], rows)
    features = np.column_stack(
        [np.where(places[:, None] < 6, np.eye(7)[places, :6], np.nan), values]
    )
    columns = (
        BinnedColumn(source=6, edges=edges, missing_bin=1),
        BinnedColumn(source=0, categories=6),
    )
    found = Bins(input_count=7, columns=columns).apply(features)
    assert found[:, 0].tolist() == [1 + (edges < value).sum() for value in values]
    assert found[:, 1].tolist() == [(1 + place) % 7 for place in places]


def test_a_row_of_several_categories_still_gets_a_bin_that_exists():
    bins = Bins(input_count=3, columns=[BinnedColumn(source=0, categories=3)])
    assert bins.apply(np.ones((1, 3))) < bins.sizes


@given(ROWS, SEEDS)
def test_a_score_is_the_sum_of_the_leaves_that_its_row_reaches(rows, seed):
    random = np.random.default_rng(seed)
    bins, columns, right = forest(random, rows, 5)
    leaves = random.standard_normal((5, NODES + 1, 2), np.float32)
    add_trees(bins, columns, right, leaves, scores := np.zeros((rows, 2)))
    for row, found in zip(bins, scores, strict=True):
        reached = [node_of(row, *tree, DEPTH) - NODES for tree in zip(columns, right, strict=True)]
        np.testing.assert_allclose(found, leaves[range(5), reached].sum(axis=0, dtype=float))


@given(ROWS, SEEDS)
def test_a_change_is_what_scoring_the_changed_row_again_would_give(rows, seed):
    random = np.random.default_rng(seed)
    bins, *splits = forest(random, rows, 5)
    trees = *splits, random.standard_normal((5, NODES + 1, 2), np.float32)
    typical, spans = random.integers(0, BINS, COLUMNS, np.uint16), np.array([0, 2, 2, 3])
    add_changes(bins, typical, spans, *trees, found := np.zeros((rows, 4, 2)))
    add_trees(bins, *trees, usual := np.zeros((rows, 2)))
    for span in range(4):
        add_trees(np.where(spans == span, typical, bins), *trees, changed := np.zeros((rows, 2)))
        np.testing.assert_allclose(found[:, span], changed - usual, atol=1e-9)


@given(ROWS, SEEDS)
def test_each_row_counts_once_at_each_level_and_once_in_a_leaf(rows, seed):
    random = np.random.default_rng(seed)
    bins, columns, right = forest(random, rows, DEPTH + 1)
    values, places = random.standard_normal((rows, 6)), random.integers(0, 6, (DEPTH, 4))
    searched, cells = np.array([1, 3]), np.arange(2 * BINS).reshape(2, BINS) // 4
    by_bin, by_leaf = np.zeros((NODES, BINS // 2, 4)), np.zeros((NODES + 1, 7))
    for row, own in zip(bins, values, strict=True):
        for level in range(DEPTH):
            node = node_of(row, columns[level], right[level], level)
            by_bin[node, cells[[0, 1], row[searched]]] += own[places[level]]
        by_leaf[node_of(row, columns[DEPTH], right[DEPTH], DEPTH) - NODES] += [*own, 1]

    sum_by_bin(bins, columns, right, searched, cells, values, places, found := 0 * by_bin)
    np.testing.assert_allclose(found, by_bin)
    np.testing.assert_allclose(sum_by_leaf(bins, columns, right, values)[1], by_leaf)
