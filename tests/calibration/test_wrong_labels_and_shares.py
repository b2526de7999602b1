import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

from dre_jax import UserError, metrics
from dre_jax.calibration import fit_calibrator, load_calibrator
from dre_jax.main import main


def examples(count, shares=(0.25,) * 4, seed=0):
    """Logits that are exact for equal shares."""
    random = np.random.default_rng(seed)
    labels = random.choice(len(shares), count, p=shares)
    return 2.5 * (
        2.5 * np.eye(len(shares))[labels] + random.normal(size=(count, len(shares)))
    ), labels


def changed(labels, share, steps=(1, 2, 3)):
    random = np.random.default_rng(1)
    moved = (labels + random.choice(steps, len(labels))) % 4
    return np.where(random.random(len(labels)) < share, moved, labels)


def test_the_share_and_the_temperature_are_found_and_serve_either_kind_of_label():
    logits, truth = examples(6000)
    given = changed(truth, 0.2)
    plain, kept, discounted = (
        fit_calibrator(logits / 2, given, wrong_labels=mode)
        for mode in ("ignore", "keep", "discount")
    )
    assert (plain.wrong_share, kept.wrong_share) == (0, pytest.approx(0.2, abs=0.02))
    assert discounted.temperature == pytest.approx(0.5, abs=0.05)
    p, share = discounted.predict_proba(logits / 2), kept.wrong_share
    assert_allclose(kept.predict_proba(logits / 2), (1 - share) * p + share * (1 - p) / 3, 1e-6)
    assert metrics.ece(p, truth) < 0.015
    kept_ece, plain_ece = (metrics.ece(c.predict_proba(logits / 2), given) for c in (kept, plain))
    assert kept_ece < 0.015 < 0.04 < plain_ece


@pytest.mark.parametrize("count", [30, 200, 3000])
def test_clean_labels_keep_the_plain_temperature(count):
    for seed in range(8):
        arrays = examples(count, seed=seed)
        kept = fit_calibrator(*arrays, calibrator="shrunk_ts", wrong_labels="keep")
        assert kept == fit_calibrator(*arrays, calibrator="shrunk_ts")


def test_the_command_reports_wrong_labels_and_discounts_them_if_asked(tmp_path, capsys):
    logits, truth = examples(2000)
    arrays = {"val_logits": logits[:1000], "val_labels": changed(truth[:1000], 0.2)}
    np.savez(tmp_path / "p.npz", logits=logits[1000:], labels=truth[1000:], **arrays)
    command = ["calibrate", str(tmp_path / "p.npz"), "--discount-wrong-labels", "--out"]
    assert main([*command, str(tmp_path / "ets"), "--calibrator", "ets"]) == 2
    assert main([*command, str(tmp_path / "out")]) == 0
    assert "of the validation labels seem wrong" in capsys.readouterr().out
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert results["test"]["ensemble"]["ece"] < 0.04
    assert results["methods"]["pool_then_calibrate"]["ece"] > 0.15
    assert load_calibrator(tmp_path / "out").is_discounted


def test_stated_shares_follow_bayes_rule_whatever_shares_calibrated(tmp_path):
    wanted = np.array([0.7, 0.2, 0.1, 0.0])
    # As after training with balanced class weights: the logits assume equal shares.
    fitted = fit_calibrator(*examples(8000, (0.1, 0.1, 0.2, 0.6)), order="pool")
    assert fitted.assumed_shares == pytest.approx([0.25] * 4, abs=0.03)
    logits, _ = examples(3000, wanted, seed=1)
    assert fitted.estimate_class_shares(logits) == pytest.approx(wanted, abs=0.02)
    fitted.with_class_shares(10 * wanted).save(tmp_path / "c.json")
    exact = softmax(logits, axis=1) * wanted
    found = load_calibrator(tmp_path / "c.json").predict_proba(logits)
    assert_allclose(found, exact / exact.sum(axis=1, keepdims=True), atol=0.05)
    for shares in ([1, 1], [0] * 4, [1, 1, -1, 1], [np.nan] * 4):
        with pytest.raises(UserError, match="each of the 4 classes"):
            fitted.with_class_shares(shares)


@pytest.mark.parametrize("wrong", [0.05, 0.15])
def test_wrong_labels_do_not_erase_classes_that_are_rare_in_use(wrong):
    logits, truth = examples(4000)
    fitted = fit_calibrator(logits, changed(truth, wrong), wrong_labels="keep")
    shares = np.array([0.85, 0.07, 0.04, 0.04])
    logits, _ = examples(2000, shares, seed=2)
    assert fitted.wrong_share > 0
    assert fitted.estimate_class_shares(logits) == pytest.approx(shares, abs=0.015)
    exact = softmax(logits + np.log(shares), axis=1)
    exact = (1 - wrong) * exact + wrong * (1 - exact) / 3
    assert np.abs(fitted.with_class_shares(shares).predict_proba(logits) - exact).mean() < 0.01
