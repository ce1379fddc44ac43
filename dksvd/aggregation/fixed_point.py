"""Integers packed into 64-bit words, so that adding the words adds the integers.

A word holds one or more lanes, as Σ xⱼ·2^(bits·j) modulo 2⁶⁴. That is linear, so a site's own
integers may be of any size: only their total over the sites has to fit its lane. The last word is a
linear checksum of the integers. It matches the unpacked total unless a lane overflowed or the masks
failed to cancel. Both depend on the total alone, so they tell nothing about any one site.
"""

import numpy as np

from dksvd.sparse.compiling import inlined, kernel


def lanes_for(peak: float) -> int:
    """The most lanes in a word that each hold integers up to ±peak."""
    return 64 // (int(peak).bit_length() + 1)


@kernel
def pack(integers: np.ndarray, lanes: int) -> np.ndarray:
    """integers are whole numbers held as floats. Lane j takes the j-th part of them."""
    length, checksum = -(-len(integers) // lanes), np.uint64(0)
    words = np.zeros(length + 1, np.uint64)
    for lane in range(lanes):
        part, shift = integers[lane * length : (lane + 1) * length], np.uint64(64 // lanes * lane)
        for place in range(len(part)):
            integer = np.uint64(np.int64(part[place]))
            words[place] += integer << shift
            checksum += integer * _weight(lane * length + place)
    words[length] = checksum
    return words


@kernel
def unpack(words: np.ndarray, lanes: int, integers: np.ndarray) -> bool:
    """Fill integers from a sum of packed words. Returns whether the checksum matches."""
    length, bits, checksum = len(words) - 1, 64 // lanes, np.uint64(0)
    borrows = np.uint64(0)
    for lane in range(lanes):
        part = integers[lane * length : (lane + 1) * length]
        up, down = np.uint64(64 - bits * (lane + 1)), np.int64(64 - bits)
        for place in range(len(part)):
            integer = np.int64((words[place] + borrows) << up) >> down
            part[place] = integer
            checksum += np.uint64(integer) * _weight(lane * length + place)
        # A negative lane borrows from the one above. Adding half its range gives that back.
        borrows += np.uint64(1) << np.uint64(bits * (lane + 1) - 1)
    return checksum == words[length]


@inlined
def _weight(place: int) -> np.uint64:
    """An odd number without a pattern, so that several overflows do not cancel."""
    mixed = np.uint64(place + 1) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed ^ (mixed >> np.uint64(29))) | np.uint64(1)


def warm_up() -> None:
    """Compile the kernels for both types of float, or load them from the cache."""
    for values in np.zeros(1, np.float32), np.zeros(1):
        unpack(pack(values, 1), 1, values)
