"""Drift, class shares and subjects, on images whose distribution is known."""

import pickle

import numpy as np
import pytest
import scipy.ndimage

import dre_jax
from dre_jax.calibration.unknown import Detector
from dre_jax.errors import UserError
from dre_jax.main import main
from tests.helpers import Perceptron, write_image

CONFIG = {"train.epochs": 6, "data.val_size": 0.4, "data.test_size": 0.1, "augment.pad": 0}
CONFIG |= {"method.members": 2, "method.density": 1.0}


def draw(labels, seed, signal=30):
    """A class lights its own rows, and has a brightness of its own."""
    noise = np.random.default_rng(seed).normal(90, 25, (len(labels), 6, 6, 1))
    lit = np.eye(3)[labels].repeat(2, axis=1)[..., None, None]
    return np.uint8((noise + signal * (lit + labels[:, None, None, None] / 6)).clip(0, 255))


@pytest.fixture(scope="module")
def model():
    labels = np.arange(900) % 3
    return dre_jax.fit(CONFIG, data=(draw(labels, 0), labels), module=Perceptron())


def batches(shares, count=100):
    random = np.random.default_rng(1)
    return (draw(random.choice(3, 100, p=shares), seed) for seed in range(1, count + 1))


def darker(images):
    return np.uint8(scipy.ndimage.gaussian_filter(0.85 * images, (0, 0.4, 0.4, 0)))


@pytest.mark.parametrize("shares", [None, (0.8, 0.1, 0.1), (0, 0, 1)])
def test_other_class_shares_are_no_drift_and_darker_images_are(model, shares):
    assert np.mean([model.drift(each).drifted for each in batches(shares)]) <= 0.05
    assert np.mean([model.drift(darker(each)).drifted for each in batches(shares, 20)]) >= 0.9


def test_drift_is_reported_and_bars_an_estimate_of_shares(model, tmp_path):
    model.save(tmp_path / "m.safetensors")
    model = pickle.loads(pickle.dumps(model))
    (images,) = batches((0.6, 0.2, 0.2), 1)
    assert model.drift(images) == dre_jax.load(
        tmp_path / "m.safetensors", module=Perceptron()
    ).drift(images)
    assert model.estimate_class_shares(images)["0"] == pytest.approx(0.6, abs=0.15)
    with pytest.warns(dre_jax.DreWarning, match="Do not trust their confidence"):
        model.predict(darker(images))
    with pytest.raises(UserError, match="Class shares cannot be estimated"):
        model.estimate_class_shares(darker(images))
    with pytest.raises(UserError, match="takes 20 images"):
        model.drift(images[:5])
    labels = np.arange(300) % 3
    assert not model.calibrate(darker(draw(labels, 7)), labels).drift(darker(images)).drifted


def test_a_weak_model_estimates_no_shares(model):
    labels = np.arange(300) % 3
    weak = model.calibrate(images := draw(labels, 7, signal=6), labels)
    with pytest.raises(UserError, match="too weak"):
        weak.estimate_class_shares(images)


def test_sets_follow_a_share_of_zero(model):
    found = model.with_class_shares([0, 1, 1]).predict(draw(np.zeros(15, int), 1))
    assert found.sets[:, 1:].any(axis=1).all()
    assert not found.sets[:, 0].any()


def test_eight_times_the_usual_share_of_unknown_images_warns_whatever_set_the_threshold():
    assert Detector([0], [1], 0, 0.047, 20).are_far_more(53, 135)


def test_a_subjects_answer_is_calibrated_as_such_if_the_run_had_groups(model, tmp_path, capsys):
    subjects = np.arange(3000) // 5
    data = {"x_train": draw(subjects % 3, 0, 9), "y_train": subjects % 3, "who": subjects}
    grouped = dre_jax.fit(
        CONFIG | {"data.group_by": "who"}, tmp_path / "run", data=data, module=Perceptron()
    )
    grouped = dre_jax.load(tmp_path / "run", module=Perceptron())
    images = draw(subjects % 3, 1, 9)
    found = grouped.predict(images, groups=subjects)
    is_right = found.label.astype(int) == found.input % 3
    assert (
        is_right.mean() > np.mean(grouped.predict(images).label.astype(int) == subjects % 3) + 0.1
    )
    assert found.confidence.mean() == pytest.approx(is_right.mean(), abs=0.04)
    with pytest.warns(dre_jax.DreWarning, match="calibrated for single images"):
        assert model.predict(draw(subjects[:10], 1), groups=[*"aaaaabbbbb"]).input.tolist() == [
            "a",
            "b",
        ]


def test_the_command_groups_by_a_column_or_a_pattern(finished_run, tmp_path, capsys):
    for at in range(4):
        write_image(tmp_path / f"p{at // 2}_{at}.png", np.full((8, 8), 9 * at, np.uint8))
    (tmp_path / "t.csv").write_text("file,who\np0_0.png,x\np0_1.png,y\np1_2.png,y\np1_3.png,y\n")
    for source, by, names in (
        (tmp_path, r"(p\d)_\d", ["p0", "p1"]),
        (tmp_path / "t.csv", "who", ["x", "y"]),
    ):
        assert main(["predict", str(finished_run[0]), str(source), "--group-by", by]) == 0
        shown = capsys.readouterr()
        assert [line.split()[0] for line in shown.out.splitlines()[1:]] == names
        assert "calibrated for single images" in shown.err


@pytest.mark.parametrize("row", ["b.png,NaN", "b.png,", ",y"])
def test_rows_without_a_subject_are_not_pooled_as_one(finished_run, tmp_path, capsys, row):
    for name in "ab":
        write_image(tmp_path / f"{name}.png", np.zeros((8, 8), np.uint8))
    (table := tmp_path / "t.csv").write_text(f"file,who\na.png,x\n{row}\n")
    assert main(["predict", str(finished_run[0]), str(table), "--group-by=who"]) == 2
    assert "no who, or no image" in capsys.readouterr().err


@pytest.mark.parametrize("groups", [[1, np.nan, np.nan], ["a", None, None]])
def test_missing_groups_are_refused(model, groups):
    with pytest.raises(dre_jax.UserError, match="missing values"):
        model.calibrate(draw(np.arange(3), 1), range(3), groups=groups)
