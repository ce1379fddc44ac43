"""The paper's parameters and the ones that it leaves open, as jobs."""

from typing import Any

from dksvd.base.records import Record
from dksvd.methods import Method, make_job

DIGITS = ("0", "1", "2", "3", "4")
FOLDS = 5
SPLITS = {"balanced": "iid", "unbalanced": "unbalanced"}  # and the partition of each


class Setting(Record):
    sites: int = 10
    atoms: int = 500
    sparsity: int = 10
    gamma: float = 0.83
    warmup: int = 10
    iterations: int = 50

    # The paper does not give these.
    beta: float = 1.0
    gossip_rounds: int = 10
    power_steps: int = 5

    folds: int = FOLDS  # how many of them are run
    rows: int | None = None  # a sample of the database, in place of all of it

    def job(self, fold: int, **changes: Any) -> Method:
        """D-KSVD on all the rows given. Jobs of one fold start from the same atoms."""
        options = self.model_dump(exclude={"sites", "gossip_rounds", "folds", "rows"}) | {
            "method": "dksvd",
            "classes": DIGITS,
            "scaling": "none",
            "first_classifier": "local",
            "decision": "absolute",
            "protection": "none",
            "test_share": 0,
            "validation_share": 0,
            "topology": "random",
            "seed": fold,
        }
        return make_job(**options | changes)

    def cloud_job(self, fold: int, **changes: Any) -> Method:
        return self.job(fold, consensus="gossip", gossip_rounds=self.gossip_rounds, **changes)


FULL = Setting()
QUICK = Setting(warmup=4, iterations=10, folds=1, rows=12_000)
