"""Small data that tests make for themselves."""

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits

from dksvd.data.table import table_from_arrays
from dksvd.files.frames import as_table

QUICK = {"method": "dksvd", "atoms": 30, "sparsity": 3, "warmup": 2, "iterations": 4}


def as_options(settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def digits():
    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))
    return x[order].astype(np.float32), y[order]


def blobs(rows=600, features=12, classes=3, seed=0):
    random = np.random.default_rng(seed)
    y = random.integers(classes, size=rows)
    centers = 2 * np.random.default_rng(99).standard_normal((classes, features))
    return centers[y] + random.standard_normal((rows, features)), y


def stripes(rows, shape=(12, 12, 1), seed=0):
    """The class is the stripes' direction. Period and phase vary, which defeats raw pixels."""
    random = np.random.default_rng(seed)
    y = np.arange(rows) // 3 % 3
    down, across = np.indices(shape[:2])
    along = np.stack([down, across, 0.7 * (down + across)])[y]
    waves = np.sin(
        along * random.uniform(0.6, 2, (rows, 1, 1)) + random.uniform(0, 7, (rows, 1, 1))
    )
    return waves[..., None] + 0.3 * random.standard_normal((rows, *shape)), y


def clinic(seed, rows=200):
    random = np.random.default_rng(seed)
    ill, smoker = random.random((2, rows)) < 0.5
    return pd.DataFrame(
        {
            "Age": 50 + 20 * ill + 5 * random.standard_normal(rows),
            "Smoker": np.where(smoker, "Yes", "No"),
            "Dose": random.random(rows),
            "Outcome": np.where(ill, "Malignant", "Benign"),
        }
    )


def sites_of(frames):
    return {f"s{n}": (as_table(frame, None), None) for n, frame in enumerate(frames)}


def split(x, y, sites):
    """What coordinator.simulate takes."""
    return [(x[site::sites], y[site::sites]) for site in range(sites)]


def site_tables(x, y, sites):
    """What LocalFederation takes."""
    return {f"s{n}": (table_from_arrays(*rows), None) for n, rows in enumerate(split(x, y, sites))}
