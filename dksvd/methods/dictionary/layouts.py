"""For the audit: which rows reach which atoms in an update, and with what residual."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.sparse import csr_matrix

from dksvd.aggregation.layout import Block, Layout
from dksvd.models.dictionary import RESIDUAL_FLOOR
from dksvd.models.scaler import Scaler
from dksvd.sparse.dictionary import Dictionary, unit_rows

# Besides a class's own rows, those that it fits nearly best move its atoms. So many of them are
# searched in all classes together, and at least so many for each.
_RIVALS, _MIN_RIVALS = 10_000, 64
_MIN_RESIDUAL = 1e-6  # squared; a smaller one is rounding, and has no direction

Stack = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From scaled rows and their labels to what is coded."""


def atom_layout(
    series: str, scaler: Scaler, dictionary: Dictionary, sparsity: int, stack: Stack | None = None
) -> Layout:
    return Layout(
        scaler,
        series=series,
        parameters=dictionary.atoms[:, : scaler.width],
        blocks=partial(_blocks, dictionary, sparsity, stack),
    )


def _blocks(
    dictionary: Dictionary, sparsity: int, stack: Stack | None, rows: np.ndarray, labels: np.ndarray
) -> list[Block]:
    """All rows are coded as the sites code theirs in this step."""
    coded, width = stack(rows, labels) if stack else rows, rows.shape[1]
    codes = dictionary.code(coded, sparsity)
    atoms, starts = dictionary.atoms[:, :width], dictionary.starts
    fit = codes.residual + RESIDUAL_FLOOR
    fit /= fit.min(axis=1, keepdims=True)
    blocks = []
    for group in np.flatnonzero(np.diff(starts)):
        belongs = (labels == group) | (len(starts) == 2)
        order = np.argsort(np.where(belongs, 0, fit[:, group]))
        members = order[: belongs.sum() + max(_MIN_RIVALS, _RIVALS // fit.shape[1])]
        index, value = codes.index[members, group], codes.value[members, group]
        ends = np.arange(len(members) + 1) * index.shape[1]
        x = csr_matrix((value.ravel(), index.ravel(), ends), (len(members), len(atoms)))
        x.eliminate_zeros()
        residuals = unit_rows(coded[members, :width] - x @ atoms)
        residuals[codes.residual[members, group] < _MIN_RESIDUAL] = 0
        by_atom = x[:, starts[group] : starts[group + 1]].tocsc()
        blocks.append(Block(members, residuals, np.split(by_atom.indices, by_atom.indptr[1:-1])))
    return blocks
