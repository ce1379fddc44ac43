"""scikit-learn estimators. They run the daemons' engine with one site, and add no noise."""

from dataclasses import replace
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import softmax
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
)
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from dksvd.base.errors import DksvdError
from dksvd.data.table import ARRAY_LABEL, Table, Texts, name_key, value_key
from dksvd.files.frames import as_table
from dksvd.methods import make_job
from dksvd.models.dictionary import DictionaryClassifier
from dksvd.simulation.federation import fit
from dksvd.sparse.coding import SparseCoder

_JOB_NAMES = {"n_components": "atoms", "n_nonzero_coefs": "sparsity", "max_iter": "iterations"}


class _Estimator(BaseEstimator):
    """Parameters left at None are chosen from the data; `model_.notes` says how."""

    _METHOD: ClassVar[str]

    def _train(self, table: Table, **fixed: Any) -> None:
        settings = {_JOB_NAMES.get(name, name): value for name, value in self.get_params().items()}
        seed = settings.pop("random_state")
        if not isinstance(seed, Integral | None):
            seed = check_random_state(seed).randint(2**31)
        settings |= {"seed": seed, "method": self._METHOD, "protection": "none", "test_share": 0}
        given = {name: value for name, value in (settings | fixed).items() if value is not None}
        self.model_ = fit(table, make_job(**given))
        for member in self.model_.ensemble.members:
            if isinstance(member, DictionaryClassifier):
                self.components_ = member.atoms
        self.n_iter_ = max([1, *map(len, self.model_.curves.values())])


class _Classifier(ClassifierMixin, _Estimator):
    def __init__(
        self,
        *,
        features: str = "auto",
        class_weight: str | dict[Any, float] | None = None,
        validation_share: float | None = None,
        random_state: Any = None,
    ) -> None:
        self.features = features
        self.class_weight = class_weight
        self.validation_share = validation_share
        self.random_state = random_state

    def _table(self, x: Any, reset: bool) -> Table:
        """Data frames keep their names and may have text columns. Arrays may be images."""
        if hasattr(x, "iloc") and x.ndim == 2 and all(isinstance(name, str) for name in x.columns):
            validate_data(self, x, reset=reset, skip_check_array=True)
            if reset or not self.model_.encoding.columns.numbered:
                return as_table(x, None)
            return as_table(np.asarray(x), None)
        x = validate_data(self, x, reset=reset, allow_nd=True, ensure_all_finite="allow-nan")
        return as_table(x, None)

    def fit(self, X: Any, y: Any) -> Self:
        table = self._table(X, reset=True)
        if y is None:
            raise DksvdError("fit requires y to be passed, but the target y is None")
        y = check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=None, input_name="y")
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(y) != len(table):
            raise DksvdError(f"X has {len(table)} rows but y has {len(y)}")
        if len(self.classes_) < 2:
            raise DksvdError("y holds only one class")
        names = tuple(map(str, self.classes_))
        if len(set(map(value_key, names))) < len(names) or not all(map(str.strip, names)):
            names = tuple(map(str, range(len(names))))  # here "a" and "A" are two classes
        weights = self.class_weight
        if isinstance(weights, dict):
            weights = {
                name: weights.get(c, 1) for name, c in zip(names, self.classes_, strict=True)
            }
        label = table.label or ARRAY_LABEL
        while label in map(name_key, table.order):
            label += "_"
        texts = table.texts | {label: Texts(labels, names)}
        fixed: dict[str, Any] = {"classes": names, "class_weight": weights}
        if isinstance(atoms := self.get_params().get("n_components"), Integral) and int(atoms) > 0:
            fixed["atoms"] = max(int(atoms), len(names))  # each class needs one
        self._train(replace(table, texts=texts, label=label), **fixed)
        return self

    def _logits(self, x: Any) -> np.ndarray:
        check_is_fitted(self)
        return self.model_.logits(self._table(x, reset=False))

    def predict(self, X: Any) -> np.ndarray:
        best = self._logits(X).argmax(axis=1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        return softmax(self._logits(X), axis=1)

    def decision_function(self, X: Any) -> np.ndarray:
        logits = self._logits(X)
        return logits[:, 1] - logits[:, 0] if logits.shape[1] == 2 else logits

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


class AutoClassifier(_Classifier):
    """Logistic regression, boosted trees and dictionaries, as far as each suits the data."""

    _METHOD = "auto"


class LogisticClassifier(_Classifier):
    """Logistic regression on a curve for each column, or with effects="linear" on a line."""

    _METHOD = "logistic"

    def __init__(
        self,
        *,
        effects: str = "curved",
        features: str = "auto",
        class_weight: str | dict[Any, float] | None = None,
        validation_share: float | None = None,
        random_state: Any = None,
    ) -> None:
        super().__init__(
            features=features,
            class_weight=class_weight,
            validation_share=validation_share,
            random_state=random_state,
        )
        self.effects = effects


class TreesClassifier(_Classifier):
    """Boosted trees that start from logistic regression. max_iter is the most trees."""

    _METHOD = "trees"

    def __init__(
        self,
        *,
        max_iter: int | None = None,
        features: str = "auto",
        class_weight: str | dict[Any, float] | None = None,
        validation_share: float | None = None,
        random_state: Any = None,
    ) -> None:
        super().__init__(
            features=features,
            class_weight=class_weight,
            validation_share=validation_share,
            random_state=random_state,
        )
        self.max_iter = max_iter


class _DictionaryClassifier(_Classifier):
    def __init__(
        self,
        n_components: int | None = None,
        *,
        n_nonzero_coefs: int | None = None,
        max_iter: int | None = None,
        warmup: int | None = None,
        features: str = "auto",
        scaling: str = "auto",
        class_weight: str | dict[Any, float] | None = None,
        validation_share: float | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.n_nonzero_coefs = n_nonzero_coefs
        self.max_iter = max_iter
        self.warmup = warmup
        self.features = features
        self.scaling = scaling
        self.class_weight = class_weight
        self.validation_share = validation_share
        self.random_state = random_state


class RefinedClassifier(_DictionaryClassifier):
    """A dictionary for each class, trained against each other. The most accurate of the three."""

    _METHOD = "refined"


class KSVDClassifier(_DictionaryClassifier):
    """A dictionary for each class; the least residual wins."""

    _METHOD = "ksvd"


class DKSVDClassifier(_DictionaryClassifier):
    """The paper's D-KSVD: one dictionary, and a linear classifier on its codes."""

    _METHOD = "dksvd"

    def __init__(
        self,
        n_components: int | None = None,
        *,
        n_nonzero_coefs: int | None = None,
        gamma: float = 0.83,
        beta: float = 1.0,
        decision: str = "signed",
        schedule: str = "block",
        max_iter: int | None = None,
        warmup: int | None = None,
        features: str = "auto",
        scaling: str = "auto",
        class_weight: str | dict[Any, float] | None = None,
        validation_share: float | None = None,
        random_state: Any = None,
    ) -> None:
        super().__init__(
            n_components,
            n_nonzero_coefs=n_nonzero_coefs,
            max_iter=max_iter,
            warmup=warmup,
            features=features,
            scaling=scaling,
            class_weight=class_weight,
            validation_share=validation_share,
            random_state=random_state,
        )
        self.gamma, self.beta, self.decision, self.schedule = gamma, beta, decision, schedule


class KSVD(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _Estimator):
    """Dictionary learning without labels: `transform(X) @ components_` approximates X."""

    _METHOD = "ksvd"

    def __init__(
        self,
        n_components: int | None = None,
        *,
        n_nonzero_coefs: int | None = None,
        max_iter: int | None = None,
        schedule: str = "block",
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.n_nonzero_coefs = n_nonzero_coefs
        self.max_iter = max_iter
        self.schedule = schedule
        self.random_state = random_state

    def fit(self, X: Any, y: None = None) -> Self:
        self._train(as_table(validate_data(self, X), None), scaling="none")
        own = self.model_.ensemble.member(DictionaryClassifier)
        self._coder = SparseCoder(own.atoms, order_recursive=own.order_recursive)
        self._sparsity = min(own.sparsity, len(own.atoms))
        self._n_features_out = len(self.components_)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Dense, as scikit-learn's pipelines expect; sparse_code gives the same as CSR."""
        check_is_fitted(self)
        return self._coder.code(validate_data(self, X, reset=False), self._sparsity).toarray()

    def inverse_transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return check_array(X, accept_sparse=True) @ self.components_
