"""From probabilities to a class, by the likeliest or by a threshold."""

from collections.abc import Callable

import numpy as np
from scipy.special import logit

from dksvd.base.errors import DksvdError
from dksvd.data.table import value_key


def decision_rule(
    classes: tuple[str, ...], threshold: float | str | None
) -> Callable[[np.ndarray], np.ndarray]:
    """From logits to each row's class. A threshold is for the second class, or is CLASS=NUMBER."""
    if threshold is None:
        return lambda logits: logits.argmax(axis=1)
    if len(classes) != 2:
        raise DksvdError(f"a threshold needs two classes, and this model has {len(classes)}")
    name, _, number = str(threshold).rpartition("=")
    keys = list(map(value_key, classes))
    if name and value_key(name) not in keys:
        raise DksvdError(f"the threshold names {name!r}, but the classes are {', '.join(classes)}")
    try:
        edge = logit(float(number))
    except ValueError:
        edge = np.nan
    if not np.isfinite(edge):
        raise DksvdError(
            f"a threshold is a probability between 0 and 1, such as 0.2: not {number!r}"
        )
    own = keys.index(value_key(name)) if name else 1
    return lambda logits: np.where(logits[:, own] - logits[:, 1 - own] > edge, own, 1 - own)
