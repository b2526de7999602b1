"""Any leading axes, `where` and padding, with and without jit."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from scipy.stats import entropy

from dre_jax import UserError, calibration, metrics, pooling
from tests.helpers import ensemble_logits

LOGITS, LABELS = (
    each.reshape(shape)
    for each, shape in zip(ensemble_logits(3, 120), ((3, 4, 30, 5), (4, 30)), strict=True)
)
PROBS = softmax(LOGITS, axis=-1).astype(np.float32)
WHERE = np.arange(30) < np.array([[30], [7], [0], [18]])


@pytest.mark.parametrize(
    "metric",
    [
        *(metrics.accuracy, metrics.nll, metrics.brier, metrics.ece, metrics.classwise_ece),
        *(metrics.aurc, metrics.confidence_gap, metrics.max_calibration_error),
        *(metrics.deviation_from_calibration, calibration.fit_temperature),
        functools.partial(metrics.ece, binning="equal_mass"),
        functools.partial(metrics.top_k_accuracy, k=2),
    ],
)
def test_hidden_examples_count_as_if_they_were_left_out(metric):
    scores = LOGITS[0] if metric is calibration.fit_temperature else PROBS[0]
    expected = pytest.approx(metric(scores[WHERE], LABELS[WHERE]), rel=1e-4)
    scores = np.where(WHERE[..., None], scores, np.nan)
    for each in (metric, jax.jit(metric)):
        assert each(scores, LABELS, where=WHERE) == expected
        assert each(scores, np.where(WHERE, LABELS, -100)) == expected


@pytest.mark.parametrize("logits", [LOGITS, LOGITS[0]])
def test_calibrators_and_sets_keep_the_examples_axes(logits):
    rows, flat = logits[..., WHERE, :], logits.reshape(*logits.shape[:-3], 120, 5)
    fitted = calibration.fit_calibrator(logits, LABELS, where=WHERE)
    expected = calibration.fit_calibrator(rows, LABELS[WHERE]).predict_proba(flat).reshape(4, 30, 5)
    for predict in (fitted.predict_proba, jax.jit(fitted.predict_proba)):
        assert_allclose(predict(logits), expected, atol=1e-5)
    sets = calibration.fit_conformal(logits, LABELS, where=WHERE).predict_sets(logits)
    assert_array_equal(
        sets.reshape(120, 5), calibration.fit_conformal(rows, LABELS[WHERE]).predict_sets(flat)
    )


@pytest.mark.parametrize("logits", [LOGITS, LOGITS[0]])
@pytest.mark.parametrize("name", ["prob_mean", "logit_mean", "median"])
def test_a_calibrator_is_fitted_under_jit_as_outside_it(logits, name, tmp_path):
    fit = functools.partial(calibration.fit_calibrator, pooling=name)
    expected = fit(logits, LABELS, where=WHERE).predict_proba(logits)
    fitted = jax.jit(fit)(logits, LABELS, where=WHERE)
    fitted.save(tmp_path / "c.json")
    for probs in (
        fitted.predict_proba(logits),
        jax.jit(lambda each: each.predict_proba(logits))(fitted),
        calibration.load_calibrator(tmp_path / "c.json").predict_proba(logits),
    ):
        assert_allclose(probs, expected, atol=1e-4)


@pytest.mark.parametrize("name", pooling.POOLINGS)
def test_members_are_pooled_under_jit(name):
    pool = functools.partial(pooling.pool, pooling=name)
    assert_allclose(jax.jit(pool)(LOGITS[:, 0]), pool(LOGITS[:, 0]), atol=1e-5)


def test_sets_are_predicted_under_jit_and_other_fits_name_the_cause():
    sets = calibration.fit_conformal(LOGITS, LABELS)
    for kind in ("threshold", "adaptive", "by_class"):
        predict = functools.partial(sets.predict_sets, kind=kind)
        assert_array_equal(jax.jit(predict)(2 * LOGITS), predict(2 * LOGITS))
    ets = functools.partial(calibration.fit_calibrator, calibrator="ets")
    for fit in (ets, calibration.fit_conformal):
        with pytest.raises(UserError, match="outside"):
            jax.jit(fit)(LOGITS, LABELS)


def test_uncertainty_is_scipys_entropy_in_two_parts():
    total, aleatoric = entropy(PROBS.mean(axis=0), axis=-1), entropy(PROBS, axis=-1).mean(axis=0)
    for each in (metrics.uncertainty, jax.jit(metrics.uncertainty)):
        assert_allclose(each(PROBS), [total, aleatoric, total - aleatoric], atol=1e-5)
    expected = metrics.deviation_decomposition(PROBS[:, WHERE], LABELS[WHERE])
    assert_allclose(
        jax.jit(metrics.deviation_decomposition)(PROBS, LABELS, where=WHERE), expected, rtol=1e-4
    )


def test_noise_figures_and_pools_take_the_same_axes():
    groups = np.arange(LABELS.size).reshape(LABELS.shape) // 2
    rows = PROBS[0][WHERE]
    assert metrics.bootstrap_intervals(
        PROBS[0], LABELS, groups=groups, where=WHERE
    ) == metrics.bootstrap_intervals(rows, LABELS[WHERE], groups=groups[WHERE])
    floor = metrics.ece_if_calibrated(PROBS[0], groups=groups, where=WHERE)
    assert floor == metrics.ece_if_calibrated(rows, groups=groups[WHERE])
    pooled = pooling.pool(np.log(PROBS), "prob_mean")
    np.testing.assert_allclose(np.exp(pooled), PROBS.mean(axis=0), rtol=1e-5)
