import shutil

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import dre_jax
from dre_jax import UserError, load_members, masked_ensemble, save_members
from tests.helpers import STORED

KEY = jax.random.key(0)


def mixed():
    return {
        "w": jax.random.normal(KEY, (7, 9)).at[0].set(0),
        "narrow": jnp.ones((3, 5), jnp.bfloat16),
        "bias": jnp.arange(9.0),
        "rest": [jnp.int32(4), np.float32([1.5]), "text", KEY],
    }


def with_dropout():
    rngs = nnx.Rngs(0)
    return nnx.state(nnx.Sequential(nnx.Linear(4, 6, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)))


pytestmark = pytest.mark.filterwarnings("ignore:params holds a random key")


def saved(path, params, model_state=None):
    algorithm = masked_ensemble(None, optax.sgd(1), members=3, trained=lambda p, _: "bias" in p)
    state = algorithm.init(KEY, params, model_state)
    save_members(path, algorithm, state)
    return algorithm, state


@pytest.mark.parametrize("make", [mixed, with_dropout, lambda: eqx.nn.MLP(4, 2, 8, 1, key=KEY)])
def test_any_pytree_comes_back_as_it_was(tmp_path, make):
    path, statistics = tmp_path / "new" / "members.safetensors", {"mean": jnp.arange(3.0)}
    algorithm, state = saved(path, make(), statistics)
    blank = jax.tree.map(lambda x: x * 0 if eqx.is_inexact_array(x) else x, (make(), statistics))
    expected = (algorithm.params(state), algorithm.masks(state), state.members.model_state)
    assert eqx.tree_equal(tuple(load_members(path, *blank)), expected)


def test_a_member_costs_a_bit_a_weight(tmp_path):
    saved(tmp_path / "a", {"w": jax.random.normal(KEY, (200, 400))})
    assert 0 < (tmp_path / "a").stat().st_size - 80_000 * (4 + 3 / 8) < 500


def test_a_rule_that_does_more_than_mask_loses_nothing(tmp_path):
    rule = dre_jax.Rule(
        lambda key, structure, arrays: arrays,
        lambda key, structure, arrays, member: ({"w": member + jnp.ones(2)}, {}),
        lambda frozen, member, context: {"w": frozen["w"] * member.trained["w"]},
        None,
    )
    algorithm, params = (
        dre_jax.ensemble_algorithm(None, optax.sgd(1), rule, [0, 1]),
        np.ones(2, "f"),
    )
    save_members(tmp_path / "a", algorithm, algorithm.init(KEY, {"w": 3 * params}))
    assert load_members(tmp_path / "a", {"w": params}).params["w"].tolist() == [[3, 3], [6, 6]]


def test_the_wrong_tree_or_file_is_named(tmp_path):
    params = {"w": np.ones((2, 3), "f")}
    saved(path := tmp_path / "a", params, {"mean": jnp.zeros(3)})
    (tmp_path / "cut").write_bytes(path.read_bytes()[:-1])
    (tmp_path / "altered").write_bytes(path.read_bytes()[:-1] + b"\x7f")
    for arguments, cause in (
        ((path, {"w": np.ones((3, 2))}), r"w \(\(3, 2\) here, \(2, 3\) in the file"),
        ((path, params), r"model_state is not like .* mean \(missing here"),
        ((tmp_path / "cut", params), "truncated"),
        ((tmp_path / "altered", params), "checksum"),
        ((tmp_path / "none", params), "There is no file"),
        ((STORED / "model_v3.safetensors", params), "not a dre_jax members file"),
    ):
        with pytest.raises(UserError, match=cause):
            load_members(*arguments)


def test_only_a_members_file_is_replaced(tmp_path):
    for size in (2, 3):
        saved(tmp_path / "a", params := {"w": np.ones((size, 5), "f")})
    assert load_members(tmp_path / "a", params).params["w"].shape == (3, 3, 5)
    model = shutil.copy(STORED / "model_v3.safetensors", tmp_path)
    with pytest.raises(UserError, match="exists"):
        saved(model, params)
