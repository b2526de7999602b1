"""BatchEnsemble, Masksembles, MC dropout and Laplace, against their papers' definitions."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy
from numpy.testing import assert_allclose, assert_array_equal

import dre_jax
from dre_jax.methods.baselines import laplace_deviations
from tests.helpers import noise, trained, trainer

FIRST, LAST = "Dense_0/kernel", "Dense_1/kernel"


class Wide(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        hidden = nn.tanh(nn.Dense(400, use_bias=False)(images.reshape(len(images), -1)))
        return nn.Dense(3, use_bias=False)(hidden)


def build(name, **fields):
    settings = {"method.name": name, "augment.pad": 0, "train.weight_decay": 0} | fields
    return trainer(settings, module=Wide(), data=noise(8))


def test_a_step_of_batch_ensemble_is_the_papers_vectorised_one():
    own = build("batch_ensemble", **{"train.epochs": 1})
    start = own.initial_state().members.trained
    inputs, labels = (
        own.network.preprocess(own.data.train.images()).reshape(8, -1),
        own.data.train.labels,
    )

    def mean_loss(kernels, factors):
        def layer(x, path):
            r, s = jnp.split(factors[path][:, None], [x.shape[-1]], axis=-1)
            return ((x * r) @ kernels[path]) * s

        logits = layer(jnp.tanh(layer(inputs[None], FIRST)), LAST)
        return optax.softmax_cross_entropy(logits, np.eye(3)[labels][None]).mean()

    kernels = {path: start[path][0] for path in (FIRST, LAST)}
    factors = {path: start[f"{path}/factors"] for path in kernels}
    of_kernels, of_factors = jax.grad(mean_loss, (0, 1))(kernels, factors)
    after = trained(own).members.trained
    for path, kernel in kernels.items():
        assert_allclose(after[path], [kernel - 0.1 * of_kernels[path]] * 4, atol=1e-5)
        assert_allclose(after[f"{path}/factors"], factors[path] - 0.4 * of_factors[path], atol=1e-5)


@pytest.mark.parametrize("scale", [1, 2, 4])
def test_masksembles_overlap_as_the_paper_derives(scale):
    own = build("masksembles", **{"method.options": f"scale={scale}"})
    members = own.final_variables(trained(own))
    masks = np.array([member.params[LAST].any(axis=1) for member in members])
    assert masks.any(axis=0).all()
    assert dre_jax.metrics.mask_overlap(masks) == pytest.approx(1 / (2 * scale - 1), abs=0.05)
    both = masks[0] & masks[1]
    assert_allclose(members[0].params[LAST][both], members[1].params[LAST][both], rtol=1e-5)


def test_mc_dropout_trains_with_it_and_members_are_draws_of_one_network():
    own = build("mc_dropout", **{"method.options": "rate=0.25", "method.members": 20})
    state = trained(own)
    kernels = np.array([member.params[LAST] for member in own.final_variables(state)])
    kept = kernels.any(axis=2, keepdims=True)
    assert kept.mean() == pytest.approx(0.75, abs=0.02)
    assert_allclose(kernels, state.members.trained[LAST][0] * kept / 0.75, rtol=1e-5)
    # With the identity for a kernel, the layer's input shows.
    with nn.intercept_methods(own.method.layers):
        outputs = Holder(400).apply(
            {"params": {"Dense_1": {"kernel": np.eye(400)}}},
            jnp.ones((9, 400)),
            rngs={"dropout": jax.random.key(0)},
        )
    assert np.unique(outputs).tolist() == pytest.approx([0, 1 / 0.75])
    assert len(np.unique(outputs, axis=0)) == 9


class Holder(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.width, use_bias=False, name="Dense_1")(x)


def test_laplace_has_the_inverse_hessian_and_the_most_evident_prior():
    random = np.random.default_rng(0)
    features, kernel = random.normal(size=(500, 4)), 0.02 * random.normal(size=(4, 3))

    def loss(kernel):  # Near-even probabilities make the Kronecker factors exact.
        return jax.nn.logsumexp(0.5 * features @ kernel, axis=1).sum()

    hessian = np.float64(jax.hessian(loss)(kernel)).reshape(12, 12)

    def minus_evidence(prior):
        return prior * np.square(kernel).sum() + np.linalg.slogdet(hessian / prior + np.eye(12))[1]

    prior = scipy.optimize.minimize_scalar(minus_evidence, bounds=(1, 1e4)).x
    roots = laplace_deviations(
        kernel, features, 0.5 * features @ kernel, np.eye(12).reshape(12, 4, 3)
    )
    roots = roots.reshape(12, 12)
    assert_allclose(roots.T @ roots * prior, np.linalg.inv(hessian / prior + np.eye(12)), atol=0.01)


def test_laplaces_members_differ_only_in_the_last_layer():
    own = build("laplace")
    first, second, *_ = own.final_variables(trained(own))
    assert_array_equal(first.params[FIRST], second.params[FIRST])
    assert not np.allclose(first.params[LAST], second.params[LAST])
