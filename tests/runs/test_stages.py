"""What can be done to a run after its start: other settings, an early end, a successor."""

import os
import shutil
import signal

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

import dre_jax
from dre_jax import UserError
from dre_jax.errors import Interrupted
from dre_jax.main import main
from dre_jax.runs import outputs, scoring
from dre_jax.runs import stages as training
from dre_jax.runs.fit import _plan
from dre_jax.runs.folder import RunFolder
from dre_jax.runs.planning import budget, resolve
from dre_jax.runs.planning.plan import make_plan
from dre_jax.runs.planning.warm_start import warmed_state
from dre_jax.training.trainer import OwnCode
from tests.helpers import TINY, Perceptron, noise, plan, refusal

SMALL = {"train.epochs": 2, "data.val_size": 0, "method.members": 2}
OWN = {"data": noise(16), "module": Perceptron()}
pytestmark = pytest.mark.slow


@pytest.fixture
def run(finished_run, tmp_path, monkeypatch):
    """A copy of the finished run, which fails the test if it trains."""
    monkeypatch.setattr(training, "train", lambda *_: pytest.fail("it trained"))
    return shutil.copytree(finished_run[0], tmp_path / "run")


def test_another_pooling_updates_the_model_and_sets_old_evaluations_aside(run, finished_run):
    evaluated = dre_jax.evaluate(run)
    changed = TINY | {"eval.pooling": "prob_mean", "eval.order": "pool"}
    results = dre_jax.fit(changed, run).results
    logits = np.load(run / "predictions.npz")["logits"]
    probs = dre_jax.load(run / "model.safetensors").calibrator.predict_proba(logits)
    assert_allclose(probs, softmax(logits, axis=-1).mean(axis=0), atol=1e-6)
    assert (results["method"], "evaluations" in results) == ("pool", False)
    assert results["superseded"][0]["evaluations"] == evaluated["evaluations"]
    assert RunFolder(run).read_config().eval.order == "pool"
    assert dre_jax.fit(TINY, run).results["test"] == finished_run[1].results["test"]


def test_other_bins_leave_the_model_file_alone_and_a_kill_on_the_way_is_mended(run, monkeypatch):
    before = (run / "model.safetensors").stat().st_mtime_ns
    with monkeypatch.context() as patch:
        patch.setattr(outputs, "write_json", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            dre_jax.fit(TINY | {"eval.bins": 1}, run)
    figures = dre_jax.fit(TINY | {"eval.bins": 1}, run).results["test"]["ensemble"]
    assert figures["ece"] == pytest.approx(abs(figures["confidence_gap"]))
    assert (run / "model.safetensors").stat().st_mtime_ns == before


def test_a_resumed_run_keeps_its_choices_when_the_rules_change(run, monkeypatch):
    monkeypatch.setattr(resolve, "_backbone_fields", lambda *_: {"model.stem": "imagenet"})
    monkeypatch.setattr(resolve, "channel_statistics", lambda _: ((0.0,), (1.0,)))
    assert dre_jax.fit(TINY, run).backbone.stem == "cifar"
    # What the user gave is no choice of the run's: without it, this is another run.
    with pytest.raises(UserError, match=r"train\.epochs was 4 and is now 100"):
        dre_jax.fit({name: TINY[name] for name in TINY.keys() - {"train.epochs"}}, run)


@pytest.mark.parametrize(
    ("settings", "note"),
    [
        (
            {"method.name": "sne", "method.lams": (1, 2)},
            "method.lams has no effect on the method sne",
        ),
        (
            {"method.name": "rigl", "method.lams": (1,)},
            "method.lams has no effect without method.robust",
        ),
        (
            {"method.name": "dense", "method.density": 0.5, "method.same_scores": True},
            "method.density, method.same_scores have no",
        ),
        ({"model.name": "vit", "model.stem": "cifar"}, "model.stem has no effect on vit"),
        (
            {"data.val_size": 0, "eval.coverage": 0.8},
            "eval.coverage has no effect without a validation split",
        ),
        ({"data.val_size": 0}, None),
        ({"method.name": "rigl", "method.robust": True, "method.lams": (1,)}, None),
    ],
)
def test_a_setting_without_effect_says_so(capsys, settings, note):
    _plan(settings, None, noise(40, side=8), OwnCode())
    shown = capsys.readouterr().out
    assert note in shown if note else "no effect" not in shown


def test_a_stopped_run_is_finished_where_it_stands_and_can_still_go_on(
    finished_run, tmp_path, capsys
):
    def stop(record):
        if record["epoch"] == 2:
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(Interrupted, match="dre-jax finish"):
        dre_jax.fit(TINY, tmp_path, callback=stop)
    assert main(["finish", str(tmp_path)]) == 0
    assert "Training was stopped after 32 of 64 steps" in capsys.readouterr().out
    assert dre_jax.load(tmp_path).results["test"]["ensemble"]["accuracy"] > 0.4
    epochs = []
    whole = dre_jax.fit(TINY, tmp_path, callback=lambda record: epochs.append(record["epoch"]))
    assert epochs == [3, 4]
    assert "stopped_at" not in whole.results["training"]
    assert_allclose(*(e.results["test"]["ensemble"]["nll"] for e in (whole, finished_run[1])), 1e-3)
    assert "not the folder of a run" in refusal(capsys, "finish", tmp_path / "checkpoints")


def test_boosting_that_is_stopped_keeps_only_the_members_that_trained(tmp_path):
    def stop(record):
        os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(Interrupted):
        dre_jax.fit(SMALL | {"method.name": "adaboost"}, tmp_path, callback=stop, **OWN)
    assert len(dre_jax.finish(tmp_path, **OWN).members) == 1


def test_an_own_optimiser_and_loss_are_part_of_the_run(tmp_path):
    lengths = []

    def adam(steps):
        lengths.append(steps)
        return optax.adam(optax.cosine_decay_schedule(0.01, steps))

    code = OWN | {"optimizer": adam, "loss": optax.softmax_cross_entropy}
    settings = SMALL | {"train.batch_size": 4}
    first = dre_jax.fit(settings, tmp_path, **code)
    assert lengths == [8]
    assert dre_jax.fit(settings, tmp_path, **code).results == first.results
    for name, other in (
        ("optimizer", optax.adam(0.02)),
        ("loss", lambda z, p: optax.l2_loss(z, p).sum(-1)),
    ):
        with pytest.raises(UserError, match=f"its {name} differs"):
            dre_jax.fit(settings, tmp_path, **code | {name: other})


@pytest.mark.parametrize(
    ("settings", "code", "cause"),
    [
        ({}, {"loss": lambda logits, targets: logits.mean()}, r"returns shape \(\)"),
        ({}, {"loss": optax.softmax_cross_entropy_with_integer_labels}, "second of probabilities"),
        ({}, {"optimizer": optax.adam(0.1).update}, "must be an Optax optimiser"),
        ({"method.name": "l1"}, {"optimizer": optax.adam(0.1)}, "sets its own learning rates"),
        ({"train.class_weights": "1,2"}, {}, "each of the 3 classes"),
        ({"train.class_weights": "balance"}, {}, "Did you mean 'balanced'"),
        ({"data.example_weights": "w"}, {}, "names a column of a CSV"),
        ({"train.start_from": "nowhere"}, {}, "not the folder of a finished run"),
        ({"train.minutes": 0.001}, {}, "too short for one step"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(tmp_path, settings, code, cause):
    with pytest.raises(UserError, match=cause):
        dre_jax.fit(SMALL | settings, tmp_path / "run", **OWN | code)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("settings", "seconds", "expected"),
    [
        ({}, 31, {"train.epochs": 2, "train.epoch_steps": 5}),
        ({}, 7, {"train.epochs": 1, "train.epoch_steps": 2}),
        ({"train.epochs": 2}, 900, {}),
        (
            {"train.epochs": 9, "method.name": "lth", "method.options": "rounds=1"},
            50,
            {"train.epochs": 3, "train.epoch_steps": 8},
        ),
    ],
)
def test_the_schedule_fills_the_time_at_a_second_a_member_and_step(settings, seconds, expected):
    own = plan(
        {"train.batch_size": 8, "data.val_size": 0} | settings, noise(80), module=Perceptron()
    )
    assert budget._schedule(own, seconds, member_step=1, validation=0) == expected


def test_a_long_pass_is_scored_by_the_sparse_engine_with_the_same_logits(tmp_path, monkeypatch):
    settings = {"train.epochs": 1, "data.val_size": 6, "method.density": 0.6}
    given = {"data": noise(24), "module": Perceptron()}
    engines, passed = [], scoring._outputs
    monkeypatch.setattr(
        scoring,
        "_outputs",
        lambda own, *rest: engines.append(own.engine_name) or passed(own, *rest),
    )
    for name, limit, engine in (("short", scoring._LONG_PASS, "xla"), ("long", 0, "sparse")):
        engines.clear()
        monkeypatch.setattr(scoring, "_LONG_PASS", limit)
        dre_jax.fit(settings, tmp_path / name, **given)
        assert set(engines[:-1]) == {engine}  # The last pass, for examples.csv, is the model's own.
    short, long = (np.load(tmp_path / name / "predictions.npz") for name in ("short", "long"))
    np.testing.assert_allclose(long["logits"], short["logits"], atol=1e-4)


def test_a_budget_is_planned_once(tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "_schedule", lambda *_: {"train.epochs": 3, "train.epoch_steps": 1})
    settings = SMALL | {"train.minutes": 5, "train.epochs": 50, "train.batch_size": 4}
    results = dre_jax.fit(settings, tmp_path, **OWN).results
    assert results["training"]["epochs"] == 3
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["3"]
    monkeypatch.setattr(budget, "_schedule", None)
    assert dre_jax.fit(settings, tmp_path, **OWN).results == results
    assert dre_jax.fit(settings | {"eval.bins": 3}, tmp_path, **OWN).results["bins"] == 3
    assert dre_jax.fit(settings, tmp_path, **OWN).results["bins"] == 15


def test_a_new_run_starts_from_the_old_members_and_is_tested_on_none_of_their_images(
    finished_run, tmp_path
):
    old = shutil.copytree(finished_run[0], tmp_path / "old")
    settings = {"train.start_from": old, "train.epochs": 1, "train.batch_size": 32, "seed": 5}
    settings |= {"data.test_size": 100, "data.val_size": 64, "data.train_size": 640}
    own = make_plan(resolve.requested_config(settings))
    first = own.trainer.variables(warmed_state(own.trainer, RunFolder(old), is_backbone=True))
    images = own.trainer.data.test.images()
    logits = own.trainer.network.split_outputs(first, own.trainer.data.test).logits
    assert_allclose(logits, finished_run[1].member_logits(images), atol=1e-4)

    learnt = {image.tobytes() for image in plan(TINY).trainer.data.train.images()}
    held_out = (*images, *own.trainer.data.val.images())
    assert not learnt & {image.tobytes() for image in held_out}
    assert np.ptp(np.bincount(own.trainer.data.test.labels)) <= 1

    results = dre_jax.fit(settings, tmp_path / "new").results
    shutil.rmtree(old)
    assert dre_jax.fit(settings, tmp_path / "new").results == results
    assert dre_jax.evaluate(tmp_path / "new", shift="synthetic", test_size=10)["shift"]


def test_a_new_class_keeps_the_columns_of_the_old_ones(finished_run):
    old, digits = finished_run[1], plan(TINY).trainer.data.train
    names = np.where(np.arange(len(digits)) < 40, "-new", digits.labels.astype(str))
    settings = {"train.start_from": finished_run[0], "data.test_size": 20, "data.val_size": 0}
    own = make_plan(resolve.requested_config(settings), (digits.images()[:, ::-1], names)).trainer
    state = warmed_state(own, RunFolder(finished_run[0]), is_backbone=True)
    columns = [own.data.class_names.index(name) for name in old.class_names]
    assert columns != list(range(10))
    assert_array_equal(
        state.members.trained["classifier/bias"][1, columns],
        old.members[1].params["classifier/bias"],
    )


def test_a_stop_in_the_middle_of_calibrating_again_is_noticed_and_finished(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(outputs, "write_json", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            dre_jax.fit(TINY | {"eval.calibrator": "ets"}, run)
    with pytest.warns(dre_jax.DreWarning, match="Run dre-jax finish"):
        assert dre_jax.load(run).results is None
    with pytest.raises(UserError, match="Run dre-jax finish"):
        dre_jax.evaluate(run)
    dre_jax.finish(run)
    assert dre_jax.load(run).results["test"]["ensemble"]["calibrator"] == "ets"
