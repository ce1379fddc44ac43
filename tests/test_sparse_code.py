import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import orthogonal_mp

from dksvd import DksvdError, SparseCoder, sparse_code
from dksvd.sparse.dictionary import Dictionary, unit_rows
from dksvd.sparse.threads import map_blocks


def problem(rows=40, features=24, atoms=70, seed=0):
    random = np.random.default_rng(seed)
    dictionary = unit_rows(random.standard_normal((atoms, features))).astype(float)
    return random.standard_normal((rows, features)), dictionary


def naive_omp(row, atoms, sparsity, order_recursive=False):
    def fitted(chosen):
        code = np.zeros(len(atoms))
        code[chosen] = np.linalg.lstsq(atoms[chosen].T, row)[0]
        return code

    chosen, code = [], np.zeros(len(atoms))
    for _ in range(sparsity):
        merit = np.abs(atoms @ (row - code @ atoms))
        if order_recursive:
            merit = [-np.linalg.norm(row - fitted([*chosen, k]) @ atoms) for k in range(len(atoms))]
        chosen.append(np.argmax(merit))
        code = fitted(chosen)
    return code


def test_matches_scikit_learn():
    x, atoms = problem(rows=1100, features=64, atoms=200)
    expected = orthogonal_mp(atoms.T, x.T, n_nonzero_coefs=8).T
    codes = sparse_code(x, atoms, 8)
    assert codes.format == "csr"
    np.testing.assert_allclose(codes.toarray(), expected, atol=1e-4)


@given(st.integers(8, 20), st.integers(5, 70), st.integers(1, 5), st.booleans(), st.integers(0, 99))
def test_matches_a_naive_oracle(features, count, sparsity, order_recursive, seed):
    x, atoms = problem(3, features, count, seed)
    codes = sparse_code(x, atoms, sparsity, order_recursive=order_recursive).toarray()
    expected = [naive_omp(row, atoms, sparsity, order_recursive) for row in x]
    np.testing.assert_allclose(codes, expected, atol=1e-3)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "given_as",
    [
        np.asfortranarray,
        lambda a: read_only(a.astype(np.float32)),
        lambda a: np.repeat(a, 2, axis=1)[:, ::2],
        lambda a: a.astype(">f8"),
        lambda a: a.astype(np.float16),
        lambda a: a.astype(np.int8),
        np.ndarray.tolist,
    ],
)
def test_any_dtype_or_layout_gives_the_same_codes(given_as):
    x, atoms = (np.rint(20 * part) for part in problem())
    expected = sparse_code(x, atoms, 5).toarray()
    np.testing.assert_allclose(sparse_code(given_as(x), given_as(atoms), 5).toarray(), expected)


@pytest.mark.parametrize("reach", [3, 30, 150])
def test_codes_follow_the_scale_of_rows_and_atoms(reach):
    x, atoms = problem()
    of_rows, of_atoms = (np.logspace(-reach, reach, len(part))[:, None] for part in (x, atoms))
    codes = sparse_code(x * of_rows, atoms * of_atoms, 5).toarray()
    np.testing.assert_allclose(
        codes / of_rows * of_atoms.T, sparse_code(x, atoms, 5).toarray(), atol=1e-4
    )


def test_duplicate_and_zero_atoms_change_no_reconstruction():
    x, atoms = problem()
    crowded = np.vstack([np.zeros((2, 24)), atoms, -3 * atoms])
    expected = sparse_code(x, atoms, 6) @ atoms
    np.testing.assert_allclose(sparse_code(x, crowded, 6) @ crowded, expected, atol=1e-4)


def test_stops_when_nothing_is_left_to_explain():
    _, atoms = problem()
    codes = sparse_code([np.zeros(24), 2 * atoms[3], atoms[5] - atoms[9]], atoms, 30)
    assert np.diff(codes.indptr).tolist() == [0, 1, 2]
    assert sparse_code(np.empty((0, 24)), atoms, 3).shape == (0, 70)


@pytest.mark.parametrize(
    ("x", "sparsity", "cause"),
    [
        (np.full((2, 24), np.nan), 3, "NaN"),
        (np.ones((2, 23)), 3, "23 features"),
        (np.ones(24), 3, "2-D"),
        (np.ones((2, 24), complex), 3, "real"),
        (np.ones((2, 24)), 71, "sparsity"),
        (np.ones((2, 24)), 0, "sparsity"),
    ],
)
def test_bad_input_is_named(x, sparsity, cause):
    with pytest.raises(DksvdError, match=cause):
        sparse_code(x, problem()[1], sparsity)


def test_memory_does_not_grow_as_rows_times_atoms(monkeypatch):
    monkeypatch.setattr("dksvd.sparse.threads.thread_count", lambda: 1)  # each holds a block
    x, atoms = problem(rows=60_000, features=8, atoms=1000)
    sparse_code(x[:2], atoms, 2)
    tracemalloc.start()
    sparse_code(x, atoms, 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * len(x) * len(atoms) / 2


def test_a_coder_keeps_its_own_atoms_for_every_batch():
    x, atoms = (part.astype(np.float32) for part in problem())
    coder = SparseCoder(atoms, order_recursive=True)
    expected = [naive_omp(row, atoms, 3, order_recursive=True) for row in x[:4]]
    atoms[:] = 0
    codes = [coder.code(batch, 3).toarray() for batch in (x[:2], x[2:4])]
    np.testing.assert_allclose(np.vstack(codes), expected, atol=1e-3)


def test_sparse_code_keeps_no_memory(monkeypatch):
    monkeypatch.setattr("dksvd.sparse.threads.thread_count", lambda: 1)  # others let go later
    x, atoms = problem(atoms=1000)
    tracemalloc.start()
    sparse_code(x, atoms, 2)
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < atoms.nbytes


def test_a_failure_in_any_block_is_raised():
    x, atoms = problem(rows=9000)
    for row in 0, 4000, 8999:
        with pytest.raises(DksvdError, match="NaN"):
            sparse_code(np.where(np.arange(9000)[:, None] == row, np.nan, x), atoms, 3)


def test_any_thread_can_limit_blas_and_any_other_restore_it():
    script = """if True:
    import numpy, threadpoolctl
    from concurrent.futures import ThreadPoolExecutor
    from dksvd.sparse.threads import serial_blas
    def show():
        print(max(pool["num_threads"] for pool in threadpoolctl.threadpool_info()))
    threadpoolctl.threadpool_limits(2)  # which puts the main thread in control
    other, limit = ThreadPoolExecutor(1), serial_blas()
    other.submit(limit.__enter__).result()
    show()
    limit.__exit__(None, None, None)
    show()
    other.submit(threadpoolctl.threadpool_limits, 3).result()
    show()"""
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"1", b"2", b"3"]


def test_work_that_spreads_work_of_its_own_does_not_wait_for_a_busy_thread():
    def inner(outer):
        threads = map_blocks(lambda _: threading.get_ident(), 50, 1)
        return outer.start, set(threads) == {threading.get_ident()}

    assert map_blocks(inner, 20, 1) == [(start, True) for start in range(20)]


def test_callers_on_several_threads_do_not_disturb_each_other():
    x, atoms = problem(rows=2000)
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(lambda _: sparse_code(x, atoms, 5).toarray(), range(8))
    assert all(np.array_equal(first, other) for other in others)


def test_groups_give_the_codes_and_gradients_of_separate_dictionaries():
    x, atoms = (part.astype(np.float32) for part in problem())
    grouped, own = Dictionary(atoms, np.array([37, 0, 33])), np.arange(len(x)) % 2 * 2
    codes, weight = grouped.code(x, 4), np.linspace(-1, 1, 3 * len(x)).reshape(-1, 3)
    pull = grouped.gradient(x, codes, weight)
    for group, part in (0, slice(0, 37)), (2, slice(37, 70)):
        alone = sparse_code(x, atoms[part], 4).toarray()
        residual = x - alone @ atoms[part]
        np.testing.assert_allclose(codes.residual[:, group], (residual**2).sum(1), rtol=1e-3)
        np.testing.assert_allclose(pull[part], alone.T @ (weight[:, [group]] * residual), atol=1e-3)
        pairs = np.column_stack([np.arange(len(x)), np.full(len(x), group)])
        np.testing.assert_allclose(grouped.residuals(x, codes, pairs), residual, atol=1e-3)
    np.testing.assert_array_equal(grouped.squared_residuals(x, 4), codes.residual)
    np.testing.assert_array_equal(
        grouped.code_own(x, own, 4).index[:, 0], codes.index[np.arange(len(x)), own]
    )
