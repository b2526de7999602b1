import math
import os

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from dre_jax import DreWarning, Losses, dro_loss, masked_ensemble
from tests.helpers import python

KEY = jax.random.key(0)
RANDOM = np.random.default_rng(0)
X = np.float32(RANDOM.normal(size=(64, 6)))
Y = np.sin(X[:, 0]) + X[:, 1]
PARAMS = {
    "hidden": {"w": np.float32(RANDOM.normal(size=(6, 50))) / 3, "b": np.full(50, 0.1, "f")},
    "out": np.float32(RANDOM.normal(size=(50, 1))) / 3,
}


def squares(params, batch):
    hidden = jnp.tanh(batch[0] @ params["hidden"]["w"] + params["hidden"]["b"][None])
    return ((hidden @ params["out"])[:, 0] - batch[1]) ** 2


def run(algorithm, params=PARAMS, batch=(X, Y), steps=100, **init):
    def scanned(state):
        return jax.lax.scan(lambda own, _: algorithm.step(KEY, own, batch), state, length=steps)

    return jax.jit(scanned)(algorithm.init(KEY, params, **init))


def test_a_step_equals_a_numpy_computation():
    weights, lams = np.float64(PARAMS["hidden"]["w"][:, :1]), (math.inf, 2.0)
    algorithm = masked_ensemble(
        lambda p, b: ((b[0] @ p)[:, 0] - b[1]) ** 2, optax.sgd(0.1), lams=lams, density=1.0
    )
    before = algorithm.init(KEY, np.float32(weights))
    after, info = algorithm.step(KEY, before, (X, Y))
    for slot, lam in enumerate(lams):
        scores = np.float64(before.members.trained[""][slot])
        errors = (X @ (weights * (abs(scores) > np.median(abs(scores)))))[:, 0] - Y
        q = softmax(errors**2 / lam)
        share = q * (1 + (errors**2 - q @ errors**2) / lam)
        gradient = np.sign(scores) * weights * (X.T @ (2 * share * errors))[:, None]
        assert_allclose(info.loss[slot], q @ errors**2, rtol=1e-5)
        assert_allclose(after.members.trained[""][slot], scores - 0.1 * gradient, atol=1e-5)


def test_by_default_matrices_are_masked_and_every_value_stays_as_given():
    algorithm = masked_ensemble(squares, optax.adam(0.01), density=0.9)
    state, info = run(algorithm)
    members = algorithm.params(state)
    assert np.all(info.loss[-1] < 0.3 * info.loss[0])
    assert_array_equal(members["hidden"]["b"], np.tile(PARAMS["hidden"]["b"], (3, 1)))
    for own in members["hidden"]["w"]:
        assert np.count_nonzero(own) == 90
        assert_array_equal(own[own != 0], PARAMS["hidden"]["w"][own != 0])
    assert not np.array_equal(members["out"][0], members["out"][1])


@pytest.mark.parametrize(
    "choice",
    [
        {"masked": lambda path, leaf: path == "out", "trained": lambda path, leaf: leaf.ndim == 1},
        {
            "masked": {"hidden": False, "out": True},
            "trained": {"hidden": {"w": 0, "b": 1}, "out": 1},
        },
    ],
)
def test_the_caller_chooses_the_leaves(choice):
    algorithm = masked_ensemble(squares, optax.adam(0.01), **choice)
    members = algorithm.params(run(algorithm, steps=3)[0])
    assert_array_equal(members["hidden"]["w"][2], PARAMS["hidden"]["w"])
    assert np.count_nonzero(members["out"]) == 15
    assert len({own.tobytes() for own in members["hidden"]["b"]}) == 3


def test_a_frozen_trunk_runs_once_for_all_members_and_gets_no_gradient():
    algorithm = masked_ensemble(squares, optax.sgd(0.1), masked={"hidden": False, "out": True})
    program = jax.jit(algorithm.step).lower(KEY, algorithm.init(KEY, PARAMS), (X, Y)).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line and "6x" in line]
    assert len(products) == 1
    assert products[0].endswith("-> tensor<64x50xf32>")


def test_redrawn_weights_and_erk():
    options = {"weights": "signed_constant", "allocation": "erk", "density": 0.321, "lams": (1,)}
    algorithm = masked_ensemble(squares, optax.sgd(0.1), **options)
    members = algorithm.params(algorithm.init(KEY, PARAMS))
    # 112 of the 350 weights, shared as (6 + 50) : (50 + 1), would overfill the second layer.
    assert [np.count_nonzero(members["hidden"]["w"]), np.count_nonzero(members["out"])] == [62, 50]
    assert_allclose(abs(members["out"]), math.sqrt(2 / 50), rtol=1e-6)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adamw(optax.cosine_decay_schedule(0.02, 60)),
        optax.multi_transform(
            {"a": optax.adam(0.01), "b": optax.sgd(0.05)}, {"hidden": "a", "out": "b"}
        ),
        optax.MultiSteps(optax.lion(0.01), 2),
        optax.polyak_sgd(0.1),
        optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(3)),
    ],
)
def test_any_optimiser_learns_and_compiles_once(optimizer):
    algorithm = masked_ensemble(squares, optimizer, density=0.9)
    chex.clear_trace_counter()
    step = jax.jit(chex.assert_max_traces(algorithm.step, 1))
    state, first = step(KEY, algorithm.init(KEY, PARAMS), (X, Y))
    for _ in range(60):
        state, last = step(KEY, state, (X, Y))
    assert last.loss.mean() < 0.6 * first.loss.mean()


def test_each_member_follows_its_own_schedule_of_lam():
    lams = (math.inf, optax.linear_schedule(4.0, 0.0, 2), 3)
    _, info = run(masked_ensemble(squares, optax.sgd(0.01), lams=lams), steps=3)
    assert_array_equal(info.figures["lam"], [[np.inf, 4, 3], [np.inf, 2, 3], [np.inf, 0, 3]])
    assert_allclose(info.loss[2, :2], [info.losses[2, 0].mean(), info.losses[2, 1].max()], 1e-6)


def test_neither_chunks_nor_company_change_a_member():
    def trained(batches, **options):
        algorithm = masked_ensemble(squares, optax.sgd(0.01), member_batches=True, **options)
        return run(algorithm, batch=batches, steps=2)[0].members.trained

    batches = (X[:60].reshape(3, 20, 6), Y[:60].reshape(3, 20))
    together = trained(batches)
    for chunk in (1, 2):
        chex.assert_trees_all_close(trained(batches, member_chunk=chunk), together, atol=1e-6)
    alone = trained([each[1:2] for each in batches], lams=(10,), density=0.1, first_member=1)
    assert_allclose(alone["out"][0], together["out"][1], atol=1e-6)


@pytest.mark.parametrize("lam", [math.inf, 0.7])
def test_a_weight_counts_an_example_so_many_times(lam):
    losses = jnp.array([0.5, 2.0, jnp.nan, 1.0])
    value, gradient = jax.value_and_grad(dro_loss)(losses, lam, weights=jnp.array([1, 2, 0, 1]))
    repeated = jax.value_and_grad(lambda own: dro_loss(own[jnp.array([0, 1, 1, 3])], lam))(losses)
    chex.assert_trees_all_close((value, gradient), repeated, rtol=1e-5)


def test_losses_may_give_weights_and_other_outputs():
    def losses(params, batch):
        return Losses(squares(params, batch), weights=jnp.arange(64) < 10, aux=batch[1].sum())

    _, info = run(masked_ensemble(losses, optax.sgd(0.1), lams=(math.inf,)), steps=1)
    assert_allclose(info.loss[0], info.losses[0, :, :10].mean(axis=-1), rtol=1e-6)
    assert_allclose(info.aux, Y.sum(), rtol=1e-5)


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=False, momentum=0.5)(x)
        return nn.Dense(1)(nn.Dropout(0.1, deterministic=False)(nn.tanh(nn.Dense(64)(x))))


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.BatchNorm(6, momentum=0.5, rngs=rngs)
        self.hidden, self.out = nnx.Linear(6, 64, rngs=rngs), nnx.Linear(64, 1, rngs=rngs)
        self.dropout = nnx.Dropout(0.1)

    def __call__(self, x, rngs):
        return self.out(self.dropout(nnx.tanh(self.hidden(self.norm(x))), rngs=rngs))


def linen():
    variables = Linen().init(KEY, X)

    def losses(params, batch, state, key):
        given = {"params": params, **state}
        out, state = Linen().apply(given, batch[0], rngs=key, mutable="batch_stats")
        return (out[:, 0] - batch[1]) ** 2, state

    return losses, variables.pop("params"), variables


def flax_nnx():
    graph, params, statistics = nnx.split(Nnx(nnx.Rngs(0)), nnx.Param, nnx.BatchStat)

    def losses(params, batch, state, key):
        model = nnx.merge(graph, params, state, copy=True)
        out = model(batch[0], nnx.Rngs(dropout=key))
        return (out[:, 0] - batch[1]) ** 2, nnx.state(model, nnx.BatchStat)

    return losses, params, statistics


@pytest.mark.parametrize("library", [linen, flax_nnx])
def test_flax_with_batch_norm_and_dropout(library):
    losses, params, statistics = library()
    options = {"density": 1.5, "with_key": True, "lams": (math.inf,) * 3, "same_scores": True}
    algorithm = masked_ensemble(losses, optax.adam(0.01), **options)
    state, info = run(algorithm, params, model_state=statistics)
    assert np.all(info.loss[-1] < 0.3 * info.loss[0])
    assert len(set(info.loss[0].tolist())) == 3  # They differ only in their dropout.
    mean, variance = jax.tree.leaves(state.members.model_state)
    assert_allclose([mean[2], variance[2]], [X.mean(axis=0), X.var(axis=0)], atol=1e-5)
    assert jax.tree.structure(algorithm.params(state)) == jax.tree.structure(params)


def test_an_equinox_module_with_functions_among_its_leaves():
    def losses(model, batch):
        return (jax.vmap(model)(batch[0])[:, 0] - batch[1]) ** 2

    options = {"density": 1.5, "weights": "signed_constant", "output_axis": 0}
    algorithm = masked_ensemble(losses, optax.adam(0.01), **options)
    state, info = run(algorithm, eqx.nn.MLP(6, 1, 64, 1, key=KEY))
    members = algorithm.params(state)
    assert np.all(info.loss[-1] < 0.3 * info.loss[0])
    assert_allclose(abs(members.layers[0].weight).max(), math.sqrt(2 / 6), rtol=1e-6)
    assert eqx.filter_vmap(lambda model: model(X[0]))(members).shape == (3, 1)


def test_half_precision_and_integer_leaves_keep_their_types():
    params = {"w": jnp.ones((6, 2), jnp.bfloat16), "order": jnp.array([[1, 0]]), "name": "mine"}

    def losses(params, batch):
        return (batch[0] @ params["w"])[:, params["order"][0, 0]] ** 2

    algorithm = masked_ensemble(losses, optax.sgd(0.1))
    members = algorithm.params(run(algorithm, params, steps=2)[0])
    assert (members["w"].dtype, members["order"].tolist()) == (jnp.bfloat16, [[[1, 0]]] * 3)
    assert members["name"] == "mine"


@pytest.mark.parametrize(
    ("losses", "options", "cause"),
    [
        (lambda p, b: squares(p, b).mean(), {}, "one loss an example"),
        (lambda p, b: (squares(p, b), 1), {}, "model_state"),
        (squares, {"density": 9}, "share kept"),
        (squares, {"lams": 10.0}, "one lam for each member"),
        (squares, {"lams": (-1,)}, "0 or more"),
        (squares, {"allocation": "ERK"}, "uniform, erk"),
        (squares, {"masked": False}, "No leaf is masked"),
        (squares, {"member_batches": True}, "axis of 3 members"),
    ],
)
def test_mistakes_are_named(losses, options, cause):
    with pytest.raises(ValueError, match=cause):
        run(masked_ensemble(losses, optax.sgd(0.1), **options))


@pytest.mark.slow
def test_the_callers_sharding_changes_nothing():
    code = """
import chex, jax, optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
from tests.core.test_masking import KEY, PARAMS, X, Y, masked_ensemble, squares
algorithm = masked_ensemble(squares, optax.adam(0.01), lams=(1.0, 10.0))
start = algorithm.init(KEY, PARAMS)
expected = jax.device_get(jax.jit(algorithm.step)(KEY, start, (X, Y)))
for kind in (AxisType.Auto, AxisType.Explicit):
    mesh = jax.make_mesh((2, 2), ("member", "data"), (kind, kind))
    def place(tree, *axes):
        return jax.device_put(tree, NamedSharding(mesh, P(*axes)))
    state = place(start)._replace(members=place(start.members, "member"))
    with jax.set_mesh(mesh):
        found = jax.jit(algorithm.step)(place(KEY), state, place((X, Y), "data"))
        members = algorithm.params(found[0])
    assert found[0].members.trained["out"].sharding.spec[0] == "member"
    chex.assert_trees_all_close(jax.device_get(found), expected, rtol=1e-4, atol=1e-5)
"""
    python(code, env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"})


def test_without_a_density_members_start_whole_and_drop_what_hurts():
    x = jax.random.normal(jax.random.key(0), (64, 4))
    algorithm = masked_ensemble(
        lambda params, x: (x @ params["w"][:, 0] - x[:, 0] + x[:, 2]) ** 2,
        optax.adam(1e-3),
        density=None,
    )
    weights = np.float32([[1], [3], [-1], [-2]])
    state = algorithm.init(jax.random.key(1), {"w": weights})
    assert np.all(algorithm.params(state)["w"] == weights[None])
    state, _ = jax.lax.scan(
        lambda state, _: algorithm.step(jax.random.key(2), state, x), state, length=200
    )
    assert algorithm.params(state)["w"][..., 0].tolist() == [[1, 0, -1, 0]] * 3


@pytest.mark.slow
def test_64_bits_give_the_same_masks():
    def members():
        algorithm = masked_ensemble(squares, optax.sgd(0.1), density=0.3)
        return jax.device_get(algorithm.params(run(algorithm, steps=2)[0]))

    expected = members()
    with jax.enable_x64(True):
        jax.tree.map(assert_array_equal, members(), expected)


def test_members_alone_get_the_mean_loss():
    _, info = run(masked_ensemble(squares, optax.sgd(0.1), members=5), steps=1)
    assert info.loss.shape == (1, 5)
    assert_allclose(info.loss, info.losses.mean(axis=-1), rtol=1e-5)
    for options in ({"members": 0}, {"members": 2.5}, {"members": 3, "lams": (1.0, 2.0)}):
        with pytest.raises(ValueError, match=r"^members"):
            masked_ensemble(squares, optax.sgd(0.1), **options)


def test_masks_are_the_largest_scores_even_over_weights_of_zero():
    algorithm = masked_ensemble(squares, optax.sgd(0.1), members=2, density=1.0, trained=True)
    init, _, _ = algorithm
    state = init(KEY, PARAMS | {"out": np.zeros((50, 1), "f")})
    masks, scores = jax.jit(algorithm.masks)(state), abs(state.members.trained["out"])
    assert masks["hidden"]["b"] is None
    expected = np.asarray(scores) > np.median(scores, axis=1, keepdims=True)
    assert_array_equal(masks["out"], expected, strict=True)


def test_a_key_may_be_in_the_state_and_is_warned_of_among_the_params():
    def losses(params, batch, state):
        return batch @ params["w"][:, 0] * jax.random.uniform(state), jax.random.split(state)[0]

    key, params = jax.random.key(0), {"w": jnp.ones((4, 1))}
    algorithm = masked_ensemble(losses, optax.sgd(0.1), members=2)
    state, _ = algorithm.step(key, algorithm.init(key, params, key), jnp.ones((3, 4)))
    assert (state.members.model_state == jax.random.split(key)[:1]).all()
    with pytest.warns(DreWarning, match="with_key=True"):
        algorithm.init(key, params | {"dropout": nnx.state(nnx.Dropout(0.5, rngs=nnx.Rngs(0)))})


def test_members_take_the_robust_loss_over_slices_each_at_its_own_lam():
    algorithm = masked_ensemble(
        lambda params, batch: batch["loss"] + 0 * params["w"].sum(),
        optax.sgd(0.1),
        lams=(np.inf, 0.0),
        slices=lambda batch: batch["site"],
        num_slices=3,
    )
    state = algorithm.init(jax.random.key(0), {"w": jnp.ones((2, 2))})
    batch = {"loss": jnp.array([1.0, 1.0, 4.0, 8.0]), "site": jnp.array([0, 0, 0, 2])}
    assert jax.jit(algorithm.step)(jax.random.key(1), state, batch)[1].loss.tolist() == [5, 8]
