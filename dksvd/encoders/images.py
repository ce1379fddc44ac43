"""Opening image files as people save them, and giving each as upright 8-bit RGB."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from dksvd.base.errors import DksvdError

FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP")
MAX_PIXELS = 2**26
"""A decoded image of this size takes a quarter of a gigabyte."""

_BIT_DEPTHS = (8, 12, 16)  # Scanners and microscopes often keep 12 bits in a 16-bit file.


class Unreadable(DksvdError):
    """Its text names the file, so it is for the owner alone."""


@contextmanager
def opened(path: Path) -> Iterator[BufferedReader]:
    """Any fault within the block is put down to this file."""
    try:
        if path.exists() and not path.is_file():  # Opening a pipe would wait for ever.
            raise ValueError("it is not a file")
        with path.open("rb") as file:
            yield file
    except Image.UnidentifiedImageError:
        raise Unreadable(f"{path} is not a PNG, JPEG, TIFF, BMP or WebP image.") from None
    except Exception as error:  # Pillow's decoders raise errors of many types.
        cause = getattr(error, "strerror", None) or error
        raise Unreadable(f"Cannot read the image {path}: {cause}.") from None


def header(file: BufferedReader) -> Image.Image:
    """The image, checked but not yet decoded."""
    too_large = ValueError(f"it has over {MAX_PIXELS:,} pixels, so make it smaller")
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(file, formats=FORMATS)
    except Image.DecompressionBombError:
        raise too_large from None
    if image.width * image.height > MAX_PIXELS:
        raise too_large
    if image.format == "TIFF" and getattr(image, "is_animated", False):
        raise ValueError("it has several pages, so save each as a file")
    return image


def decode(image: Image.Image) -> Image.Image:
    """What is transparent becomes white, as a viewer shows it."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these at 255.
        image = Image.fromarray(_eight_bits(np.asarray(image)))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def _eight_bits(pixels: np.ndarray) -> np.ndarray:
    """Whole numbers span the least usual depth that holds them. Others span their own range."""
    whole = pixels.dtype.kind in "iu"
    pixels = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
    low, high = float(pixels.min()), float(pixels.max())
    if whole and low >= 0 and high < 2 ** _BIT_DEPTHS[-1]:
        low, high = 0, next(2**bits - 1 for bits in _BIT_DEPTHS if high < 2**bits)
    return np.rint((pixels - low) * (255 / (high - low or 1))).astype(np.uint8)
