"""Cloud D-KSVD: dictionary learning and classification from sums across sites."""

from typing import TYPE_CHECKING

from dksvd.base.errors import DksvdError
from dksvd.base.lazy import lazy_exports

if TYPE_CHECKING:
    from dksvd.estimators import (
        KSVD,
        AutoClassifier,
        DKSVDClassifier,
        KSVDClassifier,
        LogisticClassifier,
        RefinedClassifier,
        TreesClassifier,
    )
    from dksvd.models.drift import DriftWarning
    from dksvd.pipeline.model import load_model
    from dksvd.sparse.coding import SparseCoder, sparse_code

__all__ = [
    "KSVD",
    "AutoClassifier",
    "DKSVDClassifier",
    "DksvdError",
    "DriftWarning",
    "KSVDClassifier",
    "LogisticClassifier",
    "RefinedClassifier",
    "SparseCoder",
    "TreesClassifier",
    "load_model",
    "sparse_code",
]
__getattr__ = lazy_exports(
    __name__,
    dict.fromkeys(__all__, "dksvd.estimators")
    | dict.fromkeys(["SparseCoder", "sparse_code"], "dksvd.sparse.coding")
    | {"load_model": "dksvd.pipeline.model", "DriftWarning": "dksvd.models.drift"},
)
