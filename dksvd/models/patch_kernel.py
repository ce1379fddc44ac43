"""The inner loop of image features. The caller validates; this does not."""

import numpy as np

from dksvd.sparse.compiling import aligned, kernel
from dksvd.sparse.lanes import LANES, broadcast, if_greater, load, store


@kernel
def respond_and_pool(
    planes: np.ndarray, taps: np.ndarray, atoms: np.ndarray, down: np.ndarray, pooled: np.ndarray
) -> None:
    """Each atom's rectified response to every patch, of both signs, pooled down the image.

    planes (images, channels, height, width) has room for patches at all the columns of pooled
    (images, cells, 2·atoms, columns), which are a multiple of LANES. taps holds each atom value's
    offset from its patch's corner, and down (cells, lines) the pooling weights. Atoms go in pairs,
    which keeps the multipliers busy, so their count is even.

    A response counts by how far it exceeds the mean magnitude of all responses to that patch.
    Lanes have no addition, so sums are built negated, and pooling negates them back.
    """
    count, (cells, lines), columns = len(atoms), down.shape, pooled.shape[3]
    zero, share = broadcast(np.float32(0)), broadcast(np.float32(1 / count))
    responses, rectified = aligned(count * LANES), aligned(2 * count * lines * LANES)
    for image in range(len(planes)):
        pixels, out = planes[image], pooled[image]
        for left in range(0, columns, LANES):
            for line in range(lines):
                corner, magnitude = line * planes.shape[3] + left, zero
                for atom in range(0, count, 2):
                    first = second = zero
                    for tap in range(len(taps)):
                        values = load(pixels, corner + taps[tap])
                        first = first - values * broadcast(atoms[atom, tap])
                        second = second - values * broadcast(atoms[atom + 1, tap])
                    store(responses, atom * LANES, first)
                    store(responses, (atom + 1) * LANES, second)
                    magnitude = magnitude - if_greater(first, zero, first, zero - first)
                    magnitude = magnitude - if_greater(second, zero, second, zero - second)
                threshold = magnitude * share
                for atom in range(count):
                    response, at = load(responses, atom * LANES), (2 * atom * lines + line) * LANES
                    above, below = response - threshold, (zero - response) - threshold
                    store(rectified, at, if_greater(zero, above, above, zero))
                    store(rectified, at + lines * LANES, if_greater(zero, below, below, zero))
            for plane in range(0, 2 * count, 2):
                for cell in range(cells):
                    first = second = zero
                    for line in range(lines):
                        at, weight = (plane * lines + line) * LANES, broadcast(down[cell, line])
                        first = first - load(rectified, at) * weight
                        second = second - load(rectified, at + lines * LANES) * weight
                    at = (cell * 2 * count + plane) * columns + left
                    store(out, at, first)
                    store(out, at + columns, second)
