"""Loading the compiled kernels ahead of a run."""

from functools import cache

import numpy as np

from dksvd.aggregation import fixed_point
from dksvd.engine.draws import uniform
from dksvd.methods.tabular import histograms
from dksvd.models import basis, patches
from dksvd.sparse.dictionary import Dictionary
from dksvd.sparse.gradient import count_users


@cache
def warm_up() -> None:
    """The first call after installing compiles them, and later processes read the cache."""
    rows = np.eye(2, dtype=np.float32)
    dictionary = Dictionary(rows)
    codes = dictionary.code(rows, 1)
    dictionary.gradient(rows, codes, codes.residual)
    dictionary.residuals(rows, codes, np.argwhere(codes.residual))
    count_users(codes.index, codes.value, codes.residual != 0, 1, 2)
    uniform(np.zeros(1, np.uint64), 0)
    patches.warm_up()
    basis.warm_up()
    fixed_point.warm_up()
    histograms.warm_up()
