"""Seeing a shortcut, and training against it."""

import flax.linen as nn
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

import dre_jax
from dre_jax import UserError
from dre_jax.calibration import Calibrator
from dre_jax.calibration.stage import Settings
from dre_jax.data.slices import PARTS, Slicing
from dre_jax.runs.choosing import FEWEST_TO_CORRECT
from dre_jax.runs.slices import shortcut, weak_slice
from dre_jax.training.heads import linear_probe
from dre_jax.training.slicing import Correction
from tests import published
from tests.helpers import held_out

BASE = {"train.epochs": 6, "augment.pad": 0, "method.members": 2, "method.density": 1.0}
BASE |= {"data.val_size": 600, "data.shortcut": "colour", "data.channels": 3}


class Small(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        return nn.Dense(2)(nn.relu(nn.Dense(32)(images.reshape(len(images), -1))))


def faint(count):
    """A class lights its own row, faintly. The best rule without the colour is right on 86%."""
    random = np.random.default_rng(count)
    labels = random.integers(2, size=count)
    pixels = random.normal(150, 20, (count, 4, 4, 1)) + 15 * np.eye(4)[labels][..., None, None]
    return np.uint8(pixels).repeat(3, axis=-1), labels


DATA = dict(
    zip(("x_train", "y_train", "x_test", "y_test"), (*faint(3000), *faint(1000)), strict=True)
)


def test_a_shortcut_is_seen_and_named_with_its_remedy(tmp_path, capsys):
    results = dre_jax.fit(BASE, tmp_path, data=DATA, module=Small()).results
    stored, worst = np.load(tmp_path / "predictions.npz"), results["test"]["cells"][0]
    rows = (stored["slices"] == worst["name"]) & (stored["labels"] == worst["label"])
    assert worst["missed"] == np.sum(stored["logits"].mean(0).argmax(1)[rows] != worst["label"])
    assert worst["accuracy"] < 0.4
    assert worst["coverage"]["of"] == worst["examples"] == rows.sum()
    said = capsys.readouterr().out
    assert "It may have learnt a shortcut" in said
    assert "--config.method.robust_over=slices" in said
    assert "A possible shortcut" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields",
    [
        {"method.robust_over": "clusters"},
        {"method.robust_over": "slices"},
    ],
)
def test_training_over_slices_lifts_the_worst_and_calibrates_it(fields):
    results = dre_jax.fit(BASE | fields, data=DATA, module=Small()).results
    worst = results["test"]["cells"][0]
    assert worst["accuracy"] > 0.55
    assert worst["confidence"] - worst["accuracy"] < 0.2
    assert results["robustness"]["accuracy"] < results["robustness"]["with_slices"]
    assert "shortcut" not in results


def test_slices_that_cannot_be_trained_over_are_refused():
    def refused(cause, fields, **arrays):
        data = {key: DATA[key][:99] for key in ("x_train", "y_train")} | arrays
        with pytest.raises(UserError, match=cause):
            dre_jax.fit({"method.robust_over": "slices"} | fields, data=data, module=Small())

    refused("robust_over=clusters", {})
    refused("one class alone", {"data.slice_by": "site"}, site=DATA["y_train"][:99])
    refused("blends examples", {"augment.mixup": 1})


def confounded(count, agreeing, seed):
    random = np.random.default_rng(seed)
    labels = random.integers(2, size=count)
    slices = np.where(random.random(count) < agreeing, labels, 1 - labels)
    return np.c_[2 * labels, 10 * slices] + random.normal(size=(count, 2)), labels, slices


def test_offsets_and_the_correction_each_leave_the_slice_unused():
    features, labels, slices = confounded(6000, 0.95, 0)
    slicing, plain = Slicing.of(slices, labels, 2), linear_probe(features, labels, 2, 1e4)
    shifted = linear_probe(features, labels, 2, 1e4, offsets=slicing.offsets[slices])
    corrected = Correction.fit(plain(features), features, slicing).of_head(plain)
    # Across the slices the log-odds move by 2 log(19) = 5.9, and across the classes by 4.
    moves = [np.diff(each.kernel).ravel() * (2, 10) for each in (plain, shifted, corrected)]
    assert_allclose(moves, [[4, 5.9], [4, 0], [4, 0]], atol=0.7)


def reused_and_fresh_nlls(examples, seed, width=256):
    """On an even mix, with the temperature from the correction's own rows, and from others."""

    def drawn(count, agreeing, stream):
        features, labels, slices = confounded(count, agreeing, [seed, stream])
        noise = np.random.default_rng([seed, stream, 1]).normal(size=(count, width))
        overfitted = np.outer(features @ (4, 1.2) - 10 + 2 * noise[:, 0], (-0.5, 0.5))
        return overfitted, np.c_[features, noise], Slicing.of(slices, labels, 2)

    own, other, test = drawn(examples, 0.95, 0), drawn(examples, 0.95, 1), drawn(2000, 0.5, 2)
    correction = Correction.fit(*own)

    def nll(logits, features, slicing):
        held = held_out(correction(logits, features)[None], slicing.labels, weights=slicing.weights)
        calibrator = Calibrator.fit(held, Settings.of(calibrator="shrunk_ts"))
        probs = calibrator.predict_proba(correction(*test[:2]))
        return dre_jax.metrics.nll(probs, test[2].labels)

    return nll(*own), nll(*other)


@pytest.mark.slow
@pytest.mark.parametrize(("examples", "is_harmless"), [(100, False), (FEWEST_TO_CORRECT, True)])
def test_enough_rows_can_both_fit_a_correction_and_calibrate(examples, is_harmless):
    reused, fresh = np.mean([reused_and_fresh_nlls(examples, seed) for seed in range(200)], axis=0)
    assert (reused < fresh + 0.02) == is_harmless


@pytest.mark.slow
@pytest.mark.parametrize(("keep", "kept"), [("best", "first heads"), ("trained", "corrected")])
def test_few_images_keep_their_first_heads_unless_told_otherwise(tmp_path, capsys, keep, kept):
    images, labels = published.tinted(80, 16)
    fields = {"model.pretrained": published.transformer(tmp_path), "train.epochs": 1}
    fields |= {"method.robust_over": "clusters", "train.keep": keep}
    assert dre_jax.fit(fields, data=(images, labels)).results["training"]["kept"] == kept
    assert ("cannot correct" in capsys.readouterr().out) == (keep == "best")


def test_found_slices_raise_an_alarm_only_where_the_exceptions_are_wrong():
    features, labels, slices = confounded(600, 0.93, 1)

    def judged(score):
        logits = np.c_[-score, score]
        return held_out(
            logits[None], labels, log_probs=np.log(softmax(logits, 1)), found_slices=PARTS * slices
        )

    misled, sound = judged(features[:, 1] - 5), judged(features[:, 0] - 1)
    assert shortcut(misled)[0]["wrong"] == np.sum(slices != labels)
    assert shortcut(sound) is None
    assert weak_slice(sound) is None
    assert np.all(slices[weak_slice(judged((features[:, 0] - 1) * (1 - 2 * slices)))[1]] == 1)


@pytest.mark.slow
def test_evaluate_gives_the_slices_of_other_data(tmp_path):
    def sited(count):
        images, labels = faint(count)
        return {"x_train": images, "y_train": labels, "site": np.arange(count) % 3}

    dre_jax.fit(
        {"data.slice_by": "site", "train.epochs": 1}, tmp_path, data=sited(300), module=Small()
    )
    (entry,) = dre_jax.evaluate(tmp_path, data=sited(90), module=Small())["evaluations"].values()
    assert sorted((e["name"], e["examples"]) for e in entry["slices"]) == [(n, 30) for n in "012"]
