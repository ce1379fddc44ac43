"""Sparse coding and dictionary learning, beside SPAMS, dictlearn and scikit-learn."""

import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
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
_PROCESSES = 8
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


def _as_installed(features: int, atoms: int, sparsity: int, rows: int) -> list[float]:
    coder = _omp(import_module("spams"), *_problem(features, atoms, rows), sparsity)
    return median_seconds(coder, repeats=1)


def _at_its_best(features: int, atoms: int, sparsity: int, rows: int) -> list[float]:
    """SPAMS's time, and then ours."""
    problem = *_problem(features, atoms, rows), sparsity
    rivals = _omp(_spams_at_its_best(), *problem), partial(sparse_code, *problem)
    return median_seconds(*rivals, repeats=3)


def _luckiest(measure: Callable[..., list[float]], size: tuple[int, ...]) -> list[float]:
    """In about half of all processes SPAMS runs at half its speed, so its best one counts."""
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        return min(fresh.submit(measure, *size).result() for _ in range(_PROCESSES))


def _extrapolated(code: Callable[[np.ndarray], object], x: np.ndarray) -> float:
    """The seconds for all rows, from a sample. The Gram matrix and other set-up count once."""
    few = min(len(x), max(_MIN_SAMPLE, len(x) // 30))
    set_up, sample = median_seconds(partial(code, x[:2]), partial(code, x[:few]), repeats=1)
    return set_up + (sample - set_up) * len(x) / few


def coding(_: Setup) -> Rows:
    import dictlearn
    from sklearn.decomposition import sparse_encode

    yield (
        *("features, atoms, sparsity", "rows", "ours", "one matrix product"),
        *("SPAMS as installed", "SPAMS at its best", "dictlearn", "scikit-learn"),
    )
    for size in _SIZES:
        features, count, sparsity, rows = size
        (plain,), (best, ours) = _luckiest(_as_installed, size), _luckiest(_at_its_best, size)
        x, atoms = _problem(features, count, rows)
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


def learning(setup: Setup) -> Rows:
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
