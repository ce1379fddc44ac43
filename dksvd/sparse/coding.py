"""The public, validating edge of the OMP kernel."""

import operator

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_matrix

from dksvd.base.errors import DksvdError
from dksvd.base.limits import MAX_ATOMS
from dksvd.sparse.dictionary import Codes, Dictionary, unit_rows
from dksvd.sparse.threads import map_blocks

# Rows whose squared length lies between these need no rescaling for float32.
_SAFE_ENERGIES = 1e-16, 1e24


class SparseCoder:
    """Orthogonal matching pursuit (OMP) with fixed atoms, whose Gram matrix is computed once.

    atoms is (atoms, features), of any real dtype and any lengths. It is copied.
    `order_recursive` picks the atom that lowers the residual most, as SPAMS does, in place of the
    atom most correlated with it: a smaller residual for a little more time.
    """

    def __init__(self, atoms: ArrayLike, order_recursive: bool = False) -> None:
        given = _matrix(atoms, "atoms")
        if not 1 <= len(given) <= MAX_ATOMS:
            raise DksvdError(f"there are {len(given)} atoms; the limit is 1 to {MAX_ATOMS}")
        scaled, scales = _rescaled(given, "atoms")
        units = unit_rows(scaled)
        self._lengths = scales * np.einsum("ij,ij->i", scaled, units)
        self._lengths[self._lengths == 0] = 1
        self._dictionary = Dictionary(units, order_recursive=order_recursive)

    def code(self, x: ArrayLike, sparsity: int) -> csr_matrix:
        """Code x (rows, features), so that `codes @ atoms` approximates it.

        Returns (rows, atoms) with at most `sparsity` entries a row, accurate to float32.
        """
        rows, dictionary = _matrix(x, "x"), self._dictionary
        atoms, features = dictionary.atoms.shape
        if rows.shape[1] != features:
            raise DksvdError(f"x has {rows.shape[1]} features but the atoms have {features}")
        if not 1 <= operator.index(sparsity) <= atoms:
            raise DksvdError(f"sparsity is {sparsity}; it must be 1 to the {atoms} atoms")
        sparsity = min(sparsity, features)

        codes = Codes.empty(len(rows), 1, sparsity)
        index, values = codes.index[:, 0], np.empty((len(rows), sparsity))

        def work(part: slice) -> None:
            block, scales = _rescaled(rows[part], "x")
            dictionary.code_block(block, codes.index[part], codes.value[part], codes.residual[part])
            values[part] = codes.value[part, 0] * scales[:, None] / self._lengths[index[part]]

        map_blocks(work, len(rows), dictionary.block_rows(len(rows)))
        starts = np.arange(0, values.size + 1, sparsity)
        matrix = csr_matrix((values.ravel(), index.ravel(), starts), (len(rows), atoms))
        if not values.all():
            matrix.eliminate_zeros()
        return matrix


def sparse_code(
    x: ArrayLike, atoms: ArrayLike, sparsity: int, *, order_recursive: bool = False
) -> csr_matrix:
    """Code x by OMP. To code many batches with the same atoms, keep a SparseCoder."""
    return SparseCoder(atoms, order_recursive).code(x, sparsity)


def _matrix(given: ArrayLike, name: str) -> np.ndarray:
    matrix = np.asarray(given)
    if matrix.ndim != 2 or matrix.shape[1] == 0 or matrix.dtype.kind not in "biuf":
        raise DksvdError(
            f"{name} must be a dense 2-D array of real numbers with at least one column, "
            f"not {matrix.dtype} of shape {matrix.shape}"
        )
    return matrix


def _rescaled(rows: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Float32 rows whose squares neither overflow nor vanish, and what each was divided by."""
    with np.errstate(all="ignore"):
        block = np.ascontiguousarray(rows, np.float32)
        energies = np.einsum("ij,ij->i", block, block)
    if np.all((energies > _SAFE_ENERGIES[0]) & (energies < _SAFE_ENERGIES[1])):
        return block, np.ones(len(rows))
    wide = np.asarray(rows, np.float64)
    scales = np.abs(wide).max(axis=1)
    if not np.isfinite(scales).all():
        raise DksvdError(f"{name} holds NaN or infinity")
    scales[scales == 0] = 1
    return np.ascontiguousarray(wide / scales[:, None], np.float32), scales
