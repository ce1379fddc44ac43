"""Image features: what they compute, what they can tell apart, and what learning them releases."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import ValidationError

from dksvd.aggregation.contribution import Kind, Sum
from dksvd.base.errors import Refusal
from dksvd.engine.site import Site
from dksvd.methods import make_job
from dksvd.models.patches import SIDE, Describer, PatchFeatures, _pooling
from dksvd.models.scaler import Moments
from dksvd.pipeline.model import Model
from dksvd.simulation.federation import LocalFederation, simulate
from dksvd.steps import images
from tests.replays import replay
from tests.samples import digits, site_tables, split, stripes

SMALL_KSVD = {"method": "ksvd", "atoms": 12, "sparsity": 2, "iterations": 3}


def train(x, y, **settings):
    return simulate(split(x, y, 3), **SMALL_KSVD | settings)


def error(model, x, y):
    return np.mean(model.predict(x) != y)


def up_to_features(x, y, sites, **settings):
    federation = LocalFederation(site_tables(x, y, sites), make_job(**settings))
    while federation.first.stage.name != "image features":
        federation.step()
    return federation


def learned(x, y, sites, **settings):
    federation = up_to_features(x, y, sites, **settings)
    federation.step()
    return [trainer.state for trainer in federation.trainers.values()]


@pytest.fixture(scope="module")
def model():
    return train(*stripes(300))


@pytest.mark.parametrize("shape", [(8, 8, 1), (9, 70, 3), (40, 33, 2)])
def test_texture_agrees_with_a_plain_computation(shape):
    random = np.random.default_rng(0)
    x, channels = random.random((5, *shape)), shape[2]
    atoms = random.standard_normal((6, channels, SIDE, SIDE))
    atoms -= atoms.mean(axis=(2, 3), keepdims=True)

    padded = np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), "edge")
    windows = sliding_window_view(padded, (SIDE, SIDE), (1, 2))
    responses = np.einsum("nyxcij,kcij->nyxk", windows, atoms)
    least = np.abs(responses).mean(axis=3)[..., None, None]
    rectified = np.maximum(np.stack([responses, -responses], axis=4) - least, 0)
    down, across = (_pooling(side - 1, min(6, side // 2)) for side in shape[:2])
    pooled = np.einsum("gy,nyxks,hx->ngksh", down, rectified, across, optimize=True)
    expected = pooled.reshape(5, -1) ** 0.375
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)

    describe = Describer(shape, atoms.reshape(6, -1), np.zeros(channels), np.ones(channels))
    assert np.allclose(describe(x.reshape(5, -1))[:, : expected.shape[1]], expected, atol=2e-4)


def test_a_row_does_not_depend_on_its_block(model):
    x = stripes(200, seed=1)[0].reshape(200, -1)
    x[3, :20], x[4], x[5], x[6, 0] = np.nan, np.nan, 7, np.inf
    alone = np.concatenate([model.extractor.apply(row[None]) for row in x])
    assert np.isfinite(alone).all()
    assert np.allclose(model.extractor.apply(x), alone, atol=1e-5)
    assert model.extractor.apply(x[:0]).shape == (0, model.extractor.width)


@pytest.mark.parametrize("method", ["refined", "dksvd", "ksvd"])
def test_patches_beat_pixels_on_textures(method):
    settings, test = {"method": method, "iterations": 6}, stripes(300, (24, 24, 1), seed=1)
    patched = train(*stripes(120, (24, 24, 1)), **settings)
    raw = train(*stripes(120, (24, 24, 1)), features="raw", **settings)
    assert raw.extractor is None
    assert any("atoms of 4×4 patches" in note for note in patched.notes)
    assert error(patched, *test) < min(0.03, error(raw, *test))


@pytest.mark.parametrize(
    ("shape", "convert"),
    [
        ((8, 8, 1), lambda x: x > 0),
        ((10, 37, 3), lambda x: (x * 50 + 128).clip(0, 255).astype(np.uint8)),
        ((64, 64, 1), lambda x: (x * 3000 + 40_000).astype(np.uint16)),
        ((9, 9, 16), lambda x: x.astype(np.float16)),
        ((12, 12, 1), lambda x: x * 1e-6 + 1000),
    ],
)
def test_a_hundred_images_of_any_shape_and_unit(shape, convert):
    (x, y), (test, truth) = stripes(100, shape), stripes(90, shape, seed=1)
    assert error(train(convert(x), y), convert(test), truth) < 0.1


def test_missing_pixels_and_blank_images():
    (x, y), (test, truth) = stripes(300), stripes(300, seed=1)
    for stack in x, test:
        stack[np.random.default_rng(2).random(stack.shape) < 0.15] = np.nan
    x[:9], x[9:18] = np.nan, 0
    assert error(train(x, y), test, truth) < 0.03


@pytest.mark.parametrize("protection", ["default", "none"])
def test_only_blank_images_give_a_sound_model(protection):
    x, y = np.zeros((120, 8, 8)), np.arange(120) // 60
    model = Model.from_bytes(train(x, y, protection=protection).to_bytes(), "model")
    assert np.isfinite(model.predict_proba(x)).all()


@pytest.mark.parametrize("noise", [0, 8])
@pytest.mark.parametrize(
    "tones", [[[60], [120], [180]], [[200, 50, 50], [50, 200, 50], [50, 50, 200]]]
)
def test_brightness_and_colour_alone_tell_classes_apart(tones, noise):
    y = np.arange(600) // 3 % 3
    x = np.random.default_rng(0).normal(0, noise, (600, 10, 10, len(tones[0])))
    x += np.array(tones)[y][:, None, None]
    assert error(train(x[:300], y[:300]), x[300:], y[300:]) < 0.02


def test_when_patches_are_used():
    x, y = stripes(120, (7, 12, 1))
    assert train(x, y).extractor is None
    for unsuited in x, x.reshape(120, -1):
        with pytest.raises(Refusal, match="--features raw"):
            train(unsuited, y, features="patches")
    unlabelled = [(stripes(60, seed=seed)[0], None) for seed in range(3)]
    assert simulate(unlabelled, **SMALL_KSVD).extractor is None
    assert simulate(unlabelled, features="patches", **SMALL_KSVD).extractor is not None


def test_features_do_not_depend_on_who_holds_which_image():
    x, y = digits()
    x, order = x.reshape(-1, 8, 8), np.argsort(y)
    one = learned(x, y, 1, protection="none")[0]
    many = learned(x[order], y[order], 4, protection="none")[0]
    expected = one[PatchFeatures].apply(x)
    assert np.abs(many[PatchFeatures].apply(x) - expected).max() < 0.02 * expected.std()


def test_gossiping_sites_end_with_the_same_features():
    first, *others = learned(*stripes(200), 4, consensus="gossip", topology="ring")
    for other in others:
        for name in "atoms", "center", "gain", "mean", "axes":
            assert np.array_equal(
                getattr(first[PatchFeatures], name), getattr(other[PatchFeatures], name)
            )


@pytest.mark.parametrize("rows", [100, 1500])
def test_the_moments_describe_the_features(rows):
    x, y = stripes(rows)
    state = learned(x, y, 3)[0]
    size = np.sqrt((state[PatchFeatures].apply(x) ** 2).sum(axis=1).mean())
    assert size == pytest.approx(np.linalg.norm(state[Moments].std), rel=0.35)


def test_epsilon_keeps_within_its_budget_with_fewer_axes(model):
    private = train(*stripes(3000), epsilon=8)
    assert private.extractor.width < model.extractor.width
    assert error(private, *stripes(300, seed=1)) < 0.05


def test_a_site_without_images_takes_part():
    x, y = stripes(200)
    trainer = up_to_features(x, y, 1, protection="none").first
    full, _ = replay(images.learn_features(trainer.site, trainer.state))
    sums = [Sum(release.values, 0.0) for release in full]
    empty = Site(trainer.site.job, trainer.site.table.take(slice(0)))
    releases, _ = replay(images.learn_features(empty, trainer.state), sums)
    assert not any(release.values.any() for release in releases)


def test_the_releases_share_one_steps_budget():
    trainer = up_to_features(*stripes(90, (12, 12, 2)), 1, protection="none").first
    releases, _ = replay(images.learn_features(trainer.site, trainer.state))
    assert sum(release.share for release in releases) <= 1 + 1e-9


def test_nothing_is_sent_for_atoms_that_few_images_use():
    x, y = stripes(90)
    x[4:] = 0
    trainer = up_to_features(x, y, 1, test_share=0).first
    releases, _ = replay(images.learn_features(trainer.site, trainer.state))
    kinds = [release.kind for release in releases]
    counted = [place for place, kind in enumerate(kinds) if kind is Kind.USAGE]
    assert len(counted) > 1
    assert kinds[counted[0] : counted[-1] + 2] == [Kind.USAGE] * len(counted) + [Kind.MOMENTS]


def test_the_model_file_keeps_the_features(model):
    x = stripes(20, seed=1)[0]
    assert np.array_equal(Model.from_bytes(model.to_bytes(), "model").logits(x), model.logits(x))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("shape", lambda shape: (3, 48, 1)),
        ("shape", lambda shape: (12, 12, 2)),
        ("shape", lambda shape: (10**6, 10**6, 1)),
        ("atoms", lambda atoms: atoms[:15]),
        ("atoms", lambda atoms: atoms[:, :9]),
        ("atoms", lambda atoms: atoms.ravel()),
        ("gain", lambda gain: gain * np.nan),
        ("mean", lambda mean: mean.astype(np.int32)),
        ("axes", lambda axes: axes[1:]),
        ("axes", lambda axes: axes[:, :0]),
    ],
)
def test_damaged_features_are_refused(model, name, damage):
    fields = {field: getattr(model.extractor, field) for field in PatchFeatures.model_fields}
    PatchFeatures(**fields)
    with pytest.raises(ValidationError):
        PatchFeatures(**fields | {name: damage(fields[name])})
