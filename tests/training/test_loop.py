import math
import os
import signal

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

from dre_jax import MEMBER_AXIS, plots
from dre_jax.core.leaves import take
from dre_jax.errors import Interrupted, TrainingError
from dre_jax.models.network import Variables
from dre_jax.training import batches, loop
from dre_jax.training.diagnostics import mask_figures, masks_of
from dre_jax.training.loop import Hooks, train
from tests.helpers import assert_trees_equal, by_step, noise, trained, trainer, with_rule


@pytest.mark.parametrize(("examples", "sizes"), [(16, [8]), (19, [8, 3]), (5, [5])])
def test_the_step_compiles_once_for_each_batch_size_and_sees_no_padding(examples, sizes):
    own, traced = trainer({"method.lam_schedule": "cosine"}, data=noise(examples)), []

    def objective(found, member, context):
        traced.append(len(found.losses))
        return own.method.rule.objective(found, member, context)

    def update(member, gradients, context):
        seen = member.extras["seen"].at[context.batch.rows].add(1)
        return member._replace(extras=member.extras | {"seen": seen})

    state = own.initial_state()
    state.members.extras["seen"] = np.zeros((3, examples), np.int32)
    final = train(with_rule(own, objective=objective, update=update), state)
    assert traced == sizes
    assert np.all(final.members.extras["seen"] == 2)


def test_training_moves_the_masks_and_keeps_the_weights_under_them():
    own = trainer({"train.epochs": 5})
    first, final = own.initial_state(), trained(own)
    for before, after in zip(own.variables(first), own.variables(final), strict=True):
        old, new = (np.asarray(each.params["Dense_0/kernel"]) for each in (before, after))
        assert set(np.abs(new).ravel().tolist()) == {0, np.float32(math.sqrt(2 / 16))}
        assert np.array_equal(new[new * old != 0], old[new * old != 0])
        assert np.count_nonzero(new) == np.count_nonzero(old)
        assert not np.array_equal(new, old)


def test_the_state_stays_on_the_device_between_epochs(monkeypatch):
    own = trainer({"train.epochs": 4, "data.val_size": 3}, data=noise(19))
    state, moved = own.initial_state(), []

    def counted(move, to_host):
        def counting(tree, *arguments):
            crossing = [x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array) == to_host]
            moved.extend(leaf for leaf in crossing if np.shape(leaf)[1:] == (16, 16))
            return move(tree, *arguments)

        return counting

    monkeypatch.setattr(jax, "device_get", counted(jax.device_get, to_host=True))
    monkeypatch.setattr(jax, "device_put", counted(jax.device_put, to_host=False))
    train(own, state)
    # Each member's scores and momentum go there once, and all come back together once.
    assert len(moved) == 3 * 2 + 2


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({}, [6]),
        ({"train.checkpoint_every": 2}, [4, 6]),
        ({"train.checkpoint_minutes": 1e-9}, [1, 2, 3, 4, 5, 6]),
    ],
)
def test_when_checkpoints_are_due(settings, steps):
    saved = {}
    trained(
        trainer({"train.epochs": 3, "train.checkpoint_minutes": 99} | settings), save=by_step(saved)
    )
    assert list(saved) == steps
    assert len(
        {state.members.trained["Dense_0/kernel"].tobytes() for state in saved.values()}
    ) == len(steps)


def test_a_short_epoch_shows_part_of_a_new_shuffle():
    own = trainer({"train.epoch_steps": 2, "train.epochs": 3}, data=noise(80))

    def update(member, gradients, context):
        seen = member.extras["seen"].at[context.batch.rows].add(1)
        return member._replace(extras=member.extras | {"seen": seen})

    state = own.initial_state()
    state.members.extras["seen"] = np.zeros((3, 80), np.int32)
    seen = train(with_rule(own, update=update), state).members.extras["seen"]
    assert seen.sum(axis=1).tolist() == [48] * 3
    assert np.all(np.count_nonzero(seen, axis=1) > 32)


def test_a_member_trained_alone_is_the_member_of_the_ensemble():
    together = trainer({"method.density": 0.75, "train.member_chunk": 1})
    alone = trainer({"method.density": 0.25, "method.lams": (10,), "method.first_member": 1})
    expected = take(trained(together).members, 1)
    assert_trees_equal(take(trained(alone).members, 0), expected)


def test_each_member_and_epoch_has_its_own_order():
    orders = {tuple(batches.epoch_order(0, m, e, 20)) for m in range(3) for e in range(3)}
    assert len(orders) == 9


def test_prefetching_gives_the_result_of_resident_data(monkeypatch):
    resident = trainer(data=noise(70))
    expected = trained(resident)
    monkeypatch.setattr(batches, "_resident_limit", lambda: 0)
    monkeypatch.setattr(batches, "_gather", None)
    streamed = trainer(data=noise(70))
    assert_trees_equal(trained(streamed), expected)


def test_the_host_does_not_wait_at_every_step(monkeypatch):
    monkeypatch.setattr(loop, "_SYNC_SECONDS", 1e9)
    own, waits = trainer({"train.epochs": 1}, data=noise(800)), []
    trained(own, progress=waits.append)
    assert waits == [1, 5, 21, 85]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_first_and_resuming_in_mid_epoch_is_exact(number):
    own, saved, records, expected_records = trainer(data=noise(32)), {}, [], []
    expected = trained(own, epoch_done=expected_records.append)
    handler = signal.getsignal(number)
    hooks = Hooks(lambda step: os.kill(os.getpid(), number), records.append, by_step(saved))
    with pytest.raises(Interrupted, match=f"{number.name} in epoch 1. A checkpoint is saved"):
        train(own, own.initial_state(), hooks)
    assert signal.getsignal(number) is handler
    assert list(saved) == [1]
    assert_trees_equal(train(own, saved[1], Hooks(epoch_done=records.append)), expected)
    assert records[1]["members"] == expected_records[1]["members"]
    for resumed, whole in zip(records[0]["members"], expected_records[0]["members"], strict=True):
        assert (resumed["loss"], resumed["accuracy"]) == (whole["loss"], whole["accuracy"])
        assert np.isnan(resumed["mask_change"])


def test_the_masks_figures_by_hand():
    def members(*rows):
        return [
            Variables({"a/kernel": row[:2], "b/kernel": row[2:], "b/bias": np.ones(3)}, {})
            for row in np.array(rows, np.float32)
        ]

    before = masks_of(members([1, 1, 0, 0, 0], [1, 1, 1, 1, 0], [0, 0, 0, 0, 1]))
    figures = mask_figures(before, masks_of(members([2, 0, 3, 0, 0], [1] * 5, [0, 0, 0, -1, 0])))
    assert figures["mask_change"].tolist() == [0.5, 0, 1]
    assert figures["mask_overlap"] == pytest.approx([2 / 5 / 2, 3 / 5 / 2, 1 / 5 / 2])


@pytest.mark.parametrize("where", ["loss", "scores"])
def test_a_nan_stops_the_run_names_the_member_and_is_not_saved(where):
    own, saved = trainer({"train.checkpoint_every": 1}), {}

    def poison(member, context):
        return jnp.where((member.id == 1) & (context.step == 3), jnp.nan, 0)

    def objective(found, member, context):
        return found.losses.mean() + poison(member, context), {}

    def update(member, gradients, context):
        scores = {path: s + poison(member, context) for path, s in member.trained.items()}
        return member._replace(trained=scores)

    poisoned = with_rule(
        own, **({"objective": objective} if where == "loss" else {"update": update})
    )
    with pytest.raises(TrainingError, match="member 1 became non-finite in epoch 2"):
        trained(poisoned, save=by_step(saved))
    assert list(saved) == [2]
    chex.assert_tree_all_finite(saved[2].members.trained)


def test_lam_and_rate_step_once_an_epoch_in_the_papers_schedule():
    settings = {"method.lam_schedule": "cosine", "train.schedule": "cosine_by_epoch"}
    own, records = trainer(settings | {"train.epochs": 3}), []
    trained(own, epoch_done=records.append)
    assert_allclose([r["members"][1]["lam"] for r in records], [10, 7.5, 2.5], rtol=1e-6)
    assert_allclose([r["learning_rate"] for r in records], [0.1, 0.075, 0.025], rtol=1e-6)


@pytest.mark.parametrize(("every", "epochs"), [(1, [1, 2, 3]), (2, [2, 3]), (0, [])])
def test_how_often_members_are_validated(every, epochs):
    settings = {"train.epochs": 3, "data.val_size": 3, "train.validate_every": every}
    own, records = trainer(settings, data=noise(19)), []
    trained(own, epoch_done=records.append)
    assert [r["epoch"] for r in records if "val_nll" in r["members"][0]] == epochs
    curve = plots.training_curve(records, "val_nll", ax=Figure().subplots()).lines[0]
    assert list(curve.get_xdata()) == epochs


class NormFirst(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.7)(images)
        return nn.Dense(3)(x.reshape(len(x), -1))


def test_batch_norm_is_recomputed_on_unmixed_images():
    settings = {"augment.mixup": 8.0, "train.epochs": 10}
    own = trainer(settings | {"train.batch_size": 16}, module=NormFirst())
    state = trained(own)
    # Normalised images have variance 1, and an even blend of two has about half of it.
    assert own.variables(state)[0].batch_stats["BatchNorm_0/var"] < 0.7
    recomputed = own.final_variables(state)[0].batch_stats
    assert_allclose(recomputed["BatchNorm_0/var"], 1, atol=1e-3)
    assert_allclose(recomputed["BatchNorm_0/mean"], 0, atol=1e-3)


@pytest.mark.parametrize("own_batches", [False, True])
def test_coupled_members_see_the_same_examples(own_batches):
    own, records = trainer({"train.epochs": 1}, data=noise(32)), []

    def objective(batch_losses, member, context):
        rows = context.batch.rows
        gap = abs(rows - jax.lax.pmean(rows, MEMBER_AXIS)).mean()
        return batch_losses.losses.mean(), {"gap": gap}

    rule = own.method.rule._replace(objective=objective)
    vars(own)["method"] = own.method._replace(
        rule=rule, couples_members=True, own_batches=own_batches
    )
    trained(own, epoch_done=records.append)
    assert (records[0]["members"][0]["gap"] > 1e-3) == own_batches
