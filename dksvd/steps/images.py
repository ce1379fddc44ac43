"""Learning image features from sums across sites: pixel levels, patch atoms, then PCA axes.

Every sensitivity is for one image, however many patches it gives. Every sum is exact, even in a
gossip run, so all sites end with the same features.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dksvd.aggregation.contribution import Contribution, Kind, Sum, clip_factors
from dksvd.base.errors import Refusal
from dksvd.data.columns import Columns
from dksvd.engine.job import Job
from dksvd.engine.site import Site
from dksvd.engine.stage import Stage, Summing, shared_random, spending
from dksvd.engine.state import Census, State
from dksvd.models.patches import (
    MAX_CHANNELS,
    MIN_SIDE,
    SIDE,
    Describer,
    PatchFeatures,
    Planes,
    suits_patches,
)
from dksvd.models.scaler import Moments
from dksvd.sparse.dictionary import unit_rows
from dksvd.sparse.threads import map_blocks
from dksvd.steps import moments

_ATOMS, _ROUNDS, _PATCHES = 16, 6, 96  # patches from each image
_PATCH_WHITENING, _AXIS_WHITENING = 0.25, 0.2  # powers of the variance; 0.5 would whiten fully
# Under --epsilon, each axis takes so many times the noise's typical eigenvalue in rows.
_MIN_AXES, _MAX_AXES, _ROWS_PER_AXIS = 32, 256, 1.6
# There the axes are found in these parts. Each is taken out of the descriptions, and what is left
# is stretched to length one, so that the weaker directions stand out from the next sum's noise.
_PRIVATE_PARTS = 0.2, 0.3, 0.5
_PRIVATE_AXIS_WHITENING = 0.35  # with few axes, even the last are worth their weight
_MIN_WEIGHT_SHARE = 1e-5  # of the rows; a weaker direction is rounding
_USUAL_LENGTH = 1.2  # of a description
_ATOM_IMAGES, _AXIS_IMAGES = 1536, 12_288  # sampled in the whole federation
_PRIVATE_SAMPLE_FACTOR = 6  # under --epsilon, only more rows can outweigh the noise
_MAX_VALUES, _BLOCK = 2**25, 256


def wanted(job: Job, agreed: Columns) -> bool:
    shape = agreed.image_shape
    possible = shape is not None and not agreed.texts and suits_patches(shape)
    if job.features == "patches" and not possible:
        raise Refusal(
            f"--features patches needs whole images of at least {MIN_SIDE}×{MIN_SIDE} and at "
            f"most {MAX_CHANNELS} channels, as (rows, height, width[, channels]): "
            "reshape x, or use --features raw"
        )
    labelled = agreed.label is not None
    return job.features == "patches" or (job.features == "auto" and possible and labelled)


def learn_features(site: Site, state: State) -> Summing[State]:
    shape, census = state.encoding.columns.image_shape, state[Census]
    assert shape is not None
    rows, random = site.rows(state, "learning"), shared_random(site.job, state)
    total = max(1.0, census.learning.sum())
    more = _PRIVATE_SAMPLE_FACTOR if site.job.epsilon else 1

    values = max(math.prod(shape), shape[2] * SIDE**2 * _PATCHES)  # held for each image
    few = min(total, _ATOM_IMAGES * more, _MAX_VALUES / values)
    planes = Planes.of(rows.sample(few / total, state.step).features(), shape)
    center, gain = yield from spending(0.03, _learn_levels(planes, few))
    atoms = yield from spending(0.12, _learn_atoms(site.job, _patches(planes, random), random))
    del planes

    many, describe = min(total, _AXIS_IMAGES * more), Describer(shape, atoms, center, gain)
    batch = rows.sample(many / total, state.step)
    described = np.empty((len(batch), describe.width), np.float32)

    def work(part: slice) -> None:
        described[part] = describe(batch.take(part).features())

    map_blocks(work, len(batch), _BLOCK)
    mean, axes, std = yield from spending(0.85, _learn_axes(site.job, described, many, random))
    return state.having(
        PatchFeatures(shape=shape, atoms=atoms, center=center, gain=gain, mean=mean, axes=axes),
        Moments(
            mean=np.zeros_like(std),
            std=std,
            present=np.ones_like(std),
            scaling="center",
        ),
    ).detailing(
        f"Images become {len(std)} features, from {len(atoms)} atoms of {SIDE}×{SIDE} patches. "
        "--features raw uses the pixels."
    )


STAGE = Stage("image features", learn_features, sums=2 * _ROUNDS + 7)


def _learn_levels(planes: Planes, rows: float) -> Summing[tuple[np.ndarray, np.ndarray]]:
    """Each channel's mean pixel, and one over its standard deviation."""
    values = np.hstack([planes.brightness(), planes.contrast()])
    found = yield from moments.measure(values, rows)
    (center, contrast), stds = found.mean.reshape(2, -1), found.std.reshape(2, -1)
    deviation = np.sqrt(contrast**2 + (stds**2).sum(axis=0))
    return center, 1 / np.where(deviation > 0, deviation, np.inf)


def _patches(planes: Planes, random: np.random.Generator) -> np.ndarray:
    """(images, patches, values) from the same seeded places in every image, less their means."""
    windows = sliding_window_view(planes.values, (SIDE, SIDE), (2, 3)).transpose(0, 2, 3, 1, 4, 5)
    images, tall, wide, channels = windows.shape[:4]
    places = random.permutation(tall * wide)[:_PATCHES]
    patches = windows[:, places // wide, places % wide]
    # Through a corner first, so that a flat patch comes to exactly zero and uses no atom.
    patches = patches - patches[..., :1, :1]
    patches -= patches.mean(axis=(3, 4), keepdims=True)
    return patches.reshape(images, len(places), channels * SIDE**2)


def _sum_products(rows: np.ndarray, share: float) -> Summing[Sum]:
    """The federation's rowsᵀ·rows. One image's rows must have a squared length of at most one."""
    upper = ~np.tri(rows.shape[1], k=-1, dtype=bool)
    # An entry above the diagonal stands for two, so √2 times it fits in the same sensitivity.
    products = rows.T @ rows
    np.fill_diagonal(products, products.diagonal() / math.sqrt(2))
    sensitivity, min_noise = 1 / math.sqrt(2), 1 / math.sqrt(rows.shape[1])
    total = yield Contribution(Kind.COVARIANCE, products[upper], sensitivity, min_noise, share)
    products[upper] = products.T[upper] = total.values
    np.fill_diagonal(products, products.diagonal() * math.sqrt(2))
    return Sum(products, total.noise)


def _whitening(products: np.ndarray, power: float, floor: float) -> np.ndarray:
    """products^-power. Unlike eigenvectors, it has no signs or order for sites to differ on."""
    variances, directions = np.linalg.eigh(products.astype(float))
    variances = np.maximum(variances, 0) + floor + 1e-9
    return ((directions * (variances / variances[-1]) ** -power) @ directions.T).astype(np.float32)


def _learn_atoms(job: Job, patches: np.ndarray, random: np.random.Generator) -> Summing[np.ndarray]:
    """K-SVD at sparsity one on partly whitened patches. The start is seeded, never a patch."""
    images, count, width = patches.shape
    rows = unit_rows(patches.reshape(images, count * width)).reshape(-1, width)
    products = yield from _sum_products(rows, 0.2)
    floor = 0.1 * abs(products.values.trace()) / width + products.noise * math.sqrt(width)
    whitening = _whitening(products.values, _PATCH_WHITENING, floor)
    patches = (rows @ whitening).reshape(patches.shape)

    start = random.standard_normal((_ATOMS, width), np.float32)
    atoms = unit_rows(start @ _whitening(products.values, -0.5, floor))
    for _ in range(_ROUNDS):
        atoms = yield from spending(0.8 / _ROUNDS, _improve_atoms(job, patches, atoms))
    atoms = (atoms @ whitening).reshape(_ATOMS, -1, SIDE**2)
    return unit_rows((atoms - atoms.mean(axis=2, keepdims=True)).reshape(_ATOMS, width))


def _improve_atoms(job: Job, patches: np.ndarray, atoms: np.ndarray) -> Summing[np.ndarray]:
    """One power step for each atom, on the covariance of the patches that it fits best."""
    codes = patches @ atoms.T
    codes *= np.abs(codes).argmax(axis=2)[:, :, None] == np.arange(_ATOMS)
    gradients = codes.transpose(0, 2, 1) @ patches
    users = gradients.any(axis=2).sum(axis=0, dtype=float)
    usage = yield Contribution(Kind.USAGE, users, math.sqrt(_ATOMS), min_noise=1, share=0.2)
    supported = job.safeguards.supported(usage)
    if not supported.any():
        return atoms

    gradients = unit_rows(gradients.reshape(len(gradients), atoms.size)).reshape(gradients.shape)
    own, root = gradients.sum(axis=0, dtype=float)[supported], math.sqrt(atoms.shape[1])
    total = yield Contribution(Kind.COVARIANCE, own, sensitivity=1, min_noise=1 / root, share=0.8)
    # An atom whose images weigh little against the noise moves little.
    moved = atoms.copy()
    moved[supported] = unit_rows(total.values + (2 * total.noise * root + 1e-6) * atoms[supported])
    return moved


def _learn_axes(
    job: Job, described: np.ndarray, rows: float, random: np.random.Generator
) -> Summing[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """The mean, the axes, and the standard deviation along each. described is overwritten."""
    from scipy.linalg import block_diag  # it loads slowly, and only images need it

    mean, variance = yield from spending(0.1, _learn_mean(described))
    described -= mean
    parts = _PRIVATE_PARTS if job.epsilon else (1,)
    # Directions of under about one row's weight are not stretched any further.
    floor, unit = variance * (1 + _MIN_WEIGHT_SHARE * rows), 1.0
    axes, covariances, squares = np.zeros((described.shape[1], 0), np.float32), [], []
    for number, part in enumerate(parts, 1):
        radius = math.sqrt(variance)
        lengths = np.sqrt(np.einsum("ij,ij->i", described, described))
        described *= (clip_factors(lengths, radius) / radius)[:, None]
        unit *= radius
        total = yield from _sum_products(described, 0.87 / len(parts))
        # In rows. A weaker direction is lost in the noise, whose eigenvalues reach twice this.
        noise_floor = total.noise * math.sqrt(len(axes))
        count = round(part * min(_axis_count(job, rows, noise_floor), len(axes)))
        shift = noise_floor + _MIN_WEIGHT_SHARE * rows  # it hides the negative eigenvalues
        new = _leading_axes(total.values, count, axes, shift, random)
        axes, along = np.hstack([axes, new]), described @ new
        covariances.append(unit**2 * (new.T @ total.values @ new))

        summed = yield from _sum_squares(described, along, 0.03 / len(parts))
        squares.append(unit**2 * summed[:-1])
        variance = summed[-1] / rows
        for start in range(0, len(along) if number < len(parts) else 0, _BLOCK):
            described[start : start + _BLOCK] -= along[start : start + _BLOCK] @ new.T

    power = _PRIVATE_AXIS_WHITENING if job.epsilon else _AXIS_WHITENING
    whitening = _whitening(block_diag(*covariances), power, floor)
    return mean, axes @ whitening, np.sqrt(np.concatenate(squares) @ whitening**2 / rows)


def _sum_squares(rows: np.ndarray, along: np.ndarray, share: float) -> Summing[np.ndarray]:
    """The rows' squares along each axis, and last along all other directions.

    The eigenvalues would overstate these, as the axes follow the noise too.
    """
    own = (along**2).sum(axis=0, dtype=float)
    own = np.append(own, np.einsum("ij,ij->i", rows, rows).sum(dtype=float) - own.sum())
    total = yield Contribution(Kind.MOMENTS, own, 1, 1 / math.sqrt(len(own)), share)
    return np.maximum(total.values, total.noise, dtype=float)


def _axis_count(job: Job, rows: float, noise_floor: float) -> int:
    """An axis that the rows do not fix still serves as a random projection.

    It does harm only under --epsilon, where it adds to the noise of every later sum.
    """
    if not job.epsilon:
        return _MAX_AXES
    return int(np.clip(rows / noise_floor / _ROWS_PER_AXIS, _MIN_AXES, _MAX_AXES))


def _learn_mean(described: np.ndarray) -> Summing[tuple[np.ndarray, float]]:
    """The mean description, and the mean squared distance from it."""
    lengths = np.sqrt(np.einsum("ij,ij->i", described, described))
    weights = clip_factors(lengths, _USUAL_LENGTH)
    # With these divisors, no description adds a vector longer than 1.4.
    own = np.append(weights @ described, [weights @ lengths**2 / 4, weights.sum() / 2])
    width = described.shape[1]
    total = yield Contribution(Kind.MOMENTS, own, 1.4, _USUAL_LENGTH / math.sqrt(width))
    weight = max(1.0, 2 * float(total.values[-1]))
    mean, mean_noise = total.values[:-2] / weight, total.noise / weight
    # The mean's own error moves it away from the rows as much as it lengthens it.
    variance = 4 * total.values[-2] / weight - mean @ mean + 2 * width * mean_noise**2
    return mean.astype(np.float32), float(max(variance, 4 * mean_noise, 1e-4))


def _leading_axes(
    products: np.ndarray, count: int, found: np.ndarray, shift: float, random: np.random.Generator
) -> np.ndarray:
    """Subspace iteration from a seeded start, at right angles to the axes already found.

    It moves smoothly with its input, where an eigensolver's signs and order can turn on rounding
    and so on a site's processor.
    """
    axes = random.standard_normal((len(products), count), np.float32)
    for _ in range(min(12, 3 * _MAX_AXES // count)):
        axes = products @ axes + np.float32(shift) * axes
        axes, triangle = np.linalg.qr(axes - found @ (found.T @ axes))
        axes *= np.where(triangle.diagonal() < 0, -1, 1)
    return axes
