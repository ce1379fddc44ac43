"""Sparse coding and dictionary learning, beside SPAMS, dictlearn and scikit-learn."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from multiprocessing import get_context
from types import ModuleType
from typing import Any
from unittest.mock import patch

import numpy as np
from threadpoolctl import threadpool_info

from benchmarks import datasets
from benchmarks.measuring import Rows, Setup, median_seconds, timed
from dksvd import KSVD, sparse_code
from dksvd.sparse.dictionary import unit_rows
from dksvd.sparse.threads import thread_count

_SIZES = [
    (64, 256, 4, 200_000),
    (256, 500, 10, 60_000),
    (784, 2000, 20, 12_000),
    (1024, 4096, 32, 6000),
    (256, 500, 10, 300),
]
_PROCESSES, _PROBE = 10, (256, 500, 10, 5000)
_MIN_SAMPLE = 300  # rows


def _problem(features: int, atoms: int, rows: int) -> tuple[np.ndarray, ...]:
    random = np.random.default_rng(0)
    return tuple(unit_rows(random.standard_normal((n, features))) for n in (rows, atoms))


def _spams_at_its_best() -> ModuleType:
    """SPAMS's wheel has an old OpenBLAS, which gives newer processors its slowest kernels."""
    (own, *_) = (pool for pool in threadpool_info() if "architecture" in pool)
    with patch.dict(os.environ, OPENBLAS_CORETYPE=own["architecture"]):
        return import_module("spams")


def _omp(spams: ModuleType, x: np.ndarray, atoms: np.ndarray, sparsity: int) -> Callable[[], Any]:
    return partial(spams.omp, x.T, atoms.T, L=sparsity, numThreads=thread_count())


def _omp_seconds(at_its_best: bool, features: int, atoms: int, sparsity: int, rows: int) -> float:
    spams = _spams_at_its_best() if at_its_best else import_module("spams")
    coder = _omp(spams, *_problem(features, atoms, rows), sparsity)
    return median_seconds(coder, repeats=3)[0]


@contextmanager
def _fastest_process(at_its_best: bool) -> Iterator[ProcessPoolExecutor]:
    """In about half of all processes SPAMS runs at half its speed, for as long as they live."""
    with ExitStack() as stack:
        spawn = partial(ProcessPoolExecutor, 1, get_context("spawn"))
        processes = [stack.enter_context(spawn()) for _ in range(_PROCESSES)]
        probe = _omp_seconds, at_its_best, *_PROBE
        yield min(processes, key=lambda process: process.submit(*probe).result())


def _listed(table: Callable[[Setup], Rows], setup: Setup) -> list[Sequence[object]]:
    return list(table(setup))


def _beside_spams(table: Callable[[Setup], Rows], setup: Setup) -> Rows:
    with _fastest_process(at_its_best=True) as process:
        yield from process.submit(_listed, table, setup).result()


def coding(setup: Setup) -> Rows:
    return _beside_spams(_coding, setup)


def learning(setup: Setup) -> Rows:
    return _beside_spams(_learning, setup)


def _extrapolated(code: Callable[[np.ndarray], object], x: np.ndarray) -> float:
    """The seconds for all rows, from a sample. The Gram matrix and other set-up count once."""
    few = min(len(x), max(_MIN_SAMPLE, len(x) // 30))
    set_up, sample = median_seconds(partial(code, x[:2]), partial(code, x[:few]), repeats=1)
    return set_up + (sample - set_up) * len(x) / few


def _coding(_: Setup) -> Rows:
    import dictlearn
    from sklearn.decomposition import sparse_encode

    spams = _spams_at_its_best()
    yield (
        *("features, atoms, sparsity", "rows", "ours", "one matrix product"),
        *("SPAMS as installed", "SPAMS at its best", "dictlearn", "scikit-learn"),
    )
    with _fastest_process(at_its_best=False) as process:
        installed = [process.submit(_omp_seconds, False, *size).result() for size in _SIZES]
    for (features, count, sparsity, rows), plain in zip(_SIZES, installed, strict=True):
        x, atoms = _problem(features, count, rows)
        rivals = partial(sparse_code, x, atoms, sparsity), _omp(spams, x, atoms, sparsity)
        ours, best = median_seconds(*rivals, repeats=9)
        products = np.empty((rows, count), np.float32)
        (floor,) = median_seconds(partial(np.matmul, x, atoms.T, out=products), repeats=3)
        settings = {"dictionary": atoms, "algorithm": "omp", "n_nonzero_coefs": sparsity}
        others = dictlearn.sparse_encode, sparse_encode
        peers = [plain, best, *(_extrapolated(partial(one, **settings), x) for one in others)]
        yield (
            *(f"{features}, {count}, {sparsity}", f"{rows:,}"),
            *(_microseconds(seconds / rows) for seconds in (ours, floor)),
            *(f"{_microseconds(seconds / rows)}, {seconds / ours:.1f}×" for seconds in peers),
        )


def _microseconds(seconds: float) -> str:
    return f"{1e6 * seconds:.3g} µs" if seconds < 1e-3 else f"{1e6 * seconds:,.0f} µs"


def _patches() -> np.ndarray:
    """8×8 grey patches less their means, from scikit-learn's two sample photographs."""
    from sklearn.datasets import load_sample_images
    from sklearn.feature_extraction.image import extract_patches_2d

    greys = [photo.mean(axis=2) for photo in load_sample_images().images]
    cuts = [extract_patches_2d(grey, (8, 8), max_patches=55_000, random_state=0) for grey in greys]
    patches = np.random.default_rng(0).permutation(np.concatenate(cuts).reshape(-1, 64))
    return patches - patches.mean(axis=1, keepdims=True)


def _residual(rows: np.ndarray, atoms: np.ndarray, sparsity: int) -> float:
    """Both dictionaries are scored by SPAMS's own selection rule."""
    codes = sparse_code(rows, atoms, sparsity, order_recursive=True)
    return float(((rows - codes @ atoms) ** 2).sum(axis=1).mean())


def _learning(setup: Setup) -> Rows:
    spams = _spams_at_its_best()
    yield (
        "data, atoms, sparsity",
        "SPAMS batches",
        "its residual",
        "its time",
        "our iterations",
        "our residual",
        "our time",
        "SPAMS / ours",
    )
    for name, x, atoms, sparsity in [
        ("MNIST-256", datasets.mnist256(setup.data).x_train, 500, 10),
        ("8×8 patches", _patches(), 256, 4),
    ]:
        held, x = np.split(unit_rows(x), [5000])
        online = partial(spams.trainDL, x.T, K=atoms, mode=3, lambda1=sparsity, verbose=False)
        KSVD(max_iter=1).fit(held)
        for batches in 100, 300, 1000:
            theirs, learned = timed(partial(online, iter=batches, numThreads=thread_count()))
            goal = _residual(held, learned.T, sparsity)
            for iterations in 10, 15, 20, 30, 45, 70, 100, 150:
                learner = KSVD(atoms, n_nonzero_coefs=sparsity, max_iter=iterations)
                ours = timed(partial(learner.fit, x))[0]
                if (reached := _residual(held, learner.components_, sparsity)) <= goal:
                    break
            ratio = f"{theirs / ours:.1f}×" if reached <= goal else "not reached"
            yield (
                *(f"{name}, {atoms}, {sparsity}", batches, f"{goal:.4f}", f"{theirs:.2f} s"),
                *(iterations, f"{reached:.4f}", f"{ours:.2f} s", ratio),
            )
