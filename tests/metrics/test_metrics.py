import functools
import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import softmax
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve

from dre_jax import UserError, metrics
from dre_jax.metrics.sampling import wilson_interval
from tests.helpers import ensemble_logits

LOGITS, LABELS = ensemble_logits(classes=7)
MEMBER_PROBS = softmax(LOGITS, axis=-1)
PROBS = MEMBER_PROBS[0]
CONFIDENCE, CORRECT = PROBS.max(axis=1), PROBS.argmax(axis=1) == LABELS


def two_classes(confidences, correct):
    confidences = np.array(confidences)
    return np.stack([confidences, 1 - confidences], axis=1), 1 - np.array(correct)


def test_known_calibration_errors():
    assert metrics.ece(*two_classes([0.95, 1.0], [1, 0]), bins=10) == pytest.approx(0.475)
    assert metrics.ece(*two_classes([1.0] * 3, [1] * 3)) == 0
    assert metrics.ece(*two_classes([0.6, 0.9], [0, 1]), bins=1) == pytest.approx(0.25)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_confidence_on_an_edge_belongs_to_the_lower_bin(dtype):
    probs, labels = two_classes([0.6, 0.55, 0.8, 0.75], [1, 0, 1, 0])
    table = metrics.reliability(probs.astype(dtype), labels, bins=10)
    assert table.count.tolist() == [0, 0, 0, 0, 0, 2, 0, 2, 0, 0]


@given(st.permutations([1] * 5 + [0] * 5))
def test_equal_mass_bins_ignore_the_order_of_ties(correct):
    error = metrics.ece(*two_classes([0.9] * 10, correct), bins=5, binning="equal_mass")
    assert error == pytest.approx(0.4)


def test_scores_agree_with_scikit_learn():
    assert metrics.accuracy(PROBS, LABELS) == sk.accuracy_score(LABELS, PROBS.argmax(axis=1))
    assert metrics.top_k_accuracy(PROBS, LABELS) == sk.top_k_accuracy_score(LABELS, PROBS, k=5)
    assert metrics.nll(PROBS, LABELS) == pytest.approx(sk.log_loss(LABELS, PROBS))
    squares = sk.mean_squared_error(np.eye(7)[LABELS], PROBS)
    assert metrics.brier(PROBS, LABELS) == pytest.approx(7 * squares)
    assert_allclose(metrics.entropy(PROBS), stats.entropy(PROBS, axis=1))


@pytest.mark.parametrize(
    ("binning", "theirs"), [("equal_width", "uniform"), ("equal_mass", "quantile")]
)
def test_bins_agree_with_scikit_learn(binning, theirs):
    accuracy, confidence = calibration_curve(CORRECT, CONFIDENCE, n_bins=10, strategy=theirs)
    options = {"bins": 10, "binning": binning}
    table = metrics.reliability(PROBS, LABELS, **options)
    used, gaps = table.count > 0, abs(accuracy - confidence)
    assert_allclose([table.accuracy[used], table.confidence[used]], [accuracy, confidence])
    assert metrics.ece(PROBS, LABELS, **options) == pytest.approx(gaps @ table.count[used] / 400)
    assert metrics.max_calibration_error(PROBS, LABELS, **options) == pytest.approx(gaps.max())


def test_classwise_ece_and_gap():
    def one_class(label):
        share, mean = calibration_curve(
            label == LABELS, PROBS[:, label], n_bins=5, strategy="uniform"
        )
        counts = np.histogram(PROBS[:, label], 5, (0, 1))[0]
        return abs(share - mean) @ counts[counts > 0] / 400

    expected = np.mean([one_class(label) for label in range(7)])
    assert metrics.classwise_ece(PROBS, LABELS, bins=5) == pytest.approx(expected)
    assert metrics.confidence_gap(*two_classes([0.9, 0.9], [1, 0])) == pytest.approx(0.4)
    assert metrics.confidence_gap(*two_classes([0.6, 0.6], [1, 1])) == pytest.approx(-0.4)


@given(st.integers(0, 1000), st.integers(1, 5), st.integers(2, 6), st.floats(0.1, 10))
def test_the_deviation_of_a_mean_is_the_mean_deviation_less_the_diversity(
    seed, members, classes, sharpness
):
    logits, labels = ensemble_logits(members, 30, classes, sharpness, seed)
    probs = softmax(logits, axis=-1)
    parts = metrics.deviation_decomposition(probs, labels)
    pairs = [((p - q) ** 2).sum(axis=1).mean() for p, q in itertools.product(probs, repeat=2)]
    assert parts.diversity == pytest.approx(np.mean(pairs))
    pooled = metrics.deviation_from_calibration(probs.mean(axis=0), labels)
    assert pooled == pytest.approx(parts.members - parts.diversity)


def test_deviation_is_zero_when_calibrated_and_negative_when_timid():
    assert metrics.deviation_from_calibration(*two_classes([0.75] * 4, [1, 1, 1, 0])) == 0
    assert metrics.deviation_from_calibration(*two_classes([0.75] * 4, [1] * 4)) == -0.25


def test_diversity():
    votes = np.eye(3)[[[0, 0], [0, 1], [0, 1]]]
    assert metrics.disagreement(votes) == pytest.approx(1 / 3)
    assert_allclose(metrics.mutual_information(votes), [0, stats.entropy([1, 2])])
    assert metrics.mask_overlap([[1, 1, 0, 0], [0, -2, 3, 0]]) == pytest.approx(1 / 3)
    assert np.isnan(metrics.disagreement(votes[:1]))


def test_risk_coverage_by_hand():
    case = two_classes([0.6, 0.9, 0.8, 0.8], [0, 1, 0, 1])
    curve = metrics.risk_coverage(*case)
    assert_allclose(curve, [[0.9, 0.8, 0.8, 0.6], [0.25, 0.75, 0.75, 1], [0, 1 / 3, 1 / 3, 0.5]])
    assert metrics.aurc(*case) == pytest.approx((2 / 3 + 0.5) / 4)


@pytest.mark.parametrize("count", [1, 19, 20, 21, 100])
def test_ranking_scores_are_scikit_learns_also_with_ties(count):
    truth = np.arange(60 + count) >= 60
    scores = np.random.default_rng(count).normal(truth).round(1)
    known, unknown = scores[~truth], scores[truth]
    assert metrics.auroc(known, unknown) == pytest.approx(sk.roc_auc_score(truth, scores))
    expected = sk.average_precision_score(truth, scores)
    assert metrics.average_precision(known, unknown) == pytest.approx(expected)
    for positive, curve in (("unknown", (truth, scores)), ("known", (~truth, -scores))):
        false_rate, true_rate, _ = sk.roc_curve(*curve, drop_intermediate=False)
        expected = false_rate[np.argmax(true_rate >= 0.95)]
        assert metrics.fpr_at_95_tpr(known, unknown, positive=positive) == pytest.approx(expected)


def test_detection():
    known, unknown = np.arange(1, 21), [10.5, 30, 30, 30]
    assert metrics.auroc(known, unknown) == 0.875
    assert metrics.fpr_at_95_tpr(known, unknown) == 0.5
    assert metrics.fpr_at_95_tpr(known, unknown, positive="known") == 0.25
    assert metrics.average_precision(known, unknown) == pytest.approx(3 / 4 + 4 / 14 / 4)
    scores, truth = np.append(known, unknown), np.arange(24) >= 20
    curve = metrics.f_score_curve(known, unknown)
    assert_allclose(curve.f_score, [sk.f1_score(truth, scores >= t) for t in curve.threshold])
    assert metrics.median_entropy_gap([[1, 0]], [[0.5, 0.5]]) == pytest.approx(np.log(2))


@pytest.mark.parametrize(
    "function",
    [
        metrics.accuracy,
        metrics.top_k_accuracy,
        metrics.nll,
        metrics.brier,
        metrics.ece,
        functools.partial(metrics.ece, binning="equal_mass"),
        metrics.classwise_ece,
        metrics.max_calibration_error,
        metrics.confidence_gap,
        metrics.deviation_from_calibration,
        metrics.aurc,
        lambda probs, labels: metrics.entropy(probs),
    ],
)
def test_works_under_jit(function):
    probs = np.float32(PROBS)
    expected = function(probs, LABELS)
    assert_allclose(jax.jit(function)(probs, LABELS), expected, atol=1e-5)
    assert_allclose(jax.jit(lambda probs: function(probs, LABELS))(probs), expected, atol=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        metrics.disagreement,
        metrics.mutual_information,
        lambda probs: metrics.mask_overlap(probs > 0.1),
        lambda probs: metrics.deviation_decomposition(probs, LABELS),
    ],
)
def test_ensemble_metrics_work_under_jit(function):
    assert_allclose(jax.jit(function)(MEMBER_PROBS), function(MEMBER_PROBS), atol=1e-5)


def test_a_probability_of_zero_stays_finite():
    assert metrics.nll([[1.0, 0.0]], [1]) == pytest.approx(87.3365, abs=1e-4)


@pytest.mark.parametrize(
    ("probs", "labels", "cause"),
    [
        ([[2.0, -1.0]], [0], "are these logits"),
        ([[0.5, 0.6]], [0], "probs has a row that sums to 1.1"),
        ([[np.nan, 1.0]], [0], "probs has NaN"),
        ([[0.5, 0.5]], [2], "labels has 2"),
        ([[0.5, 0.5]], [0, 1, 1], "labels has shape"),
        (np.zeros((0, 2)), [], "probs is empty"),
    ],
)
def test_bad_input_is_named(probs, labels, cause):
    with pytest.raises(UserError, match=cause):
        metrics.ece(probs, labels)


def test_the_ece_of_a_calibrated_model_is_the_binomial_mean_deviation():
    counts = np.arange(101)
    expected = stats.binom.pmf(counts, 100, 0.8) @ abs(counts / 100 - 0.8)
    assert metrics.ece_if_calibrated([[0.8, 0.2]] * 100) == pytest.approx(expected, rel=0.15)


def test_bootstrap_intervals_have_the_normal_width():
    intervals = metrics.bootstrap_intervals(PROBS, LABELS, resamples=2000)
    for name, values in {"accuracy": CORRECT, "nll": -np.log(PROBS[range(400), LABELS])}.items():
        half = 1.96 * values.std() / 20
        assert_allclose(intervals[name], values.mean() + np.array([-half, half]), atol=0.15 * half)
    assert intervals["ece"][0] < metrics.ece(PROBS, LABELS) < intervals["ece"][1]


@pytest.mark.parametrize("right", [0, 7, 10])
def test_wilson_intervals_agree_with_scipy(right):
    expected = stats.binomtest(right, 10).proportion_ci(method="wilson")
    assert_allclose(wilson_interval(np.array(right / 10), np.array(10)), expected, atol=1e-6)


def test_the_overlap_of_pytrees_is_over_all_their_leaves():
    stacked = {
        "a": np.array([[1, 1, 0], [1, 0, 0]]),
        "b": None,
        "c": [np.array([[[0, 1]], [[1, 0]]])],
    }
    apart = [jax.tree.map(lambda leaf, slot=slot: leaf[slot], stacked) for slot in range(2)]
    for masks in (stacked, apart, (stacked["a"], stacked["c"]), [[1, 1, 0, 0, 1], [1, 0, 0, 1, 0]]):
        assert metrics.mask_overlap(masks) == pytest.approx(1 / 4)


def test_frames_of_one_subject_narrow_no_interval():
    random = np.random.default_rng(0)
    confidence, labels = random.uniform(0.5, 1, 12), np.arange(12) < 2
    probs, subjects = np.c_[confidence, 1 - confidence], np.arange(12).repeat(10)
    frames = metrics.bootstrap_intervals(probs[subjects], labels[subjects], groups=subjects)
    assert frames["accuracy"] == pytest.approx((0.55, 0.95), abs=0.005)
    for name, interval in metrics.bootstrap_intervals(probs, labels).items():
        assert frames[name] == pytest.approx(interval)
