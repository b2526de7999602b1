import base64
import json
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy.special import softmax

from dre_jax import metrics
from dre_jax.calibration import load_calibrator
from dre_jax.main import main
from tests.helpers import ensemble_logits, plots, refusal

LOGITS, LABELS = ensemble_logits(examples=1000, classes=3)
ARRAYS = {
    "logits": LOGITS[:, 400:],
    "labels": LABELS[400:],
    "val_logits": LOGITS[:, :400],
    "val_labels": LABELS[:400],
}
NAME = "<b>$x_1$</b>"


def calibrated(folder, arrays, *flags):
    np.savez(folder / "in.npz", **arrays)
    assert main(["calibrate", str(folder / "in.npz"), "--out", str(folder / "out"), *flags]) == 0
    return json.loads((folder / "out/results.json").read_text())


@pytest.fixture(scope="module")
@plots(are_drawn=True)
def done(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibrate")
    names = {"class_names": [NAME, "猫", r"$\bad{"]}
    return folder / "out", calibrated(folder, ARRAYS | names, "--bins", "10")


def test_results_and_the_saved_calibrator(done):
    out, results = done
    methods = results["methods"]
    assert {"logit_mean", "pool", "calibrate_then_pool", "joint", "median"} < set(methods)
    assert results["test"]["ensemble"] == methods["pool_then_calibrate"]
    probs = load_calibrator(out / "calibrator.json").predict_proba(ARRAYS["logits"])
    assert methods["pool_then_calibrate"]["ece"] == metrics.ece(probs, ARRAYS["labels"], bins=10)
    assert methods["pool_then_calibrate"]["nll"] < methods["pool"]["nll"]
    assert [point["size"] for point in results["ensemble_size"]["pool"]] == [1, 2, 3]
    alone = np.mean([member["nll"] for member in results["test"]["members"]])
    assert results["ensemble_size"]["pool"][0]["nll"] == pytest.approx(alone)


def test_the_report_is_self_contained_and_names_stay_text(done):
    page = (done[0] / "report.html").read_text(encoding="utf-8")
    assert "<b>" not in page
    assert "&lt;b&gt;$x_1$&lt;/b&gt;" in page
    assert not re.search(r'(src|href)="(?!data:|#)|<script', page)
    assert page.index("It is right on") < page.index("<table>")
    assert "Before, it was over-confident" in page
    plots = map(base64.b64decode, re.findall(r'svg\+xml;base64,([^"]+)', page))
    texts = [text for plot in plots for text in ElementTree.fromstring(plot).itertext()]
    assert texts.count(NAME) == 2  # On the confusion matrix's axes.


def test_probabilities_give_the_same_and_test_labels_fit_nothing(done, tmp_path):
    arrays = {
        "probs": softmax(ARRAYS["logits"], axis=-1),
        "labels": np.roll(ARRAYS["labels"], 1)[:, None].astype(float),
        "val_probs": softmax(ARRAYS["val_logits"], axis=-1),
        "val_labels": ARRAYS["val_labels"],
    }
    for name, method in calibrated(tmp_path, arrays)["methods"].items():
        expected = done[1]["methods"][name]
        assert np.allclose(method["temperature"] or 1, expected["temperature"] or 1, rtol=1e-4)
        assert method["entropy"] == pytest.approx(expected["entropy"], rel=1e-3)


def test_one_model_without_validation(tmp_path, capsys):
    results = calibrated(tmp_path, {"logits": LOGITS[0], "labels": LABELS})
    assert set(results["methods"]) == {"logit_mean", "pool", "median", "trimmed_mean"}
    assert results["test"]["disagreement"] is None
    assert "Add val_logits" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"logits": np.where(LOGITS[:, 400:] > 9, np.nan, 0)}, ": logits has NaN at index"),
        ({"val_logits": LOGITS[:, :400] * np.inf}, "val_logits has an infinite value"),
        ({"val_labels": LABELS[:400] + 1}, "val_labels has 3, not a class from 0 to 2"),
        ({"labels": LABELS[400:].astype(str)}, "labels must hold class numbers"),
        ({"labels": LABELS}, "labels has shape (1000,), but logits has shape (3, 600, 3)"),
        ({"val_logits": LOGITS[:2, :400]}, "val_logits has 2 members"),
        ({"val_logits": LOGITS[:, :0], "val_labels": LABELS[:0]}, "val_logits is empty"),
        ({"logits": None, "probs": np.ones((3, 600, 3))}, "probs has a row that sums to 3"),
        ({"probs": LOGITS}, "exactly one of logits and probs"),
        ({"val_labels": None}, "it needs val_labels"),
        ({"logits": np.zeros(600)}, "labels has 2, not a class from 0 to 1"),
        ({"class_names": ["a"]}, "class_names has shape (1,)"),
        ({"class_names": np.array(["a", "b", "c"], object)}, "class_names cannot be read"),
        ({"format_version": 9}, "Upgrade"),
    ],
)
def test_bad_arrays_are_named(change, cause, tmp_path, capsys):
    np.savez(tmp_path / "in.npz", **{k: v for k, v in (ARRAYS | change).items() if v is not None})
    assert cause in refusal(capsys, "calibrate", tmp_path / "in.npz", "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_bad_files_and_flags(done, tmp_path, capsys):
    source, out = done[0].parent / "in.npz", tmp_path / "out"
    (tmp_path / "cut.npz").write_bytes(source.read_bytes()[:999])
    assert "truncated" in refusal(capsys, "calibrate", tmp_path / "cut.npz", "--out", out)
    assert "no file" in refusal(capsys, "calibrate", tmp_path / "none.npz", "--out", out)
    assert "bins must be" in refusal(capsys, "calibrate", source, "--out", out, "--bins", "0")
    assert "already holds" in refusal(capsys, "calibrate", source, "--out", done[0])
