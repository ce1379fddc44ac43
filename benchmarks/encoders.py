"""Text and photographs through pretrained encoders. It needs the extra, and sentence-transformers.

The data folder holds banking77/{train,test}.csv and pacs/DOMAIN/CLASS/*.
"""

import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.svm import SVC

from benchmarks.measuring import Rows, Setup, timed
from dksvd.data.table import Table
from dksvd.encoders.cache import open_cache
from dksvd.encoders.encoding import Pretrained, encode
from dksvd.encoders.weights import chosen_weights
from dksvd.files.reading import make_reading
from dksvd.files.tables import read_table
from dksvd.methods import make_job
from dksvd.simulation.federation import LocalFederation, fit
from dksvd_cli.cluster import local_daemons
from dksvd_cli.site_files import divide

MINILM, MPNET = (f"sentence-transformers/all-{name}" for name in ("MiniLM-L6-v2", "mpnet-base-v2"))
DINO = "facebook/dinov2-small"
_FOLDS, _PRIVATE_RUNS, _TURNS = 5, 3, 2
_TIMED_TEXTS, _TIMED_IMAGES, _LIBRARY_BATCH = 1000, 32, 32
_FEDAVG_ROUNDS, _LOCAL_STEPS, _FEDAVG_RATE = 100, 5, 10.0


def _labels(table: Table, column: str) -> np.ndarray:
    return np.array(table.texts[column].values)[table.texts[column].codes]


def _accuracy(model: Any, table: Table, column: str) -> float:
    return float((model.predict(table) == _labels(table, column)).mean())


def intents(setup: Setup) -> Rows:
    """Five daemons, each of which holds a few shards of the rows sorted by label."""
    yield "encoder", "default", "`--test-share 0`", "`--epsilon 3`", "pooled RBF SVM"
    for name in MINILM, MPNET:
        reading = make_reading(encoder=name, text="text")
        rows, test = (
            read_table(setup.data / f"banking77/{p}.csv", reading) for p in ("train", "test")
        )
        labels = _labels(rows, "category")
        private = {"epsilon": 3, "classes": sorted({*labels})}
        cells = [name.partition("/")[2]]
        with local_daemons(divide(rows, None, make_job(label="category"), 5, "shards")) as sites:
            for job, runs in ({}, 1), ({"test_share": 0}, 1), (private, _PRIVATE_RUNS):
                models = (sites.train(label="category", **job) for _ in range(runs))
                cells.append(f"{np.mean([_accuracy(m, test, 'category') for m in models]):.1%}")
        svm = SVC(C=10).fit(rows.numbers, labels)
        yield *cells, f"{svm.score(test.numbers, _labels(test, 'category')):.1%}"


def _fedavg(sites: Sequence[Table], classes: np.ndarray, x: np.ndarray) -> np.ndarray:
    """A softmax head. In each round every site takes gradient steps, and the heads are averaged."""
    data = [(np.c_[t.numbers, np.ones(len(t))], _labels(t, "y")[:, None] == classes) for t in sites]
    head = np.zeros((x.shape[1] + 1, len(classes)))
    for _ in range(_FEDAVG_ROUNDS):
        heads = [head.copy() for _ in data]
        for own, (rows, wanted) in zip(heads, data, strict=True):
            for _ in range(_LOCAL_STEPS):
                own -= _FEDAVG_RATE * rows.T @ (softmax(rows @ own, axis=1) - wanted) / len(rows)
        head = np.average(heads, axis=0, weights=[*map(len, sites)])
    return classes[(x @ head[:-1] + head[-1]).argmax(axis=1)]


def photographs(setup: Setup) -> Rows:
    """A domain at each site. Each image is scored once, by cross-validation within every domain."""
    folders = sorted(path for path in (setup.data / "pacs").iterdir() if path.is_dir())
    encoded, resized = (
        [read_table(folder, make_reading(encoder=name)) for folder in folders]
        for name in (DINO, None)
    )
    folds = StratifiedKFold(_FOLDS, shuffle=True, random_state=0)
    scores: dict[str, list[float]] = {}
    for parts in zip(*(folds.split(t.numbers, _labels(t, "y")) for t in encoded), strict=True):
        sites, tests, small, small_tests = (
            [table.take(part[side]) for table, part in zip(tables, parts, strict=True)]
            for tables in (encoded, resized)
            for side in (0, 1)
        )

        def federated(tables: list[Table], on: list[Table], **job: Any) -> float:
            named = {folder.name: (own, None) for folder, own in zip(folders, tables, strict=True)}
            model = LocalFederation(named, make_job(**job)).run()
            return float(np.mean([_accuracy(model, test, "y") for test in on]))

        x, x_test = (np.vstack([t.numbers for t in tables]) for tables in (sites, tests))
        y, y_test = (np.hstack([_labels(t, "y") for t in tables]) for tables in (sites, tests))
        alone = [fit(site, make_job(protection="none", test_share=0)) for site in sites]
        found = {
            "federated, default": federated(sites, tests),
            "federated, `--test-share 0`": federated(sites, tests, test_share=0),
            "a site alone, on all domains": np.mean(
                [_accuracy(m, t, "y") for m in alone for t in tests]
            ),
            "a site alone, on its own domain": np.mean(
                [_accuracy(m, t, "y") for m, t in zip(alone, tests, strict=True)]
            ),
            "FedAvg with a linear head": np.mean(_fedavg(sites, np.unique(y), x_test) == y_test),
            "federated, without an encoder": federated(small, small_tests, test_share=0),
        }
        for name, peer in (
            ("logistic regression", LogisticRegression(max_iter=500)),
            ("RBF SVM", SVC()),
        ):
            tuned = GridSearchCV(peer, {"C": [1, 10, 100]}, cv=3).fit(x, y)
            found[f"pooled {name}"] = tuned.score(x_test, y_test)
        for name, score in found.items():
            scores.setdefault(name, []).append(float(score))
    yield "model", "accuracy"
    yield from ((name, f"{np.mean(own):.1%}") for name, own in scores.items())


def _least_seconds(*works: Callable[[], object]) -> np.ndarray:
    """Of processor time. The rivals take turns."""

    def turn(work: Callable[[], object]) -> float:
        began = time.process_time()
        work()
        return time.process_time() - began

    return np.min([[*map(turn, works)] for _ in range(_TURNS)], axis=0)


def encoding(setup: Setup) -> Rows:
    """Ours includes hashing and filling the cache. Neither side's time includes loading."""
    import torch
    import transformers
    from sentence_transformers import SentenceTransformer

    table = setup.data / "banking77/train.csv"
    texts = pd.read_csv(table)["text"].sample(_TIMED_TEXTS, random_state=0).tolist()
    folder = setup.data / "pacs/photo"
    paths = sorted(folder.glob("*/*"))[:_TIMED_IMAGES]
    sentences = SentenceTransformer(MINILM)
    processor = transformers.AutoImageProcessor.from_pretrained(DINO)
    dino = transformers.AutoModel.from_pretrained(DINO)

    def pictures() -> None:
        with torch.inference_mode():
            dino(**processor([Image.open(p).convert("RGB") for p in paths], return_tensors="pt"))

    yield "encoder", "items a second", "the library's call", "reading again from the cache"
    for name, kind, items, peer, source in (
        (MINILM, "text", texts, lambda: sentences.encode(texts, batch_size=_LIBRARY_BATCH), table),
        (DINO, "image", paths, pictures, folder),
    ):
        reading = make_reading(encoder=name, text="text" if kind == "text" else None)
        network = Pretrained(chosen_weights(name, None), kind)

        def ours(network: Pretrained = network, items: Any = items) -> None:
            with tempfile.TemporaryDirectory() as own, open_cache(Path(own), "timed") as cache:
                encode(items, network, cache)

        rates = len(items) / _least_seconds(ours, peer)
        read_table(source, reading)
        seconds, read = timed(partial(read_table, source, reading))
        yield (
            name.partition("/")[2],
            *(f"{rate:,.1f}" for rate in rates),
            f"{len(read):,} in {seconds:.2f} s",
        )
