"""What defines each baseline, on a small perceptron."""

import math

import flax.linen as nn
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dre_jax import UserError
from dre_jax.core.algorithm import Context, Losses
from dre_jax.core.leaves import take
from dre_jax.methods.interface import Clock, group
from dre_jax.methods.pruning import MASK
from dre_jax.methods.table import METHODS
from dre_jax.models.network import LOGIT_SCALE
from dre_jax.training import checkpoints
from dre_jax.training.loop import train
from dre_jax.training.step import Batch
from tests.helpers import assert_trees_equal, by_step, noise, plan, trained, trainer

FIRST, MIDDLE, LAST = KERNELS = [f"Dense_{index}/kernel" for index in range(3)]
pytestmark = pytest.mark.slow


class ThreeLayers(nn.Module):
    classes: int = 3
    hidden: int = 32

    @nn.compact
    def __call__(self, images, train):
        x = images.reshape(len(images), -1)
        for features in (self.hidden, 4 * self.hidden):
            x = nn.Dense(features, use_bias=False)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(x))
        return nn.Dense(self.classes)(x)


SIZE = 16 * 32 + 32 * 128 + 128 * 3


def build(name, **settings):
    settings = {key.replace("__", "."): value for key, value in settings.items()}
    return trainer(
        {"method.name": name, "method.density": 0.25, "train.checkpoint_every": 1} | settings,
        module=ThreeLayers(),
    )


def states(own):
    """The first member at the start and after each epoch."""
    saved = {0: own.initial_state()}
    trained(own, save=by_step(saved))
    return [take(state.members, 0) for state in saved.values()]


def first_member(own):
    return take(own.initial_state().members, 0)


def at(step, phase=0, progress=0.0):
    clock = Clock(np.int32(step), np.int32(phase), *np.float32([progress, progress, 0.1]))
    return Context(
        clock.step, jax.random.key(step), Batch(None, None, np.arange(4)), {"clock": clock}
    )


def flat(arrays):
    return np.concatenate([np.ravel(arrays[path]) for path in KERNELS])


def like(arrays, seed):
    random = np.random.default_rng(seed)
    return {path: np.float32(random.normal(size=array.shape)) for path, array in arrays.items()}


def top(values, count):
    return abs(values) >= np.sort(abs(values), axis=None)[-count]


@pytest.mark.parametrize("name", sorted(set(METHODS) - {"dre", "sne", "edge_popup", "dense"}))
def test_learns_digits_ends_at_its_density_and_resumes_in_every_phase(name, tmp_path):
    settings = {"method.name": name, "method.density": 0.6, "augment.pad": 0}
    settings |= {"method.options": "rounds=2"} if name == "lth" else {}
    settings |= {"train.epochs": 3, "data.val_size": 0, "data.train_size": 1408}
    settings["train.checkpoint_every"] = 1
    own, saved = plan(settings, module=ThreeLayers(10, 64)).trainer, {}
    final = trained(own, save=by_step(saved))
    members = own.final_variables(final)
    logits = own.network.split_outputs(members, own.data.test).logits.mean(axis=0)
    assert np.mean(logits.argmax(axis=-1) == own.data.test.labels) >= 0.9
    if "density" in METHODS[name].reads:
        assert sum(np.mean(flat(m.params) != 0) for m in members) == pytest.approx(0.6, abs=2e-3)

    last_epochs = np.cumsum([phase.epochs for phase in own.method.phases])
    for step in (last_epochs - 1) * own.timetable.steps_per_epoch:
        checkpoints.save(tmp_path, saved[step])
        assert_trees_equal(train(own, checkpoints.restore(tmp_path, own.state_shapes)), final)


def test_l1_keeps_the_largest_of_all_layers_and_fine_tunes_gently():
    own = build("l1", train__epochs=8)
    dense = states(build("dense", train__epochs=8))[-1]
    pruned, _, final = states(own)[8:]
    assert_array_equal(flat(group(pruned, MASK)), top(flat(dense.trained), SIZE // 4))
    assert_array_equal(flat(final.trained) != 0, flat(group(pruned, MASK)))
    assert own.method.phases[1].learning_rate(0.5, 0.5) == 1e-3


@pytest.mark.parametrize(("rewind", "epoch"), [(0.0, 0), (0.5, 1)])
def test_lth_rewinds_nested_tickets(rewind, epoch):
    history = states(build("lth", method__options=f"rounds=2,rewind={rewind}"))
    first, second = (flat(group(history[index], MASK)) for index in (2, 4))
    assert (first.sum(), second.sum()) == (SIZE // 2, SIZE // 4)
    assert np.all(first[second])
    for index, mask in ((2, first), (4, second)):
        assert_array_equal(flat(history[index].trained), flat(history[epoch].trained) * mask)


def test_lth_drops_a_fifth_a_round_by_default():
    assert len(build("lth", method__density=0.8**5).method.phases) == 6


def test_dlth_penalises_only_what_lies_outside_a_fixed_mask():
    own = build("dlth")
    member = first_member(own)
    masks = group(member, MASK)
    assert (masks[FIRST].all(), masks[LAST].all(), flat(masks).sum()) == (True, True, SIZE // 4)

    def penalty(weights, moment):
        return own.method.rule.objective(
            Losses(np.zeros(4)), member._replace(trained=weights), moment
        )[0]

    for moment, strength in (
        (at(0), 0),
        (at(0, 0, 5 / 18), 0.5),
        (at(0, 0, 0.9), 1),
        (at(0, 1, 0.9), 0),
    ):
        gradient = flat(jax.grad(penalty)(member.trained, moment))
        assert_allclose(gradient, strength * flat(member.trained) * ~flat(masks), rtol=1e-5)
    assert flat(own.method.rule.weights({}, member, at(0))).all()
    assert_array_equal(flat(states(own)[-1].trained) != 0, flat(masks))
    with pytest.raises(UserError, match=r"they are 17\.9% of this network"):
        build("dlth", method__density=0.1)


@pytest.mark.parametrize(
    ("name", "every", "drop"), [("rigl", 100, 0.3), ("cigl", 100, 0.3), ("dst_ensemble", 1000, 0.5)]
)
def test_regrowing_drops_by_magnitude_and_grows_by_gradient_at_zero(name, every, drop):
    own = build(name, train__epochs=39_100, method__members=1)
    member = first_member(own)
    member = member._replace(
        optimizer_state={"mean": like(member.trained, 1), "count": np.int32(7)}
    )
    gradients, update = like(member.trained, 0), jax.jit(own.method.rule.update)
    before, after = group(member, MASK)[MIDDLE], update(member, gradients, at(20 * every - 1))
    moved = int(before.sum() * drop * (1 + math.cos(math.pi * 20 * every / 58_650)) / 2)
    survivors = top(member.trained[MIDDLE] * before, before.sum() - moved)
    grown = top(gradients[MIDDLE] * ~before, moved)
    assert_array_equal(group(after, MASK)[MIDDLE], survivors | grown)
    assert not np.any([after.trained[MIDDLE][grown], after.optimizer_state["mean"][MIDDLE][grown]])
    assert after.optimizer_state["mean"][MIDDLE][survivors].all()
    assert after.optimizer_state["count"] == 7
    for step in (every, 59_000 - 1):
        assert_array_equal(group(update(member, gradients, at(step)), MASK)[MIDDLE], before)


def walk(own, steps):
    """Update with made-up weights and gradients; give the members and the weights they ran with."""
    member, update, members = first_member(own), jax.jit(own.method.rule.update), {}
    for step in steps:
        member = member._replace(trained=like(member.trained, step))
        members[step] = member
        member = update(member, like(member.trained, 1000 + step), at(step))
    state = own.initial_state()
    state = state._replace(members=jax.tree.map(lambda leaf: leaf[None], member))
    return members, take(own.method.phases[0].finish(state, None).members, 0)


def test_cigl_averages_randomly_masked_weights_over_the_last_fifth():
    own = build("cigl", train__epochs=10, method__options="random_drop=0.1")
    members, final = walk(own, range(15, 20))
    used = [flat(own.method.rule.weights({}, members[step], at(step))) for step in range(16, 20)]
    assert np.count_nonzero(used) / SIZE == pytest.approx(0.9, abs=0.02)
    assert not np.array_equal(used[0] != 0, used[1] != 0)
    assert_allclose(flat(final.trained), np.mean(used, axis=0), atol=1e-6)


def test_sup_tickets_averages_three_cycles_and_prunes_back():
    own = build("sup_tickets", train__epochs=45)
    members, final = walk(own, range(80, 90))
    tickets = [flat(own.method.rule.weights({}, members[step], None)) for step in (83, 86, 89)]
    assert len({(ticket != 0).tobytes() for ticket in tickets}) == 3
    mean = np.mean(tickets, axis=0)
    assert_allclose(flat(final.trained), mean * top(mean, SIZE // 4), atol=1e-6)
    rates = [own.method.phases[0].learning_rate(step / 90, 0) for step in (0, 81, 82, 83, 84)]
    assert_allclose(rates, [0.1, 0.007 / 3, 0.005, 0.007 / 3, 0.007 / 3])


def test_boosting_weights_by_hand():
    own = trainer({"method.name": "adaboost", "method.members": 2}, data=noise(4))
    state, labels = own.initial_state(), np.array([0, 1, 2, 0])
    votes = np.eye(3)[[[1, 1, 2, 0], [0, 0, 2, 0]]]
    for phase in own.method.phases:
        state = phase.finish(state, lambda state, slot: (votes[slot], None, labels))
    # An error of 1/4 gives α = ln 3 + ln 2, and weights 6:1:1:1. Then 1/9 gives ln 8 + ln 2.
    extras, alphas = state.members.extras, np.log([6, 16])
    assert_allclose(extras["alpha"], alphas, rtol=1e-6)
    assert_allclose(extras["example_weights"][1], np.array([6, 1, 1, 1]) * 4 / 9, rtol=1e-6)
    loss, _ = own.method.rule.objective(
        Losses(np.float32([1, 2, 3, 4])), take(state.members, 1), at(0)
    )
    assert loss == pytest.approx(15 / 9)

    members = own.variables(state)
    plain = [m._replace(params=m.params | {LOGIT_SCALE: 1.0}) for m in members]
    pooled, own_logits = (
        own.network.split_outputs(each, own.data.test).logits for each in (members, plain)
    )
    assert_allclose(pooled.mean(axis=0), np.average(own_logits, 0, alphas), atol=1e-5)


def test_the_robust_loss_can_be_switched_on_for_trained_weights():
    losses = np.float32([0, 1, 2])
    for robust, expected in ((False, 1), (True, 1.575210)):
        own = build("rigl", method__robust=robust, method__lams=1)
        assert own.method.rule.objective(Losses(losses), first_member(own), at(0))[
            0
        ] == pytest.approx(expected)
