import math

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from dre_jax import UserError
from dre_jax.methods.interface import learning_rate_schedule, scheduled_lam
from tests.helpers import trained, trainer

KERNEL = "Dense_0/kernel"


@pytest.mark.parametrize(
    ("name", "lams", "kept"),
    [
        ("dre", [math.inf, 10, 500], [64] * 3),
        ("sne", [math.inf] * 3, [64] * 3),
        ("edge_popup", [math.inf], [192]),
        ("dense", [math.inf], [256]),
    ],
)
def test_the_name_alone_switches_the_method(name, lams, kept):
    own = trainer({"method.name": name, "method.density": 0.75, "method.allocation": "uniform"})
    records = []
    state = trained(own, epoch_done=records.append)
    assert [member["lam"] for member in records[0]["members"]] == lams
    assert [np.count_nonzero(member.params[KERNEL]) for member in own.variables(state)] == kept


def test_dre_needs_a_lam_for_each_member():
    with pytest.raises(UserError, match=r"method\.members is 5, but method\.lams has 3"):
        trainer({"method.members": 5})


@pytest.mark.parametrize("same", [True, False])
def test_members_may_start_from_the_same_scores(same):
    scores = trainer({"method.same_scores": same}).initial_state().members.trained[KERNEL]
    assert np.array_equal(scores[0], scores[1]) == same


@pytest.mark.parametrize("name", ["sne", "adaboost"])
@pytest.mark.parametrize("is_learned", [False, True])
def test_scales_and_biases_may_be_learned_while_kernels_stay_frozen(name, is_learned):
    own = trainer({"method.name": name, "method.learned_affine": is_learned})
    state = trained(own)
    first, second, _ = (member.params for member in own.variables(state))
    for path in ("BatchNorm_0/scale", "BatchNorm_0/bias", "Dense_1/bias"):
        assert np.array_equal(first[path], second[path]) != is_learned
    kept = first[KERNEL] != 0
    assert_allclose(first[KERNEL][kept], state.frozen[KERNEL][kept])


@pytest.mark.parametrize(("name", "has_scales"), [("resnet8", True), ("mnist_net", False)])
def test_learning_scales_costs_no_backbone_its_batch_norm(name, has_scales):
    shapes = trainer(
        {"model.name": name, "method.learned_affine": True}, module=None
    ).network.shapes
    assert shapes.batch_stats
    assert any(path.endswith("/scale") for path in shapes.params) == has_scales


def test_schedules():
    assert_allclose(scheduled_lam(jnp.float32(10), "cosine", 0.25), 5 + 5 * math.sqrt(0.5), 1e-6)
    assert scheduled_lam(jnp.float32(jnp.inf), "cosine", np.float32(0.999999)) == math.inf
    assert scheduled_lam(jnp.float32(10), "constant", 0.5) == 10

    def rates(name, *points):
        return [learning_rate_schedule(name, 0.1)(*point) for point in points]

    assert_allclose(rates("cosine", (0, 0), (0.5, 0)), [0.1, 0.05])
    assert_allclose(rates("cosine_by_epoch", (0.4, 0), (0.9, 0.5)), [0.1, 0.05])
    assert_allclose(rates("one_cycle", (0, 0), (0.3, 0), (0.65, 0), (1, 0)), [0.004, 0.1, 0.05, 0])
    places = ((0, 0), (0.125, 0), (0.25, 0), (0.625, 0), (1, 0))
    assert_allclose(rates("linear_cycle", *places), [0.001, 0.0505, 0.1, 0.05, 0], atol=2e-7)
