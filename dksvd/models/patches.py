"""Image features from a patch dictionary.

An image is described by its texture (how strongly each atom responds in each cell of a grid) and
its tone (each cell's brightness, and the contrast). PCA then shortens the description.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from pydantic import PositiveInt, model_validator

from dksvd.base.limits import MAX_FEATURES
from dksvd.base.records import Array
from dksvd.models.patch_kernel import respond_and_pool
from dksvd.models.predictor import FeatureExtractor
from dksvd.sparse.dictionary import unit_rows
from dksvd.sparse.lanes import LANES

SIDE = 4  # of a patch
MIN_SIDE = 8  # of an image
MAX_CHANNELS = 16
_MAX_ATOMS = 64
_MAX_CELLS = 6  # along each side
_TONE_WEIGHT = 0.3  # the usual length of the tone, where the texture's is one
_TONE_LIMIT = 3.0  # standard deviations
_HUGE = 1e30  # larger values would overflow, so they count as missing
_CACHED_VALUES = 2**18

ImageShape = tuple[PositiveInt, PositiveInt, PositiveInt]
"""Height, width and channels."""


def suits_patches(shape: ImageShape) -> bool:
    large = min(shape[:2]) >= MIN_SIDE
    return large and shape[2] <= MAX_CHANNELS and math.prod(shape) <= MAX_FEATURES


@dataclass(frozen=True)
class Planes:
    """Images stretched to 0..1, so that texture needs no knowledge of their unit or offset."""

    values: np.ndarray  # (images, channels, height, width), float32
    low: np.ndarray  # (images, channels): what 0 stands for
    span: np.ndarray  # (images, 1): what a step of 1 stands for

    @staticmethod
    def of(images: np.ndarray, shape: ImageShape) -> "Planes":
        stack = images.reshape(len(images), *shape).transpose(0, 3, 1, 2)
        stack = np.ascontiguousarray(stack, np.result_type(stack, np.float32))
        if not (known := np.abs(stack) < _HUGE).all():
            stack = _filled(stack, known)
        low = stack.min(axis=(2, 3), keepdims=True)
        stack = stack - low
        span = stack.max(axis=(1, 2, 3), keepdims=True)
        stack /= np.where(span > 0, span, 1)
        values = stack.astype(np.float32, copy=False)
        return Planes(values, low[:, :, 0, 0].astype(float), span[:, :, 0, 0].astype(float))

    def brightness(self) -> np.ndarray:
        return self.low + self.span * self.values.mean(axis=(2, 3))

    def contrast(self) -> np.ndarray:
        return self.span * self.values.std(axis=(2, 3))


def _filled(stack: np.ndarray, known: np.ndarray) -> np.ndarray:
    """A missing pixel takes its neighbours' mean, or else its plane's, so as to make no edge."""

    def around(planes: np.ndarray) -> np.ndarray:
        wide = np.pad(planes, ((0, 0), (0, 0), (1, 1), (1, 1)))
        lines = wide[:, :, :-2] + wide[:, :, 1:-1] + wide[:, :, 2:]
        return lines[..., :-2] + lines[..., 1:-1] + lines[..., 2:]

    # In float64 the mean of equal pixels rounds back to them, so a blank image stays blank.
    values, counts = np.where(known, stack, 0).astype(float), known.astype(np.uint8)
    mean = values.sum(axis=(2, 3), keepdims=True) / counts.sum((2, 3), keepdims=True).clip(1)
    near = around(counts)
    guess = np.where(near > 0, around(values) / near.clip(1), mean)
    return np.where(known, stack, guess.astype(stack.dtype))


def _cells(length: int) -> int:
    return min(_MAX_CELLS, length // 2)


def _pooling(places: int, cells: int) -> np.ndarray:
    """(cells, places): Gaussian weights that overlap, so that a small shift changes little."""
    distance = (np.arange(places) + 0.5) * cells / places - (np.arange(cells)[:, None] + 0.5)
    weights = np.exp(-2 * distance**2) * (np.abs(distance) < 2)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


class Describer:
    """From images to their texture and tone. The arguments are those of PatchFeatures."""

    def __init__(
        self, shape: ImageShape, atoms: np.ndarray, center: np.ndarray, gain: np.ndarray
    ) -> None:
        height, width, channels = self.shape = shape
        self.center, self.gain = center, gain
        self.atoms = np.array(atoms, np.float32, order="C")
        tall, wide = _cells(height), _cells(width)
        self.width = _description_width(shape, len(atoms))
        # A border of one pixel lets patches see what lies at the image's rim.
        lines, places = height + 3 - SIDE, width + 3 - SIDE
        columns = -(-places // LANES) * LANES
        self._padded = (channels, height + 2, columns + SIDE - 1)
        corner = np.indices((channels, SIDE, SIDE)).reshape(3, -1)
        self._taps = np.ravel_multi_index(tuple(corner), self._padded)
        self._pooled = (tall, 2 * len(atoms), columns)
        self._down = _pooling(lines, tall)
        self._across = np.pad(_pooling(places, wide).T, ((0, columns - places), (0, 0))).copy()
        self._tone_down, self._tone_across = _pooling(height, tall), _pooling(width, wide).T

    def __call__(self, images: np.ndarray) -> np.ndarray:
        described = np.empty((len(images), self.width), np.float32)
        size = max(1, _CACHED_VALUES // math.prod(self._pooled))
        for start in range(0, len(images), size):
            planes = Planes.of(images[start : start + size], self.shape)
            parts = [self._texture(planes.values), *self._tone(planes)]
            np.concatenate(parts, axis=1, out=described[start : start + size])
        return described

    def _texture(self, values: np.ndarray) -> np.ndarray:
        count, width = len(values), self.shape[1]
        padded = np.zeros((count, *self._padded), np.float32)
        padded[:, :, 1:-1, 1 : width + 1] = values
        padded[:, :, 0], padded[:, :, -1] = padded[:, :, 1], padded[:, :, -2]
        padded[..., 0], padded[..., width + 1] = padded[..., 1], padded[..., width]
        pooled = np.empty((count, *self._pooled), np.float32)
        respond_and_pool(padded, self._taps, self.atoms, self._down, pooled)
        strength = (pooled.reshape(-1, len(self._across)) @ self._across).reshape(count, -1)
        # The power 3/8, by roots, which are several times faster.
        return unit_rows(np.sqrt(np.sqrt(strength * np.sqrt(strength))))

    def _tone(self, planes: Planes) -> list[np.ndarray]:
        cells = (self._tone_down @ planes.values @ self._tone_across).reshape(*planes.low.shape, -1)
        levels = (planes.low - self.center)[:, :, None] + planes.span[:, :, None] * cells
        parts = (levels * self.gain[:, None]).reshape(len(cells), -1), planes.contrast() * self.gain
        return [
            part.clip(-_TONE_LIMIT, _TONE_LIMIT) * (_TONE_WEIGHT / math.sqrt(part.shape[1]))
            for part in parts
        ]


def _description_width(shape: ImageShape, atoms: int) -> int:
    return _cells(shape[0]) * _cells(shape[1]) * (2 * atoms + shape[2]) + shape[2]


class PatchFeatures(FeatureExtractor):
    shape: ImageShape
    atoms: Array  # (atoms, channels·SIDE·SIDE), of mean zero in each channel
    center: Array  # (channels,): the federation's mean pixel
    gain: Array  # (channels,): one over the pixels' standard deviation
    mean: Array  # of the descriptions
    axes: Array  # (description, features)

    @property
    def inputs(self) -> int:
        return math.prod(self.shape)

    @property
    def width(self) -> int:
        return self.axes.shape[1]

    @cached_property
    def _describer(self) -> Describer:
        return Describer(self.shape, self.atoms, self.center, self.gain)

    def apply(self, rows: np.ndarray) -> np.ndarray:
        described = self._describer(rows)
        described -= self.mean
        return described @ self.axes

    @property
    def filters(self) -> np.ndarray:
        return self.atoms.reshape(-1, self.shape[2], SIDE, SIDE).transpose(0, 2, 3, 1)

    def invert(self, vectors: np.ndarray) -> np.ndarray:
        """Undo the PCA, and go back to pixels by a ridge regression on smooth random images."""
        from scipy.ndimage import gaussian_filter  # only a report needs it, and it loads slowly

        shape, count = self.shape, min(2048, 2**23 // self.inputs)
        white_noise = np.random.default_rng(0).standard_normal((count, *shape), np.float32)
        images = gaussian_filter(white_noise, (0, shape[0] / 20, shape[1] / 20, 0))
        offsets = images / images.std() / np.where(self.gain > 0, self.gain, 1)
        # Only the part of a description that changes sign with the image tells light from dark.
        signed = self._describer(self.center + offsets) - self._describer(self.center - offsets)
        gram = signed.T @ signed
        penalty = (gram.trace() / len(gram) or 1) * np.eye(len(gram))
        to_pixels = np.linalg.solve(gram + penalty, signed.T) @ images.reshape(count, -1)
        pixels = (self.mean + vectors @ np.linalg.pinv(self.axes)) @ to_pixels
        return pixels - np.median(pixels, axis=1, keepdims=True)

    @model_validator(mode="after")
    def _shapes_agree(self) -> Self:
        """The kernel does not check bounds, so a file must not get past here with wrong sizes."""
        if not suits_patches(self.shape) or self.atoms.ndim != 2 or self.axes.ndim != 2:
            raise ValueError("the image features have the wrong shape")
        count, channels = len(self.atoms), self.shape[2]
        described = _description_width(self.shape, count)
        if count % 2 or not 0 < count <= _MAX_ATOMS or not 0 < self.width <= described:
            raise ValueError("the image features have the wrong number of atoms or axes")
        for array, shape, kind in [
            (self.atoms, (count, channels * SIDE**2), np.float32),
            (self.center, (channels,), np.float64),
            (self.gain, (channels,), np.float64),
            (self.mean, (described,), np.float32),
            (self.axes, (described, self.width), np.float32),
        ]:
            if array.shape != shape or array.dtype != kind or not np.isfinite(array).all():
                raise ValueError("an array has the wrong shape or type, or is not finite")
        return self


def warm_up() -> None:
    """Compile the kernel, or load it from the cache. It is only ever called with these types."""
    shape = (MIN_SIDE, MIN_SIDE, 1)
    Describer(shape, np.zeros((2, SIDE**2)), np.zeros(1), np.ones(1))(np.zeros((1, *shape)))
