"""Whole jobs: the paper's beside dictlearn, images, privacy budgets, and prediction."""

from functools import partial

import numpy as np

from benchmarks import datasets
from benchmarks.measuring import (
    PAPER_JOB,
    Rows,
    Setup,
    daemons,
    error,
    median_seconds,
    seconds,
    timed,
)
from coordinator import simulate
from dksvd import DKSVDClassifier, RefinedClassifier
from dksvd.pipeline.model import Model
from dksvd.pipeline.warm_up import warm_up
from dksvd.sparse.dictionary import unit_rows

_SEEDS = range(3)


def paper(setup: Setup) -> Rows:
    from dictlearn.classification import DDLClassifier

    data = datasets.paper(setup.data)
    unit = data._replace(x_train=unit_rows(data.x_train), x_test=unit_rows(data.x_test))
    settings = {"n_nonzero_coefs": 10, "max_iter": 50, "random_state": 0}
    rival = DDLClassifier(500, alpha=0.83, init_method="trained", init_iter=10, **settings)
    DDLClassifier(20, n_nonzero_coefs=2, max_iter=1).fit(unit.x_train[:99], unit.y_train[:99])
    theirs = timed(partial(rival.fit, unit.x_train, unit.y_train))[0]
    yield "the paper's job", "time", "test error", "exchanges", "sent", "dictlearn / ours"
    yield "dictlearn `DDLClassifier`", f"{theirs:.1f} s", f"{error(rival, unit):.2%}", "", "", ""

    warm_up()
    fits = [DKSVDClassifier(500, warmup=10, **settings | {"random_state": s}) for s in _SEEDS]
    ours = np.mean([timed(partial(one.fit, data.x_train, data.y_train))[0] for one in fits])
    wrong = np.mean([error(one, data) for one in fits])
    yield "`DKSVDClassifier.fit`", f"{ours:.1f} s", f"{wrong:.2%}", "", "", f"{theirs / ours:.1f}×"

    with daemons(data) as run:
        models = [run(**PAPER_JOB, seed=seed) for seed in _SEEDS]
    ours, wrong = np.mean([(seconds(model), error(model, data)) for model in models], axis=0)
    record = models[0].run
    assert record is not None
    costs = record.rounds, f"{record.bytes_sent / 1e6:,.0f} MB"
    yield "ten daemons", f"{ours:.1f} s", f"{wrong:.2%}", *costs, f"{theirs / ours:.1f}×"


def images(setup: Setup) -> Rows:
    yield "ten daemons, 28×28", "training", "with start-up", "test error", "sent"
    for name, data in [
        ("MNIST", datasets.stored(setup.data, "mnist")),
        ("Fashion-MNIST", datasets.fashion(setup.data)),
    ]:

        def whole(data: datasets.Split = data) -> Model:
            with daemons(data) as run:
                return run()

        wall, model = timed(whole)
        assert model.run is not None
        times = f"{seconds(model):.1f} s", f"{wall:.1f} s"
        yield name, *times, f"{error(model, data):.2%}", f"{model.run.bytes_sent / 1e6:,.0f} MB"


def epsilon(setup: Setup) -> Rows:
    data = datasets.stored(setup.data, "mnist")
    sites = [(data.x_train[site::10], data.y_train[site::10]) for site in range(10)]
    yield "ε (δ = 10⁻⁶)", "MNIST test error", "each seed"
    for budget in 1, 3, 8:
        errors = [error(simulate(sites, epsilon=budget, seed=seed), data) for seed in _SEEDS]
        yield budget, f"{np.mean(errors):.2%}", ", ".join(f"{one:.2%}" for one in errors)


def prediction(setup: Setup) -> Rows:
    from sklearn.svm import SVC

    data = datasets.mnist256(setup.data)
    ours = RefinedClassifier().fit(data.x_train, data.y_train).model_
    svm = SVC(C=10, cache_size=2000).fit(data.x_train, data.y_train)
    yield "MNIST-256", "rows a second", "one row", "test error"
    for name, model, repeats in ("`refined`", ours, 5), ("RBF SVM", svm, 1):
        (batch,) = median_seconds(partial(model.predict, data.x_test[:5000]), repeats=repeats)
        (single,) = median_seconds(partial(model.predict, data.x_test[:1]), repeats=200)
        yield name, f"{5000 / batch:,.0f}", f"{1e3 * single:.2f} ms", f"{error(model, data):.2%}"
