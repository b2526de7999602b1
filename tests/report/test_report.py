import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax
from sklearn.metrics import confusion_matrix

from dre_jax import plots
from dre_jax.experiment.assessment import figures
from dre_jax.report.verdict import confidence_state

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
    ("sharpness", "state"),
    [(0.5, "under-confident"), (1, "calibrated, as far"), (2, "over-confident")],
)
def test_the_verdict_names_the_direction(sharpness, state):
    random = np.random.default_rng(0)
    truth = 2 * random.normal(size=(3000, 5))
    labels = (truth + random.gumbel(size=truth.shape)).argmax(axis=1)
    found = figures(log_softmax(sharpness * truth, axis=1), labels, 15, intervals=True)
    assert confidence_state(found).startswith(state)


def test_a_runs_report_has_its_extra_sections(finished_run):
    folder, ensemble = finished_run
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert all(f"<h2>{t}" in page for t in ("Training", "Density by layer", "Most confident"))
    mistakes = np.load(folder / "mistakes.npz")
    assert page.count("data:image/png") == len(mistakes["images"]) > 0
    probs = ensemble.predict_proba(mistakes["images"])
    assert_allclose(probs.max(axis=1), np.sort(mistakes["confidence"])[::-1], atol=1e-5)
    assert np.all(probs.argmax(axis=1) != mistakes["labels"])
