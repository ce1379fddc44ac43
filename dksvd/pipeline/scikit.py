"""What scikit-learn's inspection tools and displays ask of a fitted classifier."""

from abc import abstractmethod
from typing import Any, NoReturn

import numpy as np

from dksvd.base.errors import DksvdError


class FittedClassifier:
    """scikit-learn is imported only when it calls, since commands should start quickly."""

    @property
    @abstractmethod
    def classes(self) -> np.ndarray: ...

    @abstractmethod
    def predict(self, x: Any) -> np.ndarray: ...

    @property
    def classes_(self) -> np.ndarray:
        return self.classes

    def score(self, x: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy."""
        from sklearn.metrics import accuracy_score

        return float(accuracy_score(y, self.predict(x), sample_weight=sample_weight))

    def fit(self, x: Any, y: Any) -> NoReturn:
        """scikit-learn knows an estimator by this method, even where it never calls it."""
        raise DksvdError("a model cannot be fitted again: use one of dksvd's estimators")

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import ClassifierTags, InputTags, Tags, TargetTags

        inputs = InputTags(allow_nan=True, categorical=True, string=True)
        return Tags("classifier", TargetTags(True), None, ClassifierTags(), input_tags=inputs)
