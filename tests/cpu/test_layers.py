import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dre_jax import xla
from dre_jax.cpu import convolution, ffi, layers, llvm, normalisation, rounding
from dre_jax.training import dispatch as hardware
from tests.helpers import noise, trained, trainer

pytestmark = pytest.mark.skipif(not xla.on_cpu(), reason="these kernels run on a CPU")


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def with_gradients(function, *inputs):
    def both(*inputs):
        out, pull_back = jax.vjp(function, *inputs)
        return out, pull_back(normal(9, *out.shape))

    return jax.jit(both)(*inputs)


def test_this_xla_accepts_the_calls():
    assert ffi.is_available()


@pytest.mark.parametrize("rounds", [False, True])
@pytest.mark.parametrize("density", [0, 0.05, 1])
@pytest.mark.parametrize(
    ("image", "kernel", "strides", "padding"),
    [
        ((3, 9, 7, 16), (3, 3, 16, 32), (1, 1), ((1, 1), (1, 1))),
        ((2, 8, 8, 32), (3, 3, 32, 128), (2, 2), "SAME"),
        ((5, 7, 7, 48), (1, 1, 48, 16), (2, 2), "VALID"),
        ((1, 6, 9, 16), (2, 5, 16, 48), (1, 3), ((0, 3), (4, 0))),
        ((3, 15, 13, 32), (1, 1, 32, 16), (1, 1), "VALID"),
        ((2, 9, 2, 16), (7, 7, 16, 16), (2, 3), ((3, 3), (3, 3))),
        ((1, 1, 1, 16), (3, 3, 16, 16), (1, 1), "SAME"),
        # These are large enough for Winograd's method.
        ((23, 11, 7, 16), (3, 3, 16, 48), (1, 1), "SAME"),
        ((70, 12, 12, 16), (3, 3, 16, 16), (1, 1), "SAME"),
        ((9, 9, 12, 144), (3, 3, 144, 128), (1, 1), ((0, 1), (3, 0))),
        ((12, 15, 16, 16), (5, 5, 16, 32), (2, 2), ((2, 2), (2, 2))),
    ],
)
def test_convolution_and_its_gradients_are_xlas(image, kernel, strides, padding, density, rounds):
    x, weights = normal(0, *image), normal(1, *kernel)
    weights *= np.random.default_rng(2).random(kernel) < density
    axes = ("NHWC", "HWIO", "NHWC")

    def xlas(x, w):
        return jax.lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=axes)

    ours = with_gradients(
        lambda x, w: convolution.general_dilated(x, w, strides, padding, rounds), x, weights
    )
    expected = with_gradients(xlas, x, weights)
    # A bfloat16 has 8 bits, and Winograd's weight gradient loses two more.
    tolerances = (5e-3, 5e-3, 2e-2) if rounds else (1e-5,) * 3
    pairs = zip(*map(jax.tree.leaves, (ours, expected)), tolerances, strict=True)
    for actual, right, tolerance in pairs:
        assert_allclose(actual, right, atol=tolerance * np.abs(right).max())


@pytest.mark.parametrize("rounds", [False, True])
@pytest.mark.parametrize("images", [4, 40, 170])
def test_each_member_has_its_own_kernel_and_the_cores_do_not_matter(monkeypatch, images, rounds):
    x, kernels = normal(0, images, 8, 8, 32), normal(1, 2, 3, 3, 32, 128)

    def convolved(kernel):
        return with_gradients(
            lambda *a: convolution.general_dilated(*a, (1, 1), "SAME", rounds), x, kernel
        )

    monkeypatch.setattr(xla, "cores", lambda: 1)
    alone = jax.device_get(convolved(kernels[1]))
    for cores in (3, 4):  # Uneven spans, and enough to split the output channels.
        monkeypatch.setattr(xla, "cores", lambda cores=cores: cores)
        together = jax.vmap(convolved)(kernels)
        jax.tree.map(lambda both, one: assert_array_equal(both[1], one), together, alone)


def test_a_rounded_product_sums_its_rounded_factors_exactly():
    def rounded(array):
        return array.astype(jnp.bfloat16).astype(np.float64)

    x, kernel = normal(0, 3, 5, 70), normal(1, 70, 9)
    out, (of_x, of_kernel) = with_gradients(rounding.dot_general, x, kernel)
    x, kernel, gradient = rounded(x), rounded(kernel), rounded(normal(9, *out.shape))
    assert_allclose(out, x @ kernel, atol=1e-5)
    assert_allclose(of_x, gradient @ kernel.T, atol=1e-5)
    assert_allclose(of_kernel, np.einsum("bti,bto->io", x, gradient), atol=1e-5)


@pytest.mark.parametrize("shape", [(7, 5), (33, 32, 32, 32)])
def test_batch_norm_and_its_gradients_are_flaxs(shape):
    inputs = 2 * normal(0, *shape) + 1, normal(1, shape[-1]), normal(2, shape[-1])

    def ours(x, scale, bias):
        return normalisation.normalise(x, *normalisation.statistics(x), scale, bias, 1e-5)

    def flaxs(x, scale, bias):
        variables = {"params": {"scale": scale, "bias": bias}}
        return nn.BatchNorm(use_running_average=False).apply(variables, x, mutable="batch_stats")[0]

    pairs = (jax.tree.leaves(with_gradients(function, *inputs)) for function in (ours, flaxs))
    for actual, expected in zip(*pairs, strict=True):
        assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


class Mixed(nn.Module):
    """Two convolutions that the kernels cover, and four that they must leave alone."""

    @nn.compact
    def __call__(self, images, train):
        x = nn.Conv(16, (3, 3))(images)
        for options in ({"kernel_dilation": 2}, {"feature_group_count": 2}, {"strides": 2}):
            x = nn.Conv(16, (3, 3), **options)(x)
            x = nn.tanh(nn.BatchNorm(use_running_average=not train)(x))
        x = nn.ConvTranspose(16, (2, 2))(nn.Conv(16, (3, 3), padding="CIRCULAR")(x))
        return nn.Dense(3)(x.mean(axis=(1, 2)))


@pytest.mark.parametrize("method", ["dre", "dense"])
@pytest.mark.slow
def test_training_is_the_same_with_and_without_the_kernels(monkeypatch, method):
    monkeypatch.setattr(layers, "LEAST_MULTIPLY_ADDS", 0)
    monkeypatch.setattr(layers, "LEAST_ACTIVATIONS", 0)
    swapped = []
    monkeypatch.setattr(
        convolution, "general_dilated", _counted(convolution.general_dilated, swapped)
    )

    def result(has_kernels):
        monkeypatch.setenv("DRE_CPU_KERNELS", str(int(has_kernels)))
        settings = {
            "method.name": method,
            "train.epochs": 1,
            "train.precision": "float32",
        }
        own = trainer(settings, data=noise(16, side=8), module=Mixed())
        return trained(own)

    expected = result(False)
    assert not swapped
    chex.assert_trees_all_close(result(True), expected, rtol=1e-3, atol=1e-5)
    assert len(swapped) == 2


@pytest.mark.skipif("+avx512bf16" not in llvm.FEATURES, reason="this CPU has no bfloat16")
@pytest.mark.slow
def test_rounded_products_change_training_a_little(monkeypatch):
    monkeypatch.setattr(layers, "LEAST_MULTIPLY_ADDS", 0)

    def result(precision):
        settings = {"method.name": "dense", "train.epochs": 1, "train.precision": precision}
        return jax.tree.leaves(trained(trainer(settings, data=noise(16, side=8), module=Mixed())))

    pairs = list(zip(result("bfloat16_products"), result("float32"), strict=True))
    assert not all(np.array_equal(*pair) for pair in pairs)
    for rounded, plain in pairs:
        assert_allclose(rounded, plain, rtol=0.02, atol=2e-3)


@pytest.mark.parametrize(
    ("features", "settings", "used"),
    [
        ("+avx512bf16 +sse4a", {}, "bfloat16_products"),
        ("+avx512bf16 +sse4a", {"precision": "float32"}, "float32"),
        ("+avx512bf16 +sse4a", {"precision": "bfloat16"}, "bfloat16"),
        ("+avx512bf16", {}, "float32"),
        ("+avx512bf16", {"precision": "bfloat16_products"}, "bfloat16_products"),
        ("+sse4a", {}, "float32"),
        ("+neon", {"precision": "bfloat16_products"}, "float32"),
    ],
)
def test_products_are_rounded_only_where_the_cpu_can(monkeypatch, features, settings, used):
    monkeypatch.setattr(llvm, "FEATURES", set(features.split()))
    assert hardware.precision_used(settings.get("precision", "auto"), jax.devices()[0]) == used


def _counted(function, calls):
    def counting(*arguments, **options):
        calls.append(function)
        return function(*arguments, **options)

    return counting


def test_an_error_in_a_kernel_reaches_the_caller():
    @ffi.custom_call
    def failing(value, out):
        raise MemoryError("no room")

    like = jax.ShapeDtypeStruct((1,), jnp.float32)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="no room"):
        failing(like, jnp.ones(1)).block_until_ready()
