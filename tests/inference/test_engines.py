import dataclasses

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from PIL import Image

import dre_jax
from dre_jax import UserError, xla
from dre_jax.calibration import Calibrator, fit_calibrator
from dre_jax.calibration.decision import Decision
from dre_jax.calibration.stage import Recipe
from dre_jax.data.transforms.preprocess import Preprocessing
from dre_jax.inference.engines import make_engine
from dre_jax.inference.onnx.ensemble_graph import to_onnx
from dre_jax.inference.prediction import FittedTarget
from dre_jax.main import main
from dre_jax.models.backbones import Backbone
from dre_jax.models.network import Network, Variables
from dre_jax.models.vit import ViT
from tests.helpers import Perceptron, picture, refusal, write_image

pytestmark = pytest.mark.slow


def random_ensemble(module, shape=(9, 12, 3), members=2, density=0.25, **preprocessing):
    network = Network(module, Preprocessing(shape, (0.4,) * 3, (0.3,) * 3, **preprocessing), 3)
    random = np.random.default_rng(0)

    def draw(path, leaf):
        if not path.endswith("kernel"):
            low, high = (0.7, 1.5) if path.endswith(("var", "scale")) else (-0.2, 0.2)
            return np.float32(random.uniform(low, high, leaf.shape))
        kept = random.normal(size=leaf.shape) * (random.random(leaf.shape) < density)
        return np.float32(kept / np.sqrt(density * np.prod(leaf.shape[:-1])))

    variables = [
        Variables(
            *({path: draw(path, leaf) for path, leaf in own.items()} for own in network.shapes)
        )
        for _ in range(members)
    ]
    calibrator = Calibrator(*Recipe("logit_mean", "pool"), members, 3)
    return dre_jax.Ensemble(
        network,
        None,
        variables,
        [FittedTarget("", ("a", "b", "c"), decision=Decision(calibrator))],
        engine="xla",
    )


def in_onnx(ensemble, images):
    return onnxruntime.InferenceSession(to_onnx(ensemble)).run(None, {"images": images})[0]


def assert_all_agree(ensemble, sparse=True):
    images = picture(0, (5, *ensemble.network.preprocess.image_shape))
    assert_allclose(in_onnx(ensemble, images), ensemble.predict_proba(images), atol=1e-4)
    if sparse:
        engine, expected = (
            dataclasses.replace(ensemble, engine="sparse"),
            ensemble.member_logits(images),
        )
        assert np.ptp(expected, axis=1).max() > 1e-3
        # The second call reuses the workspace, whose padding must still be 0.
        for count in (5, 1):
            assert_allclose(engine.member_logits(images[:count]), expected[:, :count], 1e-4, 1e-4)


def test_a_trained_model_is_the_same_in_every_engine(finished_run, tmp_path):
    folder, images = finished_run[0], np.load(finished_run[0] / "mistakes.npz")["images"]
    expected = dre_jax.load(folder, engine="xla").predict_proba(images)
    assert_allclose(
        dre_jax.load(folder, engine="sparse").predict_proba(images), expected, atol=1e-4
    )
    assert main(["export", str(folder), "--onnx", str(tmp_path / "new/model.onnx")]) == 0
    onnx.checker.check_model(tmp_path / "new/model.onnx", full_check=True)
    session = onnxruntime.InferenceSession(tmp_path / "new/model.onnx")
    for count in (1, len(images)):
        assert_allclose(
            session.run(None, {"images": images[:count]})[0], expected[:count], atol=1e-4
        )


@pytest.mark.parametrize(
    ("backbone", "options"),
    [
        (Backbone("resnet18", 3, False, 4, "cifar"), {"shape": (32, 32, 3)}),
        (Backbone("resnet50", 3, True, 4, "imagenet"), {"shape": (45, 38, 3), "members": 1}),
        (Backbone("resnet8", 3, True, 4, "strided"), {"crop_size": 14}),
        (Backbone("wrn28_10", 3, True, 10), {"members": 1}),
        (Backbone("resnet9", 3, False, 4), {"shape": (21, 32, 3), "members": 1}),
        (Backbone("fast_resnet", 3, True, 8), {"shape": (21, 32, 3), "members": 1, "density": 0.6}),
        (Backbone("mnist_net", 3, False, 4), {"members": 1}),
        (Backbone("whitened_net", 3, True, 8), {"shape": (21, 32, 3), "mirror": True}),
        (Backbone("whitened_net", 3, True, 8, "strided"), {"shape": (28, 28, 3), "members": 1}),
    ],
)
def test_backbones(backbone, options):
    assert_all_agree(random_ensemble(backbone.build(), **options))


def test_mirrored_views_average_the_logits_of_an_image_and_its_mirror_image():
    images = picture(0, (5, 9, 12, 3))
    plain, mirrored = (random_ensemble(Perceptron(), mirror=each) for each in (False, True))
    expected = (plain.member_logits(images) + plain.member_logits(images[:, :, ::-1])) / 2
    assert_allclose(mirrored.member_logits(images), expected, atol=1e-5)


def test_the_retinopathy_network_is_exported():
    module = Backbone("retinopathy_net", 3, True, 8).build()
    assert_all_agree(random_ensemble(module, (40, 40, 3), density=0.9), sparse=False)


class OneConvolution(nn.Module):
    kernel: tuple
    strides: tuple
    padding: object

    @nn.compact
    def __call__(self, images, train):
        x = nn.relu(nn.Conv(6, self.kernel, self.strides, self.padding)(images))
        return nn.Dense(3)(x.mean(axis=(1, 2)))


@settings(max_examples=12)
@given(
    st.tuples(st.integers(1, 6), st.integers(1, 6)),
    st.tuples(st.integers(1, 3), st.integers(1, 3)),
    st.sampled_from(["SAME", "VALID", 1, ((3, 0), (0, 2))]),
    st.tuples(st.integers(6, 20), st.integers(6, 20), st.just(3)),
)
def test_any_convolution(kernel, strides, padding, shape):
    assert_all_agree(random_ensemble(OneConvolution(kernel, strides, padding), shape, 1, 0.8))


class SharedBranch(nn.Module):
    """The first layer's result is used twice, so its ReLU must not be fused into it."""

    @nn.compact
    def __call__(self, images, train):
        x = nn.Conv(4, (3, 3))(images)
        return nn.Dense(3)((nn.Conv(4, (3, 3))(nn.relu(x)) + x).mean(axis=(1, 2)))


@pytest.mark.parametrize("module", [Perceptron(), SharedBranch()])
def test_a_users_plain_modules(module):
    assert_all_agree(random_ensemble(module, members=1))


class Assorted(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        x = nn.gelu(nn.Conv(6, (3, 3), kernel_dilation=2, feature_group_count=3)(images))
        x = nn.avg_pool(nn.leaky_relu(nn.GroupNorm(2)(x)), (2, 2), (2, 2)).reshape(len(x), -1, 6)
        x = jnp.concatenate([jnp.ones((len(x), 1, 6)), nn.silu(x)], axis=1)
        x = nn.LayerNorm()(x + nn.MultiHeadDotProductAttention(2)(x))
        return nn.Dense(3)(x[:, 0])


@pytest.mark.parametrize("module", [ViT(3, 8, depth=2, affine=True), Assorted()])
def test_other_modules_export_and_fall_back_to_xla(module):
    ensemble = random_ensemble(module, members=1)
    assert_all_agree(ensemble, sparse=False)
    assert dataclasses.replace(ensemble, engine="auto").engine_name == "xla"
    with pytest.raises(UserError, match="does not cover this model"):
        dataclasses.replace(ensemble, engine="sparse").predict_proba(picture(0)[None])


@pytest.mark.parametrize(
    "recipe",
    [
        Recipe("prob_mean", "joint"),
        Recipe("median", "calibrate_then_pool", "ets"),
        Recipe("trimmed_mean", "pool_then_calibrate", "irova_ts"),
        Recipe("logit_mean", "calibrate_then_pool", "irova"),
    ],
)
def test_onnx_holds_every_pooling_and_calibrator(recipe):
    ensemble, images = random_ensemble(Perceptron(), members=5), picture(1, (90, 9, 12, 3))
    logits = ensemble.member_logits(images)
    labels = (2 * logits.mean(axis=0) + np.random.default_rng(0).gumbel(size=(90, 3))).argmax(
        axis=1
    )
    calibrator = fit_calibrator(logits, labels, **recipe._asdict())
    assert_all_agree(ensemble.with_calibrator(calibrator), sparse=False)


def test_what_onnx_lacks_is_named():
    class Sorting(nn.Module):
        @nn.compact
        def __call__(self, images, train):
            return jnp.cumsum(nn.Dense(3)(images.mean(axis=(1, 2))), axis=1)

    with pytest.raises(UserError, match="uses cumsum"):
        to_onnx(random_ensemble(Sorting()))


@pytest.mark.skipif(not xla.on_cpu(), reason="auto leaves a GPU to XLA")
def test_auto_follows_the_density_and_numba(monkeypatch, finished_run, capsys, tmp_path):
    def chosen(density):
        ensemble = random_ensemble(OneConvolution((3, 3), (1, 1), "SAME"), density=density)
        return dataclasses.replace(ensemble, engine="auto").engine_name

    assert (chosen(0.05), chosen(1.0)) == ("sparse", "xla")
    monkeypatch.setattr("dre_jax.cpu.has_numba", lambda: False)
    assert chosen(0.05) == "xla"
    write_image(photo := tmp_path / "a.png", picture(0))
    assert "needs Numba" in refusal(capsys, "predict", finished_run[0], photo, "--engine", "sparse")


def test_the_command_leaves_a_few_photos_to_xla(monkeypatch, finished_run, tmp_path):
    def noting(name, *arguments):
        asked.append(name)
        return make_engine("xla", *arguments)

    asked = []
    monkeypatch.setattr("dre_jax.inference.ensemble.make_engine", noting)
    Image.fromarray(picture(0)).save(photo := tmp_path / "a.png")
    for arguments in ([photo], [tmp_path], [photo] * 33, [photo, "--engine=sparse"]):
        assert main(["predict", str(finished_run[0]), *map(str, arguments)]) == 0
    assert asked == ["xla", "auto", "auto", "sparse"]


def test_new_batch_sizes_rarely_compile(monkeypatch):
    chex.clear_trace_counter()
    ensemble = random_ensemble(Perceptron())
    counted = jax.jit(chex.assert_max_traces(ensemble.network.outputs, 2))
    monkeypatch.setitem(vars(ensemble.network), "compiled_outputs", counted)
    for count in range(9, 33):
        assert len(ensemble.predict_proba(picture(0, (count, 9, 12, 3)))) == count


def test_the_cost_in_the_results(finished_run):
    folder, ensemble = finished_run
    cost, layers = ensemble.results["cost"], ensemble.results["sparsity"]["layers"]
    kept = sum(np.count_nonzero(array) for m in ensemble.members for array in m.params.values())
    dense = 9 * (4 + 2 * 16 + 32 + 64 + 128 + 256) + (32 + 128) + 160
    dense += 2 * (3 * 4 + 3 * 8 + 3 * 16) + 10  # BatchNorm's scales and biases, and the head's.
    assert cost["parameters"] == {"dense": dense, "kept": kept, "trunk": 0}
    assert layers[0]["multiply_adds"] == 8 * 8 * 9 * 4
    assert cost["multiply_adds"]["kept"] == sum(
        sum(layer["kept"]) * layer["multiply_adds"] / layer["weights"] for layer in layers
    )
    assert cost["file_bytes"] == (folder / "model.safetensors").stat().st_size
    assert list(cost["latency_seconds"]["xla"]) == ["1", "32"]
