import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from sklearn.datasets import load_sample_image

from dre_jax.data.dataset import Split
from dre_jax.data.decoding.images import ImageForm, conform_batch
from dre_jax.data.transforms import augment, shifts
from dre_jax.data.transforms.preprocess import Preprocessing, channel_statistics
from dre_jax.data.transforms.shifts import CORRUPTIONS, SEVERITIES, corrupt
from tests.helpers import picture

KEY = jax.random.key(0)


def distinct(images):
    return {np.asarray(image).tobytes() for image in images}


def test_crops_are_exactly_the_shifts_and_flips_the_mirrors():
    image = picture(0, (4, 5, 3))
    batch, padded = np.tile(image, (200, 1, 1, 1)), np.pad(image, ((1, 1), (1, 1), (0, 0)))
    shifts = [padded[y : y + 4, x : x + 5] for y in range(3) for x in range(3)]
    assert distinct(augment.pad_and_crop(KEY, batch, 1)) == distinct(shifts)
    assert distinct(augment.flip(KEY, batch)) == distinct([image, image[:, ::-1]])


def test_shifts_can_repeat_the_edge():
    image = picture(0, (4, 5, 3))
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)), "edge")
    shifted = augment.pad_and_crop(KEY, np.tile(image, (200, 1, 1, 1)), 1, "edge")
    assert distinct(shifted) == distinct(padded[y : y + 4, x : x + 5] for y, x in np.ndindex(3, 3))


def test_a_flattened_square_is_whole_and_keeps_its_mean():
    pixels = np.random.default_rng(0).random((50, 6, 7, 3), np.float32)
    changed = np.asarray(augment.cutout(KEY, jnp.asarray(pixels), 3))
    assert set((changed != pixels).any(axis=-1).sum(axis=(1, 2))) == {9}
    assert_allclose(changed.mean(axis=(1, 2)), pixels.mean(axis=(1, 2)), rtol=1e-5)


def test_tone_jitter_spans_its_range():
    levels = augment.tone_jitter(KEY, jnp.full((20_000, 1, 1, 3), 0.25))
    ends = [0.8 * 0.25**1.4 - 0.1, 1.2 * 0.25**0.4 + 0.1]
    assert_allclose([levels.min(), levels.max()], ends, atol=0.025)


def test_mixup_blends_inputs_and_targets_alike_by_one_share():
    inputs, targets = augment.mixup(KEY, jnp.eye(6).reshape(6, 2, 3, 1), jnp.eye(6), 1.0)
    assert_allclose(inputs.reshape(6, 6), targets)
    assert_allclose([targets.sum(axis=0), targets.sum(axis=1)], 1, rtol=1e-6)
    assert 0 < targets[0, 0] < 1
    assert_allclose(targets.diagonal(), targets[0, 0])


def test_jitter_scales_grey_within_its_range():
    levels = augment.color_jitter(KEY, jnp.full((500, 2, 2, 3), 0.5), 0.2)
    assert_allclose([levels.min(), levels.max()], [0.4, 0.6], atol=0.005)


def test_resized_crops_have_the_stated_areas_and_ratios():
    ramp = np.stack(np.meshgrid(np.arange(64.0), np.arange(64.0), indexing="ij"), axis=-1) / 64
    crops = augment.resized_crop(KEY, jnp.tile(ramp[None], (300, 1, 1, 1)), 32)
    sides = 2 * np.asarray(crops[:, 24, 24] - crops[:, 8, 8])
    areas, ratios = sides.prod(axis=1), sides[:, 0] / sides[:, 1]
    assert 0.078 < areas.min() < 0.12
    assert 0.9 < areas.max() < 1.01
    assert_allclose([ratios.min(), ratios.max()], [3 / 4, 4 / 3], atol=0.03)


def test_the_test_view_is_pillows_resize_and_centre_crop():
    image = picture(0, (16, 16, 3))
    ours = Preprocessing(image.shape, (0,) * 3, (1,) * 3, crop_size=56)(image[None])[0]
    theirs = Image.fromarray(image).resize((64, 64), Image.Resampling.BILINEAR).crop((4, 4, 60, 60))
    assert_allclose(255 * ours, np.asarray(theirs), atol=1.1)


def test_channel_statistics():
    images = picture(0, (9, 4, 4, 3))
    expected = [function(images / 255, axis=(0, 1, 2)) for function in (np.mean, np.std)]
    assert_allclose(channel_statistics(Split.of(images, np.zeros(9))), expected, atol=1e-4)


@pytest.mark.parametrize("shape", [(32, 32, 3), (28, 40, 1)])
@pytest.mark.parametrize("kind", CORRUPTIONS)
def test_corruptions_grow_with_severity(kind, shape):
    clean = conform_batch(
        np.stack([load_sample_image(f"{n}.jpg") for n in ("china", "flower")]), ImageForm(shape)
    )
    damaged = [corrupt(clean, kind, level, np.random.default_rng(0)) for level in SEVERITIES]
    assert {(images.shape, images.dtype) for images in damaged} == {(clean.shape, clean.dtype)}
    errors = [np.mean((images - clean.astype(float)) ** 2) for images in damaged]
    assert np.all(np.diff([0, *errors]) > 0)


def test_mixed_corruptions_are_equally_common_and_leave_the_source_alone(monkeypatch):
    def marked(images, kind, severity, random):
        return images + 5 * list(CORRUPTIONS).index(kind) + severity

    monkeypatch.setattr(shifts, "corrupt", marked)
    clean = Split.of(np.zeros((100, 1, 1, 1), np.uint8), np.arange(100))
    mixed = shifts.mixed_corruptions(clean, 0)
    assert np.bincount(mixed.images().ravel()).tolist() == [0] + [2] * 50
    assert mixed.labels.tolist() == list(range(100))
    assert not clean.store.any()
