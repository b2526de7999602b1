import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import softmax

from dre_jax import DreWarning, dro_cross_entropy, dro_loss, dro_weights

LOSSES = jnp.array([0.0, 1.0, 2.0])
LOGITS = jnp.array([[2, 0, -1], [0, 1, 0], [-1, 3, 0.5], [0, 0, 0]])
LABELS = jnp.array([0, 1, 2, 1])


def test_known_weights_loss_and_gradients():
    weights = [0.090031, 0.244728, 0.665241]
    assert_allclose(dro_weights(LOSSES, 1.0), weights, atol=1e-6)
    assert_allclose(dro_loss(LOSSES, 1.0), 1.575210, atol=1e-6)
    assert_allclose(jax.grad(dro_loss)(LOSSES, 1.0), [-0.051787, 0.103958, 0.947828], atol=1e-6)
    assert_allclose(jax.grad(dro_loss)(LOSSES, 1.0, stop_gradient=True), weights, atol=1e-6)


def test_cross_entropy_has_the_authors_values():
    assert_allclose(dro_cross_entropy(LOGITS, LABELS, 0.5), 2.476377, atol=1e-6)
    assert_allclose(dro_cross_entropy(LOGITS, LABELS, 10), 1.191758, atol=1e-6)
    gradient = jax.grad(dro_cross_entropy)(LOGITS, LABELS, 0.5)
    assert_allclose(gradient[2], [0.019184, 1.047386, -1.066570], atol=2e-6)
    assert_allclose(dro_cross_entropy(LOGITS, jax.nn.one_hot(LABELS, 3), 0.5), 2.476377, atol=1e-6)


@given(st.lists(st.floats(0, 50, width=32), min_size=5, max_size=5), st.floats(0.1, 1e4))
def test_matches_the_formula(losses, lam):
    losses = np.array(losses)
    weights = softmax(losses / lam)
    value, gradient = jax.value_and_grad(dro_loss)(jnp.float32(losses), lam)
    assert_allclose(value, weights @ losses, rtol=1e-4, atol=1e-5)
    assert_allclose(gradient, weights * (1 + (losses - weights @ losses) / lam), atol=1e-4)


def test_infinite_lam_in_a_traced_vector_is_the_mean():
    function = jax.jit(jax.vmap(jax.value_and_grad(dro_loss, (0, 1)), (None, 0)))
    values, (gradients, lam_gradients) = function(LOSSES, jnp.array([jnp.inf, 1, 0, 1e-30]))
    assert_allclose(values, [1, 1.575210, 2, 2], atol=1e-6)
    assert_allclose(gradients[0], 1 / 3, atol=1e-7)
    # dL/dλ is minus the weighted variance over λ².
    assert_allclose(lam_gradients, [0, -0.424405, 0, 0], atol=1e-6)


def test_one_lam_for_each_row():
    assert_allclose(dro_loss(jnp.stack([LOSSES] * 2), jnp.array([jnp.inf, 1])), [1, 1.57521], 1e-6)


@pytest.mark.parametrize("lam", [1e-30, 0])
def test_vanishing_lam_is_the_maximum(lam):
    assert dro_loss(LOSSES, lam) == 2
    assert dro_loss(LOSSES + 1e4, lam) == 10002


def test_large_and_half_precision_losses():
    assert_allclose(dro_loss(LOSSES + 1e4, 1.0), 10001.5752, rtol=1e-7)
    value = dro_loss(LOSSES.astype(jnp.bfloat16), 1.0)
    assert value.dtype == jnp.float32
    assert_allclose(value, 1.575210, atol=1e-6)


@pytest.mark.parametrize(("top", "lam"), [(1e4, 6e-4), (2.3, 1e-30)])
def test_tied_losses_share_the_gradient(top, lam):
    for gradient in (jax.grad(dro_loss), jax.jit(jax.grad(dro_loss))):
        assert_allclose(gradient(jnp.array([0, top, top, top]), lam), [0, *[1 / 3] * 3], atol=1e-6)


def test_hidden_examples_have_no_effect():
    where = jnp.array([True, True, True, False])
    value, gradient = jax.value_and_grad(dro_loss)(jnp.append(LOSSES, jnp.nan), 1.0, where=where)
    assert_allclose(value, 1.575210, atol=1e-6)
    assert_allclose(gradient, [-0.051787, 0.103958, 0.947828, 0], atol=1e-6)

    function = jax.value_and_grad(dro_cross_entropy)
    value, gradient = function(LOGITS.at[3].set(jnp.nan), LABELS.at[3].set(-1), 1.0, where=where)
    expected, expected_gradient = function(LOGITS[:3], LABELS[:3], 1.0)
    assert_allclose(value, expected, rtol=1e-6)
    assert_allclose(gradient, jnp.pad(expected_gradient, ((0, 1), (0, 0))), rtol=1e-6)


@pytest.mark.parametrize("lam", [0.0, 1.0, np.inf])
def test_everything_hidden_is_zero(lam):
    value, gradient = jax.value_and_grad(dro_loss)(LOSSES * jnp.nan, lam, where=jnp.zeros(3, bool))
    assert value == 0
    assert gradient.tolist() == [0, 0, 0]


@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_out_of_range_is_not_silent(label):
    assert jnp.isnan(dro_cross_entropy(LOGITS, LABELS.at[0].set(label), 1.0))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: dro_loss(LOSSES, -1.0), "lam"),
        (lambda: dro_loss(1.0, 1.0), "single number"),
        (lambda: dro_loss(LOSSES, 1.0, where=jnp.ones(2, bool)), "where"),
        (lambda: dro_loss(LOGITS, jnp.ones(3)), "lam has shape"),
        (lambda: dro_cross_entropy(LOGITS, LABELS[:, None], 1.0), "labels"),
    ],
)
def test_mistakes_are_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


POINTS = jax.random.normal(jax.random.key(0), (64, 2))
SIDES = (POINTS[:, 0] > POINTS[:, 1]).astype(int)


def descend(apply, params):
    optimiser = optax.sgd(1.0, momentum=0.9)

    @jax.jit
    def step(params, state):
        gradients = jax.grad(lambda p: dro_cross_entropy(apply(p, POINTS), SIDES, 1.0))(params)
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(params, updates), state

    state = optimiser.init(params)
    for _ in range(100):
        params, state = step(params, state)
    return apply(params, POINTS)


def in_plain_jax():
    return descend(lambda weights, x: x @ weights, jnp.zeros((2, 2)))


def in_linen():
    return descend(nn.Dense(2).apply, nn.Dense(2).init(jax.random.key(0), POINTS))


def in_nnx():
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    optimiser = nnx.Optimizer(model, optax.sgd(1.0, momentum=0.9), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimiser):
        optimiser.update(model, nnx.grad(lambda m: dro_cross_entropy(m(POINTS), SIDES, 1.0))(model))

    for _ in range(100):
        step(model, optimiser)
    return model(POINTS)


@pytest.mark.parametrize("loop", [in_plain_jax, in_linen, in_nnx])
def test_trains_in_other_loops(loop):
    assert (loop().argmax(axis=-1) == SIDES).mean() >= 0.98


def test_likely_slips_keep_their_result_and_warn():
    with pytest.warns(DreWarning, match=r"shape \(3, 1\)"):
        assert_allclose(dro_loss(LOSSES[:, None], 1.0), LOSSES)
    with pytest.warns(DreWarning, match="where holds floats"):
        assert dro_loss(LOSSES, np.inf, where=jnp.array([0.0, 0.1, 0.9])) == 1.5


@pytest.mark.parametrize(
    ("lam", "stop_gradient", "temperature"),
    [(1, True, 2), (2, True, 1.5), (10, True, 1.1), (500, True, 1.002), (50, False, 1 + 2 / 50)],
)
def test_at_its_optimum_the_loss_is_a_temperature(lam, stop_gradient, temperature):
    # Twenty inputs with free logits. Each occurs with every label, as often as that is true.
    truth = np.random.default_rng(0).normal(size=(20, 4))
    shares = softmax(truth, axis=-1).ravel()

    def loss(logits):
        losses = -jax.nn.log_softmax(logits).ravel()
        return dro_loss(losses, lam, weights=shares, stop_gradient=stop_gradient)

    found = jax.lax.fori_loop(0, 3000, lambda _, z: z - 10 * jax.grad(loss)(z), jnp.zeros((20, 4)))
    expected = softmax(truth / temperature, axis=-1)
    assert_allclose(softmax(found, axis=-1), expected, atol=1e-5 if stop_gradient else 1e-3)


@pytest.mark.parametrize("lam", [0.0, 0.5, np.inf])
def test_the_loss_over_slices_is_that_of_their_means(lam):
    random = np.random.default_rng(0)
    losses, weights, slices = random.random((3, 9)), random.random(9), np.array([0, 0, 3] * 3)
    means = np.stack(
        [np.average(losses[:, slices == s], 1, weights[slices == s]) for s in (0, 3)], 1
    )

    def loss(losses):
        return dro_loss(losses, lam, weights=weights, slices=slices, num_slices=5)

    np.testing.assert_allclose(jax.jit(jax.vmap(loss))(losses), dro_loss(means, lam), rtol=1e-5)
    gradient = jax.grad(loss)(losses[0])
    assert np.isfinite(gradient).all()
    np.testing.assert_allclose(gradient.sum(), 1, rtol=1e-5)


def test_a_stray_slice_is_not_passed_over():
    losses, slices = np.array([1.0, np.nan, 3.0]), np.array([0, 7, 1])
    assert dro_loss(losses, np.inf, slices=slices, num_slices=2, where=slices < 7) == 2
    assert np.isnan(dro_loss(np.ones(3), 1.0, slices=slices, num_slices=2))
    with pytest.raises(ValueError, match="num_slices"):
        dro_loss(losses, 1.0, slices=slices)
