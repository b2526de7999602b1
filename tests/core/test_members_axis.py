"""Objectives that couple members, attention layers, and members over devices."""

import math
import os

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from scipy.special import softmax

from dre_jax import MEMBER_AXIS, Losses, masked_ensemble
from dre_jax.core.leaves import named_arrays
from tests.helpers import python

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32)
PARAMS = {"w": np.ones((4, 4), np.float32), "v": np.ones(4, np.float32)}


def losses(params, x):
    outputs = x @ params["w"] @ params["v"]
    return Losses((outputs - x[:, 0]) ** 2, aux=outputs)


def negative_correlation(batch, member, context):
    others = jax.lax.stop_gradient(jax.lax.pmean(batch.aux, MEMBER_AXIS))
    return jnp.mean(batch.losses - 0.5 * (batch.aux - others) ** 2), {}


def coupled(**options):
    options = {"members": 4, "density": 2.0, "trained": True} | options
    return masked_ensemble(losses, optax.sgd(0.01), objective=negative_correlation, **options)


def test_negative_correlation_learning_equals_numpys():
    algorithm = coupled()
    state = algorithm.init(KEY, PARAMS)
    hidden = X @ np.asarray(algorithm.params(state)["w"])
    outputs = hidden.sum(axis=2)
    slopes = 2 * (outputs - X[None, :, 0]) - (outputs - outputs.mean(axis=0))
    stepped = jax.jit(algorithm.step)(KEY, state, X)[0].members.trained["v"]
    assert_allclose(stepped, 1 - 0.01 * np.mean(slopes[..., None] * hidden, axis=1), rtol=1e-4)


def test_chunks_of_coupled_members_are_refused_by_name():
    algorithm = coupled(member_chunk=2)
    with pytest.raises(ValueError, match="MEMBER_AXIS needs"):
        algorithm.step(KEY, algorithm.init(KEY, PARAMS), X)


def test_the_effective_number_of_examples():
    algorithm = masked_ensemble(losses, optax.sgd(0.0), lams=(math.inf, 2.0))
    info = algorithm.step(KEY, algorithm.init(KEY, PARAMS), X)[1]
    weights = softmax(np.asarray(info.losses[1]) / 2)
    assert_allclose(info.figures["effective_examples"], [16, 1 / (weights @ weights)], rtol=1e-4)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.MultiHeadAttention(8).init(KEY, jnp.ones((1, 3, 32))),
        lambda: nnx.state(nnx.MultiHeadAttention(8, 32, rngs=nnx.Rngs(0))),
        lambda: [eqx.nn.MultiheadAttention(8, 32, key=KEY), eqx.nn.Conv2d(8, 5, 2, key=KEY)],
    ],
)
def test_equal_fan_ins_get_equal_scales_and_biases_are_left(make):
    algorithm = masked_ensemble(losses, optax.sgd(0.1), weights="signed_constant")
    state = algorithm.init(KEY, params := make())
    for path, given in named_arrays(params).items():
        assert (path in state.members.trained) == ("bias" not in path)
        expected = abs(given) if "bias" in path else math.sqrt(2 / 32)
        assert_allclose(abs(state.frozen[path]), expected, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_members_over_devices_without_a_mesh_being_set(kind):
    code = f"""
import chex, jax, optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
from dre_jax import masked_ensemble, topk_mask
from tests.core.test_members_axis import KEY, PARAMS, X, coupled, losses
mesh = jax.make_mesh((4,), ("m",), (AxisType.{kind},))
spread = lambda tree: jax.device_put(tree, NamedSharding(mesh, P("m")))
masks = jax.jit(jax.vmap(lambda scores: topk_mask(scores, 0.5)))
chex.assert_trees_all_equal(*jax.device_get((masks(spread(X)), masks(X))))
in_turn = masked_ensemble(losses, optax.adam(0.01), members=8, density=4.0, member_chunk=1)
for algorithm in (coupled(), in_turn):
    start, step = algorithm.init(KEY, PARAMS), jax.jit(algorithm.step)
    state = start._replace(members=spread(start.members))
    found = step(KEY, state, X)
    assert found[0].members.trained["w"].sharding.spec[0] == "m"
    assert jax.jit(algorithm.params)(found[0])["w"].sharding.spec[0] == "m"
    chex.assert_trees_all_close(*jax.device_get((found, step(KEY, start, X))), rtol=1e-4, atol=1e-5)
flops = [step.lower(KEY, each, X).compile().cost_analysis()["flops"] for each in (state, start)]
assert flops[0] < 0.4 * flops[1], flops
"""
    python(code, env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"})
