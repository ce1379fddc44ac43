"""An invertible Bloom lookup table of names. The sum of the sites' tables reads as their union."""

import hashlib
import secrets
from collections.abc import Iterable

import numpy as np

from dksvd.base.errors import Refusal
from dksvd.base.limits import MAX_NAME_BYTES

HASHES = 4
_WORDS = 2 + MAX_NAME_BYTES // 4  # a one, the column, and the name at four bytes a word

Name = tuple[int, str]
"""A column's number, and a value as it is spelt."""


def cells(name: Name, width: int, domain: bytes = b"") -> np.ndarray:
    """A name's cell in each of HASHES tables of this width, which lie end to end."""
    text = f"{name[0]} {name[1]}".encode()
    hashed = hashlib.blake2b(text, digest_size=4 * HASHES, person=domain).digest()
    return np.frombuffer(hashed, "<u4") % width + np.arange(HASHES) * width


def write(names: Iterable[Name], width: int) -> np.ndarray:
    """Each name is multiplied by a secret factor, so the sum does not show how many wrote it."""
    table = np.zeros((HASHES * width, _WORDS), np.uint64)
    for column, spelling in names:
        text = np.frombuffer(spelling.encode().ljust(MAX_NAME_BYTES, b"\0"), "<u4")
        words = np.array([1, column, *text], np.uint64)
        table[cells((column, spelling), width)] += words * np.uint64(secrets.randbits(64))
    return table


def read(summed: np.ndarray) -> list[Name]:
    """Find a cell that holds one name alone, take that name out of its cells, and repeat."""
    names: list[Name] = []
    table, width, found = summed.copy(), len(summed) // HASHES, -1
    while found < len(names):
        found = len(names)
        for cell in np.flatnonzero(table[:, 0]):
            if (name := _sole_name(table[cell])) and cell in cells(name, width):
                table[cells(name, width)] -= table[cell].copy()
                names.append(name)
    if table.any():
        raise Refusal("the sites spell their classes and categories in too many ways to merge")
    return names


def _sole_name(cell: np.ndarray) -> Name | None:
    """A cell is factor × words, modulo 2⁶⁴. Words have 32 bits, so an even factor does no harm."""
    factor = int(cell[0])
    if factor % 2**32 == 0:
        return None
    twos = (factor & -factor).bit_length() - 1
    words = ((cell >> np.uint64(twos)) * np.uint64(pow(factor >> twos, -1, 2**64))).astype("<u4")
    if not np.array_equal(words.astype(np.uint64) * cell[0], cell):
        return None
    return int(words[1]), words[2:].tobytes().rstrip(b"\0").decode(errors="replace")
