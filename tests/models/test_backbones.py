import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.fft import dctn

from dre_jax import UserError
from dre_jax.cpu import pointwise
from dre_jax.data.transforms.preprocess import Preprocessing
from dre_jax.models.backbones import Backbone
from dre_jax.models.convolutional import cosine_filters
from dre_jax.models.counts import kernel_shapes
from dre_jax.models.layers import conv, halved
from dre_jax.models.network import Network
from tests.helpers import Perceptron


def network(module, side=32, classes=10):
    return Network(module, Preprocessing((side, side, 3), (0.5,) * 3, (0.25,) * 3), classes)


@pytest.mark.parametrize(
    ("depth", "entries"),
    [(18, 11_164_352), (34, 21_265_088), (50, 23_467_712), (101, 42_407_616), (152, 58_005_184)],
)
def test_kernel_entries(depth, entries):
    params = network(Backbone(f"resnet{depth}", 10).build()).shapes.params
    assert list(kernel_shapes(params)) == list(params)
    assert sum(map(math.prod, kernel_shapes(params).values())) == entries


@pytest.mark.parametrize(
    ("backbone", "shape", "parameters"),
    [
        (Backbone("wide_resnet50_2", 1000, True, stem="imagenet"), (224, 224, 3), 68_883_240),
        (Backbone("wide_resnet101_2", 1000, True, stem="imagenet"), (224, 224, 3), 126_886_696),
        (Backbone("wrn28_10", 10, True), (32, 32, 3), 36_479_194),
        (Backbone("resnet9", 10, True), (32, 32, 3), 6_573_130),
        (Backbone("mnist_net", 10, True), (28, 28, 1), 1_199_882),
        (Backbone("lenet", 10, True), (28, 28, 1), 1_199_882),
        # The authors' counts, less the biases that a BatchNorm cancels.
        (Backbone("fast_resnet", 10, True), (32, 32, 3), 2_276_224 - 1_344),
        (Backbone("retinopathy_net", 2, True), (512, 512, 3), 2_697_346 - 1_760),
    ],
)
def test_well_known_sizes(backbone, shape, parameters):
    net = Network(backbone.build(), Preprocessing(shape, (0,), (1,)), backbone.classes)
    assert sum(leaf.size for leaf in net.shapes.params.values()) == parameters


def test_multiply_adds_of_resnet50():
    counts = network(Backbone("resnet50", 10).build()).multiply_adds
    assert sum(counts.values()) == pytest.approx(1.298e9, rel=4e-4)
    assert next(iter(counts.items())) == ("stem/kernel", 32 * 32 * 27 * 64)


def test_the_imagenet_resnet50_has_the_well_known_size():
    net = network(Backbone("resnet50", 1000, affine=True, stem="imagenet").build(), 224, 1000)
    assert sum(leaf.size for leaf in net.shapes.params.values()) == 25_557_032
    assert sum(net.multiply_adds.values()) == pytest.approx(4.089e9, rel=1e-3)


@pytest.mark.parametrize("stride", [1, 2])
def test_the_pointwise_product_is_a_convolution(stride):
    images = jax.random.normal(jax.random.key(0), (2, 5, 4, 3))
    layer = conv(6, 1, stride, name="a")
    plain, params = layer.init_with_output(jax.random.key(1), images)
    with nn.intercept_methods(pointwise.intercept):
        assert_allclose(layer.apply(params, images), plain, atol=1e-5)
        assert "conv" not in str(jax.make_jaxpr(layer.apply)(params, images))


def test_the_whitening_filters_are_the_cosine_transform_from_its_smoothest_wave_on():
    patch = np.random.default_rng(0).normal(size=(4, 4, 3))
    found, expected = np.tensordot(patch, cosine_filters(4, 3, 48), 3), dctn(patch, norm="ortho")
    assert_allclose(np.sort(found), np.sort(expected, axis=None), atol=1e-5)
    assert_allclose(found[:3], [expected[0, 0, 0], expected[0, 1, 0], expected[1, 0, 0]], atol=1e-5)


@pytest.mark.parametrize("sides", [(4, 6), (7, 3), (1, 1)])
def test_pooling_is_the_same_in_training_and_prediction(sides):
    x = jax.random.normal(jax.random.key(0), (2, *sides, 3))
    assert_allclose(halved(x, train=True), halved(x, train=False))


class WithoutTrain(nn.Module):
    def __call__(self, images):
        return images


class WithoutKernel(nn.Module):
    def __call__(self, images, train):
        return jnp.zeros((len(images), 10))


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (object(), "an instance of flax.linen.Module"),
        (WithoutTrain(), r"module\(images, train=...\)"),
        (WithoutKernel(), "no parameter named 'kernel'"),
        (Perceptron(classes=3), "each of the 10 classes"),
    ],
)
def test_modules_that_break_the_contract(module, cause):
    with pytest.raises(UserError, match=cause):
        Network.of_own(module, Preprocessing((32, 32, 3), (0.5,) * 3, (0.25,) * 3), 10)
