"""Unit atoms in groups, and the codes of rows under them."""

from dataclasses import dataclass, replace
from itertools import pairwise, starmap

import numpy as np

from dksvd.sparse.compiling import aligned
from dksvd.sparse.gradient import add_gradient, fill_residuals
from dksvd.sparse.lanes import LANES
from dksvd.sparse.omp import batch_omp
from dksvd.sparse.threads import map_blocks, serial_blas

_BLOCK_ROWS = 512  # whose products with the atoms stay in a core's cache
_BLOCK_PRODUCTS = 20_000_000  # fewer multiplications are not worth waking a thread for
_MIN_BAND = 128  # lines of a Gram matrix that are multiplied at once
# The gradient is summed in parts, each with an array the size of the atoms, so parts are few and
# large. The usual batch of about 4,096 rows makes two.
_GRADIENT_PARTS, _GRADIENT_ROWS = 4, 2304


def unit_rows(rows: np.ndarray) -> np.ndarray:
    """Rows of moderate size scaled to length one, as float32. Zero rows stay zero."""
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    lengths[lengths == 0] = 1
    return np.ascontiguousarray(rows / lengths[:, None], np.float32)


@dataclass(frozen=True)
class Codes:
    """X, sparse: each row's atoms and coefficients under each group. Unused entries hold zeros."""

    index: np.ndarray  # (rows, groups, sparsity)
    value: np.ndarray  # (rows, groups, sparsity)
    residual: np.ndarray  # (rows, groups), squared length

    @staticmethod
    def empty(rows: int, groups: int, sparsity: int) -> "Codes":
        shape = (rows, groups, sparsity)
        return Codes(
            np.empty(shape, np.int32), np.empty(shape, np.float32), np.empty(shape[:2], np.float32)
        )

    def take(self, rows: np.ndarray | slice) -> "Codes":
        return Codes(self.index[rows], self.value[rows], self.residual[rows])

    def per_atom(self, amounts: np.ndarray, atoms: int) -> np.ndarray:
        """Add up amounts, shaped like value, by the atom that each belongs to."""
        return np.bincount(self.index.ravel(), amounts.ravel(), atoms)


class Dictionary:
    """Float32 atoms (atoms, features) of length one or zero; sizes cuts them into groups."""

    def __init__(
        self, atoms: np.ndarray, sizes: np.ndarray | None = None, order_recursive: bool = False
    ) -> None:
        self.atoms = _kernel_array(atoms)
        self.starts = np.cumsum([0, *([len(atoms)] if sizes is None else sizes)], dtype=np.int64)
        self.order_recursive = order_recursive
        self.gram = _padded_zeros(len(atoms), int(np.diff(self.starts).max()))
        with serial_blas():
            for start, stop in pairwise(self.starts):
                self._fill_gram(start, stop)

    def _fill_gram(self, start: int, stop: int) -> None:
        group, gram = self.atoms[start:stop], self.gram[start:stop, : stop - start]
        if len(group) <= _MIN_BAND:  # with hundreds of small groups, the bands' overhead would show
            np.matmul(group, group.T, out=gram)
            return

        def work(part: slice) -> None:
            np.matmul(group[part], group[part.start :].T, out=gram[part, part.start :])
            gram[part.stop :, part] = gram[part, part.stop :].T

        # Only the upper triangle is multiplied, so several bands halve the work.
        map_blocks(work, len(group), min(max(_MIN_BAND, len(group) // 8), 512))

    def code(self, rows: np.ndarray, sparsity: int) -> Codes:
        """Code float32 rows under every group."""
        return self._fill(rows, Codes.empty(len(rows), len(self.starts) - 1, sparsity))

    def squared_residuals(self, rows: np.ndarray, sparsity: int) -> np.ndarray:
        """The squared residuals of code() alone, which spares the memory of the codes."""
        none = Codes.empty(0, len(self.starts) - 1, sparsity)
        residual = np.empty((len(rows), len(self.starts) - 1), np.float32)
        return self._fill(rows, replace(none, residual=residual)).residual

    def _fill(self, rows: np.ndarray, codes: Codes) -> Codes:
        def work(part: slice) -> None:
            self.code_block(rows[part], codes.index[part], codes.value[part], codes.residual[part])

        map_blocks(work, len(rows), self.block_rows(len(rows)))
        return codes

    def block_rows(self, rows: int) -> int:
        """A quarter of the rows, if that is worth handing to a thread and fits in its cache."""
        worthwhile = min(max(64, _BLOCK_PRODUCTS // self.atoms.size), 4 * _BLOCK_ROWS)
        # BLAS copies all the atoms for each block, which is cheap only beside more products.
        fitting = max(_BLOCK_ROWS, 4 * worthwhile, 2 * self.atoms.shape[1])
        return min(max(worthwhile, -(-rows // 4)), fitting, 4 * _BLOCK_ROWS)

    def code_block(
        self, rows: np.ndarray, index: np.ndarray, value: np.ndarray, residual: np.ndarray
    ) -> None:
        energies = np.einsum("ij,ij->i", rows, rows)
        products = rows @ self.atoms.T
        batch_omp(
            products, energies, self.gram, self.starts, self.order_recursive, index, value, residual
        )

    def code_own(self, rows: np.ndarray, groups: np.ndarray, sparsity: int) -> Codes:
        """Code each row under its own group alone, or its own few if groups is (rows, few)."""
        few, groups = groups.shape[1] if groups.ndim == 2 else 1, groups.ravel()
        codes = Codes.empty(len(groups), 1, sparsity)  # in the order of the groups, at first
        # NumPy sorts short integers by radix, which is several times faster.
        order = np.argsort(groups.astype(np.min_scalar_type(len(self.starts))), kind="stable")
        groups, row_of = groups[order], order // few
        energies = np.einsum("ij,ij->i", rows, rows)[row_of]

        def work(part: slice) -> None:
            cuts = part.start + 1 + np.flatnonzero(np.diff(groups[part]))
            for run in starmap(slice, pairwise([part.start, *cuts.tolist(), part.stop])):
                starts = self.starts[groups[run.start] :][:2]
                batch_omp(
                    rows.take(row_of[run], axis=0) @ self.atoms[starts[0] : starts[1]].T,
                    energies[run],
                    self.gram,
                    starts,
                    self.order_recursive,
                    codes.index[run],
                    codes.value[run],
                    codes.residual[run],
                )

        map_blocks(work, len(groups), few * _BLOCK_ROWS)
        places = np.empty((len(rows), few), np.int64)
        places.ravel()[order] = np.arange(len(order))
        parts = codes.index, codes.value, codes.residual
        return Codes(*(part[:, 0].take(places, axis=0) for part in parts))

    def gradient(self, rows: np.ndarray, codes: Codes, weight: np.ndarray) -> np.ndarray:
        """The gradient XᵀR (atoms, features). weight (rows, groups) scales each residual."""
        rows, weight, atoms = _kernel_array(rows), _kernel_array(weight), self._padded_atoms()

        def work(part: slice) -> np.ndarray:
            total = _padded_zeros(*atoms.shape)
            add_gradient(
                rows[part], atoms, codes.index[part], codes.value[part], weight[part], total
            )
            return total

        # The parts do not depend on the threads, so neither does the rounding.
        size = max(_GRADIENT_ROWS, -(-len(rows) // _GRADIENT_PARTS))
        parts = map_blocks(work, len(rows), size) or [0 * atoms]
        return sum(parts[1:], parts[0])[:, : rows.shape[1]]

    def residuals(self, rows: np.ndarray, codes: Codes, pairs: np.ndarray) -> np.ndarray:
        """(pairs, features): the residual of each (row, group) in pairs."""
        atoms, pairs = self._padded_atoms(), np.ascontiguousarray(pairs)
        residuals = _padded_zeros(len(pairs), rows.shape[1])
        fill_residuals(_kernel_array(rows), atoms, codes.index, codes.value, pairs, residuals)
        return residuals[:, : rows.shape[1]]

    def _padded_atoms(self) -> np.ndarray:
        padded = _padded_zeros(*self.atoms.shape)
        padded[:, : self.atoms.shape[1]] = self.atoms
        return padded


def _kernel_array(values: np.ndarray) -> np.ndarray:
    """The one type that the kernels are compiled for."""
    return np.require(values, np.float32, ["C", "W"])


def _padded_zeros(rows: int, width: int) -> np.ndarray:
    padded = -(-width // LANES) * LANES
    # NumPy is faster here than compiled code: it asks for huge pages, zeroed on first use.
    return aligned.py_func(rows * padded).reshape(rows, padded)
