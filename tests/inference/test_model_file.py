import dataclasses

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import dre_jax
from dre_jax import UserError
from dre_jax.data.transforms.preprocess import Preprocessing
from dre_jax.inference import model_file
from dre_jax.inference.tensor_file import pack, unpack
from dre_jax.models.backbones import Backbone
from dre_jax.models.network import Network, Variables
from tests.helpers import assert_trees_equal, noise


@given(st.lists(st.sampled_from([0.0, 0.5, -0.5, 3.0]), min_size=1, max_size=40))
def test_packing_is_lossless(values):
    array = np.float32(values).reshape(-1, 1)
    assert_array_equal(unpack(pack(array), array.shape), array)


def test_the_file_holds_every_array_exactly(finished_run):
    folder, ensemble = finished_run
    loaded = dre_jax.load(folder / "model.safetensors")
    assert_trees_equal(list(loaded.members), list(ensemble.members))
    assert (loaded.calibrator, loaded.conformal) == (ensemble.calibrator, ensemble.conformal)
    assert loaded.class_names == ensemble.class_names


def test_three_3_percent_resnet50s_take_under_4_mb(finished_run):
    backbone, random = Backbone("resnet50", 10), np.random.default_rng(0)
    network = Network(backbone.build(), Preprocessing((32, 32, 3), (0,) * 3, (1,) * 3), 10)

    def kernel(shape):
        draws = random.random(shape, np.float32)
        return np.where(draws < 0.03, np.sign(draws - 0.015), 0) * np.float32(0.1)

    member = Variables(
        {path: kernel(leaf.shape) for path, leaf in network.shapes.params.items()},
        {path: random.random(leaf.shape) for path, leaf in network.shapes.batch_stats.items()},
    )
    ensemble = dataclasses.replace(finished_run[1], network=network, members=[member] * 3)
    assert len(model_file.serialise(ensemble)) < 4e6


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: content[:-1], "truncated"),
        (lambda content: content[:100], "truncated"),
        (lambda content: b"", "truncated"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "checksum"),
        (lambda content: content.replace(b'\\"7\\"', b'\\"8\\"'), "checksum"),
        (lambda content: content.replace(b'version":"4"', b'version":"9"'), "Upgrade dre_jax"),
        (lambda content: safetensors.numpy.save({"a": np.ones(1)}), "not a dre_jax model"),
    ],
)
def test_damaged_files_are_refused(finished_run, tmp_path, damage, cause):
    (tmp_path / "model").write_bytes(damage((finished_run[0] / "model.safetensors").read_bytes()))
    with pytest.raises(UserError, match=cause):
        dre_jax.load(tmp_path / "model")


def test_predict_proba_takes_any_batch(finished_run):
    ensemble, images = finished_run[1], noise(9, side=8).test.images()
    probs = ensemble.predict_proba(images)
    assert_allclose(probs.sum(axis=1), 1, rtol=1e-6)
    assert_allclose(ensemble.predict_proba(images[:1]), probs[:1], atol=1e-5)
    assert_array_equal(ensemble.predict_proba(images[..., 0]), probs)
    assert_array_equal(ensemble.predict_proba(images.repeat(3, axis=-1)), probs)
    assert ensemble.predict_proba(images[:0]).shape == (0, 10)


def test_predict_proba_does_not_guess_the_range_of_floats(finished_run):
    images = np.zeros((2, 8, 8, 1), np.float32)
    with pytest.raises(UserError, match="uint8 pixels"):
        finished_run[1].predict_proba(images)
