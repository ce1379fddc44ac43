"""One fold of the cross-validation, and each method's run on it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from sklearn.model_selection import StratifiedKFold
from sklearn.preprocessing import normalize
from sklearn.svm import LinearSVC

from dksvd.data.partition import partition
from dksvd.data.table import SiteTables, table_from_arrays
from dksvd.methods import Method
from dksvd.pipeline.model import Model, make_model
from dksvd.simulation.federation import LocalFederation, fit
from dksvd_cli.paper.results import Cost
from dksvd_cli.paper.setting import DIGITS, FOLDS, SPLITS, Setting

Sites = dict[str, SiteTables]


@dataclass(frozen=True)
class Fold:
    number: int
    x: np.ndarray
    y: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray

    def sites(self, count: int, split: str = "balanced") -> Sites:
        shares = partition(self.y, count, SPLITS[split], self.number)
        return {
            f"site{place}": (table_from_arrays(self.x[rows], self.y[rows]), None)
            for place, rows in enumerate(shares, 1)
        }

    def errors(self, model: Model) -> np.ndarray:
        """The test error on each digit, and then on all."""
        return self._errors(model.predict(self.x_test))

    def _errors(self, predicted: np.ndarray) -> np.ndarray:
        wrong = predicted != self.y_test
        each = [wrong[self.y_test == digit].mean() for digit in range(len(DIGITS))]
        return np.array([*each, wrong.mean()])

    def site_errors(self, federation: LocalFederation) -> np.ndarray:
        """(sites, digits + 1): each site classifies all test rows with its own dictionary."""
        trainers = federation.trainers.values()
        return np.array([self.errors(make_model(federation.job, own.state)) for own in trainers])

    def local_errors(self, sites: Sites, job: Method) -> np.ndarray:
        return np.array([self.errors(fit(table, job)) for table, _ in sites.values()])

    def svm_errors(self) -> np.ndarray:
        """On rows of length one, which is what the dictionaries see."""
        svm = LinearSVC(random_state=self.number).fit(normalize(self.x), self.y)
        return self._errors(svm.predict(normalize(self.x_test)))[None]

    def cost(self, sites: Sites, job: Method) -> Cost:
        """A run's error, averaged over the sites, and what it took."""
        federation = LocalFederation(sites, job)
        run = federation.run().run
        assert run is not None
        return Cost(
            error=self.site_errors(federation)[:, -1].mean(),
            exchanges=run.rounds,
            bytes_sent=run.bytes_sent,
            seconds=run.train_seconds,
        )


def make_folds(x: np.ndarray, y: np.ndarray, setting: Setting) -> Iterator[Fold]:
    kept = np.random.default_rng(0).permutation(len(y))[: setting.rows]
    x, y = x[kept], y[kept]
    for number, (train, test) in enumerate(StratifiedKFold(FOLDS).split(x, y)):
        if number < setting.folds:
            yield Fold(number, x[train], y[train], x[test], y[test])
