"""From atoms of the image features back to pictures."""

import math

import numpy as np
from scipy.ndimage import gaussian_filter

from dksvd.models.patches import Describer, PatchFeatures
from dksvd.models.scaler import Scaler
from dksvd.sparse.dictionary import unit_rows


def likely_images(
    patches: PatchFeatures, scaler: Scaler, groups: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Undo the PCA, then go from descriptions back to pixels."""
    to_description, to_pixels = np.linalg.pinv(patches.axes), _decoder(patches)
    usual_length = math.sqrt(patches.width) / np.where(scaler.gain > 0, scaler.gain, np.inf)
    images = {}
    for name, atoms in groups.items():
        pixels = (patches.mean + unit_rows(atoms) * usual_length @ to_description) @ to_pixels
        images[name] = pixels - np.median(pixels, axis=1, keepdims=True)
    return images


def _decoder(patches: PatchFeatures) -> np.ndarray:
    """(description, pixels): a ridge regression on smooth random images."""
    shape, count = patches.shape, min(2048, 2**23 // math.prod(patches.shape))
    white_noise = np.random.default_rng(0).standard_normal((count, *shape), np.float32)
    images = gaussian_filter(white_noise, (0, shape[0] / 20, shape[1] / 20, 0))
    deviations = images / images.std() / np.where(patches.gain > 0, patches.gain, 1)
    describe = Describer(shape, patches.atoms, patches.center, patches.gain)
    # Only the part of a description that changes sign with the image can tell light from dark.
    signed = describe(patches.center + deviations) - describe(patches.center - deviations)
    gram = signed.T @ signed
    penalty = (gram.trace() / len(gram) or 1) * np.eye(len(gram))
    return np.linalg.solve(gram + penalty, signed.T) @ images.reshape(count, -1)
