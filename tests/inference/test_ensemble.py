"""Ensembles from elsewhere, with a shared trunk, and changed after training."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import optax
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax
from sklearn.datasets import load_digits

import dre_jax
from dre_jax import Ensemble, SharedTrunk, UserError, as_module
from dre_jax.main import main
from tests.helpers import Perceptron

KEY = jax.random.key(0)
IMAGES, LABELS = np.uint8(15 * load_digits().images[..., None]), load_digits().target
DIGITS = {"class_names": range(10), "image_shape": (8, 8, 1)}


def in_onnx(ensemble, path, images):
    dre_jax.export_onnx(ensemble, path)
    return onnxruntime.InferenceSession(path).run(None, {"images": images})[0]


@pytest.mark.slow
def test_an_equinox_ensemble_is_calibrated_saved_and_exported(tmp_path):
    def logits(model, pixels):
        return jax.vmap(model)(pixels.reshape(len(pixels), -1))

    def losses(model, batch):
        return optax.softmax_cross_entropy_with_integer_labels(logits(model, batch[0]), batch[1])

    model = eqx.nn.MLP(64, 10, 64, 1, key=KEY)
    algorithm = dre_jax.masked_ensemble(losses, optax.adam(0.01), density=1.0)
    state, step = algorithm.init(KEY, model), jax.jit(algorithm.step)
    for _ in range(100):
        state, _ = step(KEY, state, (IMAGES[:900] / 255, LABELS[:900]))
    module, members = as_module(logits, model), algorithm.params(state)
    raw = Ensemble.from_members(module, members, **DIGITS)
    images, labels = IMAGES[1300:], LABELS[1300:]
    expected = eqx.filter_vmap(lambda member: logits(member, images / 255))(members)
    assert_allclose(raw.member_logits(images), expected, atol=1e-4)

    ensemble = raw.calibrate(IMAGES[900:1300], LABELS[900:1300].astype(str))
    probs = ensemble.predict_proba(images)
    assert (
        dre_jax.metrics.ece(probs, labels)
        < 0.08
        < dre_jax.metrics.ece(raw.predict_proba(images), labels)
    )
    ensemble.save(tmp_path / "model.safetensors")
    found = dre_jax.load(tmp_path / "model.safetensors", module=module).predict(
        images, coverage=0.8
    )
    assert_allclose(found.probs, probs, atol=1e-6)
    assert found.unsure.mean() == pytest.approx(0.2, abs=0.1)
    assert_allclose(in_onnx(ensemble, tmp_path / "model.onnx", images), probs, atol=1e-4)


def linen_members():
    def init(key):
        return Perceptron(10).init(key, IMAGES[:1] / 255, train=False)

    return jax.vmap(init)(jax.random.split(KEY))


def test_features_are_what_the_last_layers_read():
    variables = linen_members()
    ensemble = Ensemble.from_members(Perceptron(10), variables, mean=0.5, std=0.25, **DIGITS)
    pixels = (IMAGES[:70].reshape(70, -1) / 255 - 0.5) / 0.25
    hidden = np.maximum(pixels @ np.array(variables["params"]["Dense_0"]["kernel"]), 0)
    assert_allclose(ensemble.features(IMAGES[:70]), np.hstack(hidden), rtol=1e-4, atol=1e-5)


def test_members_of_another_shape_are_refused():
    for params in (linen_members()["params"], jax.tree.map(lambda x: x[0], linen_members())):
        with pytest.raises(UserError, match="with a leading member axis"):
            Ensemble.from_members(Perceptron(10), params, **DIGITS)


def test_a_calibrator_from_the_command_is_taken_and_a_run_is_never_overwritten(
    finished_run, tmp_path
):
    folder, ensemble = finished_run
    assert main(["calibrate", str(folder), "--out", str(tmp_path), "--pooling", "median"]) == 0
    ensemble.with_calibrator(tmp_path).save(tmp_path / "median.safetensors")
    fitted = dre_jax.calibration.load_calibrator(tmp_path)
    expected = fitted.predict_proba(ensemble.member_logits(IMAGES[:9]))
    assert_allclose(
        dre_jax.load(tmp_path / "median.safetensors").predict_proba(IMAGES[:9]), expected, atol=1e-5
    )
    for path, cause in (
        (folder / "model.safetensors", "belongs to a run"),
        (tmp_path / "results.json", "exists"),
    ):
        with pytest.raises(UserError, match=cause):
            ensemble.save(path)
    with pytest.raises(UserError, match="fitted on 3 members"):
        Ensemble.from_members(Perceptron(10), linen_members(), **DIGITS).with_calibrator(fitted)


class Head(nn.Module):
    @nn.compact
    def __call__(self, features, train):
        return nn.Dense(10)(features)


@pytest.mark.slow
def test_members_share_a_trunk_in_training_in_the_file_and_in_onnx(tmp_path):
    def trunk(weights):
        return as_module(lambda w, x: jnp.tanh(x.reshape(len(x), -1) @ w), weights)

    weights = np.float32(np.random.default_rng(0).normal(size=(64, 300)) / 8)
    settings = {"train.epochs": 4, "data.mean": 0.5, "data.std": 0.5, "method.density": 1.0}
    ensemble = dre_jax.fit(
        settings, tmp_path, data=(IMAGES, LABELS), module=SharedTrunk(trunk(weights), Head())
    )
    assert ensemble.results["test"]["ensemble"]["accuracy"] > 0.85
    assert ensemble.results["cost"]["multiply_adds"]["kept"] == 64 * 300 + 3000

    # The file brings the trunk's weights, whatever the module would start with.
    loaded = dre_jax.load(tmp_path, module=SharedTrunk(trunk(0 * weights), Head()))
    shared = np.tanh((IMAGES[:9].reshape(9, -1) / 127.5 - 1) @ weights)
    logits = [
        shared @ m.params["Dense_0/kernel"] + m.params["Dense_0/bias"] for m in loaded.members
    ]
    expected = softmax(np.mean(logits, axis=0) / loaded.calibrator.temperature, axis=-1)
    assert_allclose(loaded.predict_proba(IMAGES[:9]), expected, atol=1e-4)
    detector = sum(array.nbytes for array in loaded.decision.to_stored()[1].values())
    assert (tmp_path / "model.safetensors").stat().st_size < 1.5 * weights.nbytes + detector
    assert_allclose(in_onnx(loaded, tmp_path / "a.onnx", IMAGES[:9]), expected, atol=1e-4)
    assert [node.op_type for node in onnx.load(tmp_path / "a.onnx").graph.node].count("Tanh") == 1
    with pytest.raises(UserError, match="not the one"):
        dre_jax.load(tmp_path, module=SharedTrunk(trunk(weights[:, :9]), Head()))
