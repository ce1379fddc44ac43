"""sparse_code: the public, validating edge of the OMP kernel."""

import operator

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_matrix

from dksvd.errors import DksvdError
from dksvd.limits import MOST_ATOMS
from dksvd.sparse.dictionary import Codes, Dictionary, unit_rows
from dksvd.sparse.threads import map_blocks

_MOST_KEPT_BYTES = 2**27
_latest: list[tuple[np.ndarray, Dictionary, np.ndarray]] = []  # at most one


def sparse_code(
    x: ArrayLike, atoms: ArrayLike, sparsity: int, *, order_recursive: bool = False
) -> csr_matrix:
    """Code rows by orthogonal matching pursuit, so that `codes @ atoms` approximates `x`.

    x is (rows, features) and atoms is (atoms, features), of any real dtype and any lengths.
    Returns (rows, atoms) with at most `sparsity` entries a row, accurate to float32.
    `order_recursive` picks the atom that lowers the residual most, as SPAMS does, in place of the
    atom most correlated with it: a smaller residual for a little more time.
    """
    rows, given = _matrix(x, "x"), _matrix(atoms, "atoms")
    if rows.shape[1] != given.shape[1]:
        raise DksvdError(f"x has {rows.shape[1]} features but the atoms have {given.shape[1]}")
    if not 1 <= len(given) <= MOST_ATOMS:
        raise DksvdError(f"there are {len(given)} atoms; the limit is 1 to {MOST_ATOMS}")
    if not 1 <= operator.index(sparsity) <= len(given):
        raise DksvdError(f"sparsity is {sparsity}; it must be 1 to the {len(given)} atoms")
    sparsity = min(sparsity, rows.shape[1])

    dictionary, atom_lengths = _prepared(given, order_recursive)
    codes = Codes.empty(len(rows), 1, sparsity)
    index, values = codes.index[:, 0], np.empty((len(rows), sparsity))

    def work(part: slice) -> None:
        block, scales = _moderate(rows[part], "x")
        dictionary.code_block(block, codes.index[part], codes.value[part], codes.residual[part])
        values[part] = codes.value[part, 0] * scales[:, None] / atom_lengths[index[part]]

    map_blocks(work, len(rows), dictionary.block_rows(len(rows)))
    starts = np.arange(0, values.size + 1, sparsity)
    matrix = csr_matrix((values.ravel(), index.ravel(), starts), (len(rows), len(given)))
    if not values.all():
        matrix.eliminate_zeros()
    return matrix


def _prepared(atoms: np.ndarray, order_recursive: bool) -> tuple[Dictionary, np.ndarray]:
    """Unit atoms, and the given lengths. Callers often code batch after batch with one set."""
    for earlier, dictionary, lengths in _latest.copy():
        if dictionary.order_recursive == order_recursive and np.array_equal(earlier, atoms):
            return dictionary, lengths
    scaled, scales = _moderate(atoms, "atoms")
    units = unit_rows(scaled)
    lengths = scales * np.einsum("ij,ij->i", scaled, units)
    lengths[lengths == 0] = 1
    dictionary = Dictionary(units, order_recursive=order_recursive)
    small = dictionary.gram.nbytes + atoms.nbytes <= _MOST_KEPT_BYTES
    _latest[:] = [(atoms.copy(), dictionary, lengths)] if small else []
    return dictionary, lengths


def _matrix(given: ArrayLike, name: str) -> np.ndarray:
    matrix = np.asarray(given)
    if matrix.ndim != 2 or matrix.shape[1] == 0 or matrix.dtype.kind not in "biuf":
        raise DksvdError(
            f"{name} must be a dense 2-D array of real numbers with at least one column, "
            f"not {matrix.dtype} of shape {matrix.shape}"
        )
    return matrix


def _moderate(rows: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Float32 rows whose squares neither overflow nor vanish, and what each was divided by."""
    with np.errstate(all="ignore"):
        block = np.ascontiguousarray(rows, np.float32)
        energies = np.einsum("ij,ij->i", block, block)
    if np.all((energies > 1e-16) & (energies < 1e24)):
        return block, np.ones(len(rows))
    wide = np.asarray(rows, np.float64)
    scales = np.abs(wide).max(axis=1)
    if not np.isfinite(scales).all():
        raise DksvdError(f"{name} holds NaN or infinity")
    scales[scales == 0] = 1
    return np.ascontiguousarray(wide / scales[:, None], np.float32), scales
