import csv
import io
import re

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import confusion_matrix

from dre_jax import DreWarning, plots
from dre_jax.apps.report.run import show_results, verdict
from dre_jax.calibration.stage import Recipe, Settings
from dre_jax.data.targets import Target
from dre_jax.files import to_plain
from dre_jax.inference.prediction import Prediction, prediction_columns
from dre_jax.runs.metrics import assess, decide
from dre_jax.runs.predictions import Predictions
from tests.helpers import ensemble_logits, held_out

PROBS, LABELS = np.array([[0.9, 0.1]] * 4 + [[0.4, 0.6]] * 2), np.array([0, 0, 0, 1, 1, 0])


@pytest.mark.parametrize(
    "plot",
    [
        plots.reliability_diagram,
        plots.confidence_histogram,
        plots.risk_coverage_curve,
        plots.class_accuracy,
        plots.confusion_matrix,
    ],
)
def test_plots_take_and_return_axes_and_leave_settings_alone(plot):
    matplotlib.get_backend()  # The first call chooses one, and records it among the settings.
    before, ax = dict(matplotlib.rcParams.copy()), Figure().subplots()
    assert plot(PROBS, LABELS, ax=ax) is ax
    assert plot(PROBS, LABELS).has_data()
    assert dict(matplotlib.rcParams.copy()) == before


def test_plots_show_the_right_numbers():
    line = plots.reliability_diagram(PROBS, LABELS, ax=Figure().subplots()).containers[-1][0]
    assert_allclose(line.get_xydata(), [[0.6, 0.5], [0.9, 0.75]])
    right, wrong = plots.confidence_histogram(PROBS, LABELS, bins=4, ax=Figure().subplots()).patches
    assert_array_equal([right.get_data()[0], wrong.get_data()[0]], [[0, 0, 1, 3], [0, 0, 1, 1]])
    expected = confusion_matrix(LABELS, PROBS.argmax(axis=1))
    assert_array_equal(plots.confusion_counts(PROBS, LABELS), expected)


@pytest.mark.parametrize(
    ("sharpness", "state"), [(0.5, "under-confident"), (1, "matches"), (2, "over-confident")]
)
def test_the_verdict_names_the_direction(sharpness, state):
    assert state in dict(verdict_of(1000, sharpness))["Trust"]


@pytest.mark.parametrize(
    ("sharpness", "val_sharpness", "val_size", "order", "lam", "expected"),
    [
        (3, 3, 0, "pool", None, ["Hold out validation examples (val_logits"]),
        (3, 3, 50, "pool", "inf", ["eval.order=pool_then", "fewer train.epochs"]),
        (0.5, 0.5, 0, "pool", 10, ["(data.val_size)", "raise method.lams"]),
        (0.5, 1, 50, "joint", "inf", ["50 validation", "shrunk_ts", "more train.epochs"]),
        (2, 1, 1000, "joint", None, ["same source"]),
        (1, 2, 1000, "joint", None, ["same source"]),
        (2, 2, 3000, "joint", "inf", []),
    ],
)
def test_a_miscalibrated_model_gets_advice(
    sharpness, val_sharpness, val_size, order, lam, expected, capsys
):
    test = held_out(*ensemble_logits(1, 1500, sharpness=sharpness))
    val = held_out(*ensemble_logits(1, val_size, sharpness=val_sharpness, seed=1))
    predictions = Predictions(test, val if val_size else None, tuple("abcde"))
    results = assess(predictions, decide(predictions, Settings(Recipe(order=order), "keep")), 15)
    if lam:
        results["training"], results["test"]["members"][0]["lam"] = {"examples": 9}, lam
    show_results(to_plain(results), verbose=True)
    advice = "".join(re.findall("What to change.*", capsys.readouterr().out))
    assert bool(advice) == bool(expected)
    assert [text for text in expected if text not in advice] == []


def test_a_runs_report_has_its_extra_sections(finished_run):
    folder, ensemble = finished_run
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert all(f"<h2>{t}" in page for t in ("Training", "Density by layer", "Most confident"))
    mistakes = np.load(folder / "mistakes.npz")
    assert page.count("data:image/png") == len(mistakes["images"]) + len(mistakes["finding_images"])
    assert (
        len(mistakes["images"])
        == round(100 * (1 - ensemble.results["test"]["ensemble"]["accuracy"]))
        > 0
    )
    probs = ensemble.predict_proba(mistakes["images"])
    assert_allclose(probs.max(axis=1), np.sort(mistakes["confidence"])[::-1], atol=1e-5)
    assert np.all(probs.argmax(axis=1) != mistakes["labels"])


@pytest.mark.filterwarnings("error")
def test_a_name_is_drawn_in_a_font_that_has_it_or_as_a_number():
    # Matplotlib ships the first in a font other than its usual one. No font has the second.
    names, figure = ["\u2a0c\u29c9", "\U000e0100\U0010fffd"], Figure()
    with pytest.warns(DreWarning, match="No font"):
        ax = plots.confusion_matrix(PROBS, LABELS, class_names=names, ax=figure.subplots())
    figure.savefig(io.BytesIO(), format="png")
    assert [label.get_text() for label in ax.get_yticklabels()] == [names[0], "class 1"]


def test_a_set_with_a_bar_in_a_name_can_be_taken_apart():
    ones = np.ones((1, 2))
    batch = Prediction(["x"], ["c"], [1], ones, [0], ones > 0, None)
    cells = prediction_columns([batch], [Target("", ("a|b", "c"))], ["set"])["set"]
    assert next(csv.reader(cells, delimiter="|")) == ["a|b", "c"]


def verdict_of(examples, sharpness=1.0, wrong=0.0, classes=5, **columns):
    logits, labels = ensemble_logits(1, examples, classes, sharpness)
    labels = np.where(np.arange(examples) < wrong * examples, (labels + 1) % classes, labels)
    val = held_out(*ensemble_logits(1, 2000, classes, seed=1, sharpness=1.0))
    predictions = Predictions(held_out(logits, labels, **columns), val, tuple("abcde")[:classes])
    return verdict(to_plain(assess(predictions, decide(predictions, Settings()), 15)))


def test_the_verdict_claims_no_more_than_the_test_bears():
    many, few = dict(verdict_of(1000)), dict(verdict_of(12, classes=2))
    assert many["Trust"].startswith("Its confidence matches")
    assert "Caution" not in many
    assert few["Trust"].startswith("Too few test examples to tell")
    assert "too few test examples to tell whether it does better" in few["Accuracy"]
    framed = dict(verdict_of(3000, groups=np.arange(3000) // 250))
    assert "worth 12 independent ones" in framed["Accuracy"]
    assert framed["Trust"].startswith("Too few")


def test_a_missed_promise_comes_first_with_its_likely_cause():
    first, *others = verdict_of(1500, wrong=0.2)
    assert first.label == "Caution"
    assert (
        "more than chance explains. The likely cause is that the test images differ" in first.text
    )
    assert "are easier than the test examples" in dict(others)["Next"]
