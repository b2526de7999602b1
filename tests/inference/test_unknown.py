"""The detector of unknown inputs, and the other ways not to answer."""

import csv
import json
import shutil

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from scipy.special import softmax
from scipy.stats import entropy
from sklearn.covariance import shrunk_covariance
from sklearn.datasets import load_digits

import dre_jax
from dre_jax import DreWarning, UserError
from dre_jax.calibration.query import Query
from dre_jax.calibration.stage import Answers, Settings
from dre_jax.calibration.unknown import Clusters, Detector
from dre_jax.main import main
from tests.helpers import STORED, Perceptron, held_out, picture, refusal

IMAGES, LABELS = np.uint8(15 * load_digits().images[..., None]), load_digits().target
MODULE, NOISE = Perceptron(10, 64), picture(0, (100, 8, 8, 1))
SETTINGS = {"train.epochs": 6, "augment.pad": 0, "method.density": 1.0, "data.val_size": 300}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, dre_jax.fit(SETTINGS, folder, data=(IMAGES, LABELS), module=MODULE)


def test_the_distance_is_mahalanobis():
    random, labels = np.random.default_rng(0), np.arange(600) % 3
    # The scatter lies in four directions, so the others do share one variance.
    scatter = random.normal(size=(600, 4)) * [0.02, 0.01, 0.01, 0.005]
    points = np.c_[scatter, 0.01 * np.eye(3)[labels], np.ones((600, 5))]
    means = np.array([points[labels == label].mean(axis=0) for label in range(3)])
    precision = np.linalg.inv(shrunk_covariance(np.cov((points - means[labels]).T), 0.05))
    new, logits = points[:50] + 0.01 * random.normal(size=(50, 12)), random.normal(size=(50, 3))
    expected = cdist(new, means, "mahalanobis", VI=precision).min(axis=1) ** 2
    found = Clusters.fit(points, labels, 3).signals(logits, new)
    assert np.ptp(found[:, 0] - np.log(expected)) < 0.01
    assert_allclose(found[:, 1], entropy(softmax(logits, axis=1), axis=1))


@pytest.mark.parametrize(("held", "expected"), [(9, 0.1), (39, 0.05), (500, 25 / 501)])
def test_false_alarms_come_as_often_as_the_detector_says(held, expected):
    random = np.random.default_rng(0)
    new = random.normal(size=(4000, 3))
    fits = [
        Detector.fit(
            held_out(np.zeros((1, held, 2)), None, signals=random.normal(size=(held, 3))),
            Settings(),
        )
        for _ in range(300)
    ]
    assert fits[0].false_alarms == pytest.approx(expected)
    rate = np.mean([each.apply(Answers(None, new), Query()).unknown for each in fits])
    assert rate == pytest.approx(expected, rel=0.25)


@pytest.mark.slow
def test_noise_is_unknown_and_never_sure_in_the_file_and_in_onnx(run, tmp_path):
    folder, ensemble = run
    assert 0.01 < ensemble.results["unknown"]["flagged"] < 0.1
    images = np.concatenate([IMAGES[:100], NOISE])
    with pytest.warns(DreWarning, match=r"of 200 images \(5\d%\) are unlike"):
        found = dre_jax.load(folder, module=MODULE).predict(images, risk=0.5)
    assert found.unknown[:100].mean() < 0.1 < 0.95 < found.unknown[100:].mean()
    assert_array_equal(found.unsure, found.unknown)
    assert len(found) == len(changed := found._replace(label=None)) == 7
    assert changed.unknown is found._asdict()["unknown"] is found.unknown

    dre_jax.export_onnx(ensemble, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    probs, unknown, score = session.run(None, {"images": images})
    assert_allclose(probs, found.probs, atol=1e-4)
    assert_allclose(score, found.unknown_score, atol=1e-3)
    assert_array_equal(unknown, found.unknown)
    notes = session.get_modelmeta().custom_metadata_map
    assert_array_equal(score > float(notes["unknown_threshold"]), unknown)
    is_sure = ~unknown & (probs.max(axis=1) >= json.loads(notes["risk_thresholds"])["0.01"])
    assert_array_equal(is_sure[:100], ~ensemble.predict(images[:100], risk=0.01).unsure)


@pytest.mark.slow
def test_evaluate_sets_the_detector_beside_confidence(run, tmp_path, capsys):
    folder = shutil.copytree(run[0], tmp_path / "run")
    (entry,) = dre_jax.evaluate(folder, open_set=NOISE, module=MODULE)["open_set"].values()
    assert entry["scores"]["detector"]["auroc"] > 0.99
    assert entry["detector"]["false_alarms"] == run[1].results["unknown"]["flagged"]
    assert "chance" not in capsys.readouterr().out.split("The table")[0]
    dre_jax.evaluate(folder, open_set=IMAGES[:200], module=MODULE)
    assert "The confidence scores are no better than chance" in capsys.readouterr().out


@pytest.mark.slow
def test_another_rate_is_set_without_training_again(run, tmp_path, capsys):
    folder, settings = shutil.copytree(run[0], tmp_path / "run"), {"eval.false_alarms": 0.3}
    changed = dre_jax.fit(SETTINGS | settings, folder, data=(IMAGES, LABELS), module=MODULE)
    assert "Only its scoring is done again" in capsys.readouterr().out
    assert changed.results["unknown"]["flagged"] == pytest.approx(0.3, abs=0.08)
    assert changed.detector.threshold == changed.results["unknown"]["threshold"]


@pytest.mark.slow
def test_a_guarantee_is_stricter_or_says_what_it_lacks(run):
    ensemble, images = run[1], IMAGES[:300]
    estimated, guaranteed = (
        ensemble.predict(images, risk=0.01, guarantee=each).unsure for each in (None, 0.9)
    )
    assert np.all(estimated <= guaranteed)
    assert estimated.sum() < guaranteed.sum() < 200
    with pytest.raises(UserError, match=r"needs about [\d,]+ more"):
        ensemble.predict(images, risk=0.001, guarantee=0.9)


@pytest.mark.slow
def test_class_shares_are_estimated_used_and_exported(run, tmp_path):
    ensemble, images = run[1], np.concatenate([IMAGES[LABELS == 8], IMAGES[LABELS == 1][:20]])
    shares = ensemble.estimate_class_shares(images)
    assert (shares["8"], shares["1"]) == pytest.approx((0.9, 0.1), abs=0.04)
    adapted = ensemble.with_class_shares(shares)
    before, after = (each.predict_proba(images) for each in (ensemble, adapted))
    assert before[:-20, 8].mean() < after[:-20, 8].mean()
    dre_jax.export_onnx(adapted, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert_allclose(session.run(["probs"], {"images": images})[0], after, atol=1e-4)
    with pytest.raises(UserError, match="class shares of training"):
        adapted.predict(images, risk=0.1)
    with pytest.raises(UserError, match="lack '0'"):
        ensemble.with_class_shares({"8": 1})


def test_the_command(finished_run, tmp_path, capsys):
    np.save(tmp_path / "in.npy", np.uint8([255 * (np.indices((8, 8)).sum(axis=0) % 2)] * 20))
    command = ["predict", str(finished_run[0]), str(tmp_path / "in.npy")]
    only_sevens = ",".join(f"{digit}={int(digit == 7)}" for digit in range(10))
    options = ["--unknown", "--class-shares", only_sevens, "--out", str(tmp_path / "out.csv")]
    assert main(command + options) == 0
    assert "Warning: 20 of 20 images" in capsys.readouterr().err
    row = next(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert (row["label"], row["unknown"]) == ("7", "true")
    assert float(row["unknown_score"]) > finished_run[1].detector.threshold
    assert "CLASS=NUMBER" in refusal(capsys, *command, "--class-shares", "7")
    assert "is for a risk" in refusal(capsys, *command, "--guarantee", 0.9)


def test_a_released_model_says_that_it_has_no_detector_and_can_get_one(capsys):
    folder = STORED / "run_v1"
    assert "holds no detector" in refusal(capsys, "predict", folder, "a.png", "--unknown")
    old = dre_jax.load(folder)
    with pytest.raises(UserError, match="holds no detector"):
        old.predict(IMAGES[:2]).unknown  # noqa: B018
    renewed = old.calibrate(IMAGES[:600], LABELS[:600], false_alarms=0.2)
    assert renewed.predict(IMAGES[:600]).unknown.mean() == pytest.approx(0.2, abs=0.06)
