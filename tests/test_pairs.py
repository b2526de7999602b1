"""Every pair of features, on data whose truth is known. Add each new feature here."""

import functools
import itertools

import flax.linen as nn
import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose

import dre_jax
from dre_jax import UserError
from dre_jax.inference.onnx.ensemble_graph import to_onnx

SHARES, FRAMES = (0.9, 0.06, 0.04), 3
BASE = {"train.epochs": 4, "train.batch_size": 32, "train.epoch_steps": 12, "augment.pad": 0}
BASE |= {"method.members": 2, "method.density": 1.0, "data.test_size": 60}
OF_TRAINING = {
    "folds": {"data.out_of_fold": True},
    "groups": {"data.group_by": "subject"},
    "slices": {"data.slice_by": "site"},
    "robust": {"method.robust_over": "slices", "data.slice_by": "site"},
    "wrong_labels": {"data.label_noise": 0.2},
    "catch": {"eval.catch": "1=0.9"},
    "grades": {"data.ordered": "level"},
    "budget": {"train.minutes": 1},
    "warm_start": {},
}
AFTER_TRAINING = ("distillation", "class_shares", "export")


class Small(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        return nn.Dense(3)(nn.relu(nn.Dense(32)(images.reshape(len(images), -1))))


def draw(count, seed, shares=None):
    """A class lights its own row of a noisy image. The best rule is right 99% of the time."""
    random = np.random.default_rng(seed)
    labels = random.choice(3, count, p=shares)
    pixels = random.normal(100, 20, (count, 4, 4, 1)) + 36 * np.eye(4)[labels][..., None, None]
    return np.uint8(pixels.clip(0, 255)), labels


def data(count):
    images, labels = (part[:count] for part in draw(2400, seed=0))
    # A subject's frames are drawn alike, and have one label.
    subjects = 3 * (np.cumsum(np.eye(3)[labels], axis=0)[range(count), labels] // FRAMES) + labels
    return {"x_train": images, "y_train": labels, "subject": subjects, "site": np.arange(count) % 2}


@pytest.fixture(scope="module")
def run_with(tmp_path_factory):
    @functools.cache
    def run(features, count=2400):
        fields = functools.reduce(dict.__or__, map(OF_TRAINING.get, features), BASE)
        fields = fields | ({} if "folds" in features else {"data.val_size": 480})
        if "warm_start" in features:
            fields |= {"train.start_from": run((), 1200)[0]}
        folder = tmp_path_factory.mktemp("run")
        return folder, dre_jax.fit(fields, folder, data=data(count), module=Small())

    return run


def case(pair):
    is_slow = pair[1] != "export" or bool({"distillation", "warm_start"} & set(pair))
    return pytest.param(pair, id="+".join(pair), marks=[pytest.mark.slow] * is_slow)


@pytest.mark.parametrize(
    "pair", [*map(case, itertools.combinations([*OF_TRAINING, *AFTER_TRAINING], 2))]
)
def test_a_pair_of_features(run_with, pair):
    folder, model = run_with(tuple(name for name in pair if name in OF_TRAINING))
    if "distillation" in pair:
        model = dre_jax.distill(
            folder, config={"method.density": 0.5}, data=data(2400), module=Small()
        )
    results, (images, labels) = model.results, draw(2000, seed=1)

    found = model.predict(images, coverage=0.8)
    is_right = found.label == labels.astype(str)
    assert is_right.mean() > 0.93
    # Confidence describes the labels as given, of which a fifth may be wrong.
    agreeing = 0.1 + 0.7 * is_right.mean() if "wrong_labels" in pair else is_right.mean()
    assert found.confidence.mean() == pytest.approx(agreeing, abs=0.06)
    assert found.sets[range(len(labels)), labels].mean() > 0.84
    assert 0.01 < found.unknown.mean() < 0.1
    assert is_right[~found.unsure].mean() > is_right.mean()

    if "catch" in pair and "wrong_labels" not in pair:
        assert 0.85 < found.flagged[labels == 1].mean() < 0.96
        assert found.flagged[labels != 1].mean() < 0.15

    assert model.conformal.ordered == ("grades" in pair)
    # A student holds out a split, also where folds are asked for.
    assert results["out_of_fold"] == ("folds" in pair and "distillation" not in pair)
    counted = model.decision.thresholds.of_all.examples / results["val_examples"]
    assert counted == pytest.approx(1 / FRAMES if "groups" in pair else 1, abs=0.03)
    assert len(results["test"]["slices"]) == 2 * bool({"slices", "robust"} & {*pair})
    assert results["overlap"]["examples"] == 0
    if "warm_start" in pair:
        with np.load(folder / "learnt.npz") as learnt:
            assert not np.isin(learnt.get("calibrated", []), learnt["inherited"]).any()

    if "class_shares" in pair:
        images, labels = draw(1000, seed=2, shares=SHARES)
        assert [*model.estimate_class_shares(images).values()] == pytest.approx(SHARES, abs=0.04)
        model = model.with_class_shares(SHARES)
        said = model.predict_proba(images).argmax(axis=1)
        assert np.bincount(said) == pytest.approx(np.bincount(labels), rel=0.35)
        with pytest.raises(UserError, match="class shares of training"):
            model.predict(images, risk=0.1)
    if "export" in pair:
        session = onnxruntime.InferenceSession(to_onnx(model))
        probs, _, score, *flagged = session.run(None, {"images": images})
        assert len(flagged) == ("catch" in pair)
        assert all(np.mean(each != model.predict(images).flagged) < 0.002 for each in flagged)
        assert_allclose(probs, model.predict_proba(images), atol=1e-4)
        assert_allclose(score, model.predict(images).unknown_score, atol=1e-3)
