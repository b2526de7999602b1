import dataclasses
import os
import signal

import chex
import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

from dre_jax import plots
from dre_jax.errors import Interrupted, TrainingError
from dre_jax.training import batches, loop
from dre_jax.training.loop import Hooks
from dre_jax.training.state import take
from tests.helpers import assert_trees_equal, noise, start, trainer


def with_method(own, **changes):
    return dataclasses.replace(own, method=own.method._replace(**changes))


@pytest.mark.parametrize(("examples", "sizes"), [(16, [8]), (19, [8, 3]), (5, [5])])
def test_the_step_compiles_once_for_each_batch_size_and_sees_no_padding(examples, sizes):
    own, traced = trainer({"method.lam_schedule": "cosine"}, data=noise(examples)), []

    def loss(losses, member, moment):
        traced.append(len(losses))
        return own.method.loss(losses, member, moment)

    def update(member, gradients, moment):
        seen = member.extras["seen"].at[moment.rows].add(1)
        return member._replace(extras=member.extras | {"seen": seen})

    state = start(own)
    state.members.extras["seen"] = np.zeros((3, examples), np.int32)
    final = with_method(own, loss=loss, update=update).train(state)
    assert traced == sizes
    assert np.all(final.members.extras["seen"] == 2)


def test_frozen_weights_never_change_and_masks_do():
    own = trainer({"train.epochs": 5})
    first, final = start(own), own.train(start(own))
    assert_trees_equal(final.shared, first.shared)
    for before, after in zip(own.variables(first), own.variables(final), strict=True):
        old, new = (np.asarray(each.params["Dense_0/kernel"]) for each in (before, after))
        assert np.array_equal(new[new != 0], first.shared["Dense_0/kernel"][new != 0])
        assert np.count_nonzero(new) == np.count_nonzero(old)
        assert not np.array_equal(new, old)


def test_a_member_trained_alone_is_the_member_of_the_ensemble():
    together = trainer({"method.density": 0.75, "train.member_chunk": 1})
    alone = trainer({"method.density": 0.25, "method.lams": (10,), "method.first_member": 1})
    expected = take(together.train(start(together)).members, 1)
    assert_trees_equal(take(alone.train(start(alone)).members, 0), expected)


def test_each_member_and_epoch_has_its_own_order():
    orders = {tuple(batches.epoch_order(0, m, e, 20)) for m in range(3) for e in range(3)}
    assert len(orders) == 9


def test_prefetching_gives_the_result_of_resident_data(monkeypatch):
    resident = trainer(data=noise(70))
    expected = resident.train(start(resident))
    monkeypatch.setattr(batches, "_resident_limit", lambda: 0)
    monkeypatch.setattr(batches, "_gather", None)
    streamed = trainer(data=noise(70))
    assert_trees_equal(streamed.train(start(streamed)), expected)


def test_the_host_does_not_wait_at_every_step(monkeypatch):
    monkeypatch.setattr(loop, "_SYNC_SECONDS", 1e9)
    own, waits = trainer({"train.epochs": 1}, data=noise(800)), []
    own.train(start(own), hooks=Hooks(progress=waits.append))
    assert waits == [1, 5, 21, 85]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_first_and_resuming_in_mid_epoch_is_exact(number):
    own, saved, records, expected_records = trainer(data=noise(32)), {}, [], []
    expected = own.train(start(own), hooks=Hooks(epoch_done=expected_records.append))
    handler = signal.getsignal(number)
    hooks = Hooks(lambda step: os.kill(os.getpid(), number), records.append, saved.__setitem__)
    with pytest.raises(Interrupted, match=f"{number.name} in epoch 1. A checkpoint is saved"):
        own.train(start(own), hooks=hooks)
    assert signal.getsignal(number) is handler
    assert list(saved) == [1]
    assert_trees_equal(own.train(saved[1], 1, Hooks(epoch_done=records.append)), expected)
    assert [r["members"] for r in records] == [r["members"] for r in expected_records]


@pytest.mark.parametrize("where", ["loss", "scores"])
def test_a_nan_stops_the_run_names_the_member_and_is_not_saved(where):
    own, saved = trainer(), {}

    def poison(member, moment):
        return jnp.where((member.id == 1) & (moment.clock.step == 3), jnp.nan, 0)

    def loss(losses, member, moment):
        return losses.mean() + poison(member, moment), {}

    def update(member, gradients, moment):
        trained = {path: s + poison(member, moment) for path, s in member.trained.items()}
        return member._replace(trained=trained)

    poisoned = with_method(own, **({"loss": loss} if where == "loss" else {"update": update}))
    with pytest.raises(TrainingError, match="member 1 became non-finite in epoch 2"):
        poisoned.train(start(own), hooks=Hooks(save=saved.__setitem__))
    assert list(saved) == [2]
    chex.assert_tree_all_finite(saved[2].members.trained)


def test_lam_and_rate_step_once_an_epoch_in_the_papers_schedule():
    settings = {"method.lam_schedule": "cosine", "train.schedule": "cosine_by_epoch"}
    own, records = trainer(settings | {"train.epochs": 3}), []
    own.train(start(own), hooks=Hooks(epoch_done=records.append))
    assert_allclose([r["members"][1]["lam"] for r in records], [10, 7.5, 2.5], rtol=1e-6)
    assert_allclose([r["learning_rate"] for r in records], [0.1, 0.075, 0.025], rtol=1e-6)


@pytest.mark.parametrize(("every", "epochs"), [(1, [1, 2, 3]), (2, [2, 3]), (0, [])])
def test_how_often_members_are_validated(every, epochs):
    settings = {"train.epochs": 3, "data.val_size": 3, "train.validate_every": every}
    own, records = trainer(settings, data=noise(19)), []
    own.train(start(own), hooks=Hooks(epoch_done=records.append))
    assert [r["epoch"] for r in records if "val_nll" in r["members"][0]] == epochs
    curve = plots.training_curve(records, "val_nll", ax=Figure().subplots()).lines[0]
    assert list(curve.get_xdata()) == epochs


class NormFirst(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.7)(images)
        return nn.Dense(3)(x.reshape(len(x), -1))


def test_batch_norm_is_recomputed_on_unmixed_images():
    settings = {"augment.mixup": 8.0, "train.recompute_batch_norm": True, "train.epochs": 10}
    own = trainer(settings | {"train.batch_size": 16}, module=NormFirst())
    state = own.train(start(own))
    # Normalised images have variance 1, and an even blend of two has about half of it.
    assert own.variables(state)[0].batch_stats["BatchNorm_0/var"] < 0.7
    recomputed = own.final_variables(state)[0].batch_stats
    assert_allclose(recomputed["BatchNorm_0/var"], 1, atol=1e-3)
    assert_allclose(recomputed["BatchNorm_0/mean"], 0, atol=1e-3)
