"""Rules and a new place, from the command line to the exports."""

import csv
import shutil

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_array_equal

import dre_jax
from dre_jax import UserError
from dre_jax.main import main
from tests.helpers import TINY, flags, refusal, splits_of, write_image

DATA = splits_of(TINY)
IMAGES = DATA.test.images()


def columns(path):
    with path.open(encoding="utf-8") as file:
        return {name: cells for name, *cells in zip(*csv.reader(file), strict=True)}


def test_a_stored_rule_reaches_predictions_and_both_exports(finished_run, tmp_path):
    folder, plain = finished_run
    rule = ["--catch=3=0.8", "--cost=5=30", f"--model={tmp_path}/m.safetensors"]
    assert main(["export", str(folder), *rule, f"--onnx={tmp_path}/m.onnx"]) == 0
    found, usual = dre_jax.load(tmp_path / "m.safetensors").predict(IMAGES), plain.predict(IMAGES)
    assert usual.flagged is None
    assert len(found) == 7

    # Of six or seven validation examples, the lowest sets the threshold.
    val = plain.predict(DATA.val.images()[DATA.val.labels == 3])
    least = np.where(val.unknown, 1, val.probs[:, 3]).min()
    assert_array_equal(found.flagged, (usual.probs[:, 3] >= least) | usual.unknown)
    cheapest = (usual.probs * np.where(np.arange(10) == 5, 30, 1)).argmax(axis=1)
    decided = np.where(found.flagged, 3, cheapest)
    assert_array_equal(found.label.astype(int), decided)
    assert_array_equal(found.confidence, usual.probs[range(100), decided])
    assert_array_equal(found.likeliest, usual.label)
    assert np.any(found.label != usual.label)

    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    exported = session.run(["flagged", "cheapest"], {"images": IMAGES})
    assert_array_equal(exported, [found.flagged, cheapest])
    net = pytest.importorskip("cv2").dnn.readNetFromONNX(str(tmp_path / "m.onnx"))
    net.setInput(IMAGES)
    assert_array_equal([np.ravel(each) for each in net.forward(["flagged", "cheapest"])], exported)

    np.save(tmp_path / "in.npy", IMAGES)
    command = ["predict", f"{tmp_path}/m.safetensors", f"{tmp_path}/in.npy"]
    assert main([*command, f"--out={tmp_path}/out.csv"]) == 0
    assert columns(tmp_path / "out.csv")["flagged"] == [str(f).lower() for f in found.flagged]


def test_a_rule_meets_other_options(finished_run):
    ruled = finished_run[1].with_rule(catch={"3": 0.8})
    flagged = ruled.predict(IMAGES).flagged
    both = ruled.predict(IMAGES, risk=0.2)
    assert_array_equal(both.flagged, flagged)
    assert both.unsure.any()
    assert_array_equal(ruled.with_class_shares(np.arange(1, 11)).predict(IMAGES).flagged, flagged)
    assert ruled.with_rule().predict(IMAGES).flagged is None
    with pytest.raises(UserError, match="no thresholds to catch"):
        ruled.with_calibrator(ruled.calibrator)
    with pytest.raises(UserError, match="costs answer another"):
        ruled.predict(IMAGES, risk=0.2, costs={"1": 2})


def test_a_finished_run_takes_a_rule_and_ends_with_a_few_lines(finished_run, tmp_path, capsys):
    run = shutil.copytree(finished_run[0], tmp_path / "run")
    command = ["train", f"--workdir={run}", *flags(TINY)]
    assert "at least 19 independent" in refusal(capsys, *command, "--catch=3=0.95")
    assert main([*command, "--catch=3=0.8"]) == 0
    lines = capsys.readouterr().out.split("\n\n")[-1].splitlines()
    lines = [line for line in lines if "It cannot find" not in line]
    labels = [line.partition(":")[0] for line in lines]
    assert labels == ["Accuracy", "Weakest class", "Rule", "Trust", "Data", "Next", "Report"]
    is_own, flagged = DATA.test.labels == 3, dre_jax.load(run).predict(IMAGES).flagged
    assert f"missed {np.sum(is_own & ~flagged)} of {is_own.sum()}" in lines[2]
    assert f"flagged {np.sum(~is_own & flagged)} of the {np.sum(~is_own)} others" in lines[2]
    assert "ECE" not in "".join(lines)
    assert main([*command, "--catch=3=0.8", "--verbose"]) == 0
    assert "ECE %" in capsys.readouterr().out


@pytest.mark.slow
def test_a_new_place_is_marked_and_then_calibrated_for(finished_run, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for row, (image, label) in enumerate(zip(IMAGES, DATA.test.labels, strict=True)):
        write_image(
            tmp_path / ("few" if row < 60 else "rest") / str(label) / f"{row}.png", 255 - image
        )
    run = str(finished_run[0])
    assert main(["predict", run, "rest", "--out=before.csv"]) == 0
    assert "dre-jax calibrate MODEL --data" in capsys.readouterr().err
    assert columns(tmp_path / "before.csv")["unknown"].count("true") > 30
    assert main(["predict", run, "rest"]) == 0
    assert capsys.readouterr().out.count(" true ") > 30

    assert main(["calibrate", run, "--data=few"]) == 0
    assert "exists already" in refusal(capsys, "calibrate", run, "--data=few")
    assert main(["predict", "tiny_few.safetensors", "rest", "--out=after.csv"]) == 0
    assert list(columns(tmp_path / "after.csv")) == [
        "input",
        "label",
        "confidence",
        "unknown",
        "unknown_score",
    ]

    def gap(name):
        table = columns(tmp_path / name)
        right = [
            f"/{said}/" in path for path, said in zip(table["input"], table["label"], strict=True)
        ]
        return abs(np.float64(table["confidence"]).mean() - np.mean(right))

    assert gap("after.csv") < gap("before.csv") / 2
    assert "on every image" in refusal(capsys, "calibrate", run, "--data", seen(tmp_path))
    wary = ["--data=few", "--out=wary.safetensors", "--config.eval.false_alarms=0.2"]
    assert main(["calibrate", run, *wary]) == 0
    assert dre_jax.load("wary.safetensors").detector.false_alarms == pytest.approx(12 / 61)


def seen(folder):
    np.savez(folder / "seen.npz", x_train=DATA.val.images(), y_train=DATA.val.labels)
    return folder / "seen.npz"
