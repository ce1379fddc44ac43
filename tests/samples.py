"""Small data that tests make for themselves."""

import numpy as np
from sklearn.datasets import load_digits

from dksvd.data.table import table_from_arrays

QUICK = {"method": "dksvd", "atoms": 30, "sparsity": 3, "warmup": 2, "iterations": 4}


def digits():
    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))
    return x[order].astype(np.float32), y[order]


def blobs(rows=600, features=12, classes=3, seed=0):
    random = np.random.default_rng(seed)
    y = random.integers(classes, size=rows)
    centers = 2 * np.random.default_rng(99).standard_normal((classes, features))
    return centers[y] + random.standard_normal((rows, features)), y


def site_tables(x, y, sites):
    """What coordinator.simulation.federate takes."""
    return {
        f"s{number}": (table_from_arrays(x[number::sites], y[number::sites]), None)
        for number in range(sites)
    }
