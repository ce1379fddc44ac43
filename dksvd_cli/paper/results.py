"""The numbers behind the figure, as they are written to JSON."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from dksvd.base.records import Record
from dksvd_cli.output import table_lines
from dksvd_cli.paper.setting import Setting


class Spread(Record):
    """The least, mean and greatest value among the sites, each averaged over the folds."""

    best: tuple[float, ...]
    mean: tuple[float, ...]
    worst: tuple[float, ...]

    @classmethod
    def of(cls, folds: Sequence[np.ndarray]) -> Self:
        """Each fold is (sites, values)."""
        best, mean, worst = (
            over_sites(folds, axis=1).mean(axis=0).tolist()
            for over_sites in (np.min, np.mean, np.max)
        )
        return cls(best=best, mean=mean, worst=worst)


class Errors(Record):
    """Test errors, as fractions."""

    digits: Spread
    best: float  # on all test rows
    mean: float
    worst: float
    folds: tuple[tuple[float, ...], ...]  # on all test rows, for each fold and site

    @classmethod
    def of(cls, folds: Sequence[np.ndarray]) -> Self:
        """Each fold is (sites, digits + 1), with the error on all rows last."""
        overall = Spread.of([fold[:, -1:] for fold in folds])
        return cls(
            digits=Spread.of([fold[:, :-1] for fold in folds]),
            folds=[fold[:, -1].tolist() for fold in folds],
            **{name: value for name, (value,) in overall},
        )


class Distances(Record):
    """Eq. 14 on the balanced split."""

    iterations: tuple[int, ...]  # the warm-up ends at 0
    to_centralised: Spread
    between_sites: Spread  # from the first site to each of the others


class Cost(Record):
    error: float
    exchanges: int  # in sequence
    bytes_sent: int
    seconds: float  # of all sites in one process, so without any network's delay


class Results(Record):
    setting: Setting
    rows: int
    errors: dict[str, dict[str, Errors]]  # by split, then by method
    distances: Distances
    costs: dict[str, Cost]  # cloud D-KSVD on the balanced split of the first fold
    seconds: float

    def lines(self) -> list[str]:
        def cell(errors: Errors) -> str:
            among = f" ({errors.best:.2%} to {errors.worst:.2%})" * (len(errors.folds[0]) > 1)
            return f"{errors.mean:.2%}{among}"

        splits = self.errors.values()
        errors = [[name, *(cell(split[name]) for split in splits)] for name in next(iter(splits))]
        costs = [
            [
                name,
                f"{cost.error:.2%}",
                f"{cost.exchanges:,}",
                f"{cost.bytes_sent / 1e6:,.0f}",
                f"{cost.seconds:.1f}",
            ]
            for name, cost in self.costs.items()
        ]
        return [
            *table_lines([["test error: mean (best to worst site)", *self.errors], *errors]),
            "",
            *table_lines(
                [["cloud D-KSVD, one fold", "error", "exchanges", "MB", "seconds"], *costs]
            ),
        ]
