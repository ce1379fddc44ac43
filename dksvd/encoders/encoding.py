"""Filling a cache with the features of texts or images, in bounded memory."""

import hashlib
import os
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL import Image

from dksvd.base.errors import DksvdError
from dksvd.encoders import images
from dksvd.encoders.cache import FeatureCache
from dksvd.encoders.weights import NEEDS_EXTRA, Weights

Inputs = dict[str, np.ndarray]
Item = str | Path | Image.Image  # a text, an image file, or an image

_MAX_NAMED_FAULTS = 10  # Unreadable images are named together, so that all can be mended at once.


class Network(Protocol):
    def prepare(self, item: Any) -> tuple[Inputs, int]:
        """One text's or image's arrays, and how many of their shape make a batch."""

    def run(self, batch: Inputs) -> np.ndarray:
        """From stacked arrays to (items, features)."""


class Resizer:
    """Stands in for a network where the patch dictionary is to learn the features."""

    def __init__(self, side: int) -> None:
        self.side, self.key = side, f"pixels-{side}"
        self.identity: dict[str, str] = {}

    def prepare(self, image: Image.Image) -> tuple[Inputs, int]:
        resized = image.resize((self.side, self.side), Image.Resampling.BILINEAR)
        return {"pixels": np.asarray(resized).ravel()}, 64

    def run(self, batch: Inputs) -> np.ndarray:
        return batch["pixels"]


class Pretrained:
    """A network that is loaded only once the cache lacks something."""

    def __init__(self, weights: Weights, kind: str) -> None:
        self.weights, self.kind, self.key = weights, kind, f"{kind}-{weights.sha256}"
        self.identity = {key: getattr(weights, key) for key in ("sha256", "name", "revision")}

    @cached_property
    def _loaded(self) -> Network:
        try:
            from dksvd.encoders.networks import ImageNetwork, TextNetwork
        except ImportError:
            raise DksvdError(NEEDS_EXTRA) from None
        if replace(self.weights).sha256 != self.weights.sha256:
            raise DksvdError(f"The files of the encoder {self.weights} have changed. Start again.")
        return TextNetwork(self.weights) if self.kind == "text" else ImageNetwork(self.weights)

    def prepare(self, item: Any) -> tuple[Inputs, int]:
        return self._loaded.prepare(item)

    def run(self, batch: Inputs) -> np.ndarray:
        return self._loaded.run(batch)


def encode(
    items: Iterable[Item],
    network: Network,
    cache: FeatureCache,
    on_progress: Callable[[int], None] = lambda done: None,
) -> list[bytes]:
    """Each text's or image file's key, under which the cache then has its features.

    The shape of a batch changes how its sums are rounded, and a row's split follows from the bits
    of its features. So an item's batch has a shape that depends on that item alone, and the last
    batch of each shape is filled up with copies.
    """
    keys: list[bytes] = []
    faults: list[str] = []
    batches: dict[object, tuple[dict[bytes, Inputs], int]] = {}  # by shape, with their full size

    def run(batch: dict[bytes, Inputs], size: int) -> None:
        inputs = [*batch.values()]
        inputs += inputs[:1] * (size - len(inputs))
        stacked = {name: np.stack([own[name] for own in inputs]) for name in inputs[0]}
        cache.store([*batch], network.run(stacked)[: len(batch)])

    for item in items:
        try:
            key, content = _unless_cached(item, cache)
        except images.Unreadable as fault:
            faults.append(str(fault))
            if len(faults) == _MAX_NAMED_FAULTS:
                raise DksvdError(f"{' '.join(faults)} There may be more.") from None
            continue
        keys.append(key)
        if content is None:
            continue
        inputs, size = network.prepare(content)
        on_progress(len(keys))
        shape = tuple(array.shape for array in inputs.values())
        batch, _ = batches.setdefault(shape, ({}, size))
        batch[key] = inputs
        if len(batch) == size:
            run(*batches.pop(shape))
    for unfilled in batches.values():
        run(*unfilled)
    if faults:
        raise DksvdError(" ".join(faults))
    return keys


def _unless_cached(item: Item, cache: FeatureCache) -> tuple[bytes, str | Image.Image | None]:
    """The hash of an item's content, and the content if it has yet to be encoded."""
    if isinstance(item, str):
        # Line ends, accents and spaces must give the same features however a program saved them.
        text = unicodedata.normalize("NFC", item).replace("\r\n", "\n").replace("\xa0", " ")
        key = hashlib.sha256(text.encode()).digest()
        return key, None if key in cache else text
    if isinstance(item, Image.Image):
        image = images.decode(item.copy())
        key = hashlib.sha256(str(image.size).encode() + image.tobytes()).digest()
        return key, None if key in cache else image
    with images.opened(item) as file:
        status = os.fstat(file.fileno())
    if (known := cache.known_file(item, status)) and known in cache:
        return known, None
    with images.opened(item) as file:
        image = images.header(file)
        file.seek(0)
        key = hashlib.file_digest(file, "sha256").digest()
        content = None if key in cache else images.decode(image)
    cache.note_file(item, status, key)
    return key, content
