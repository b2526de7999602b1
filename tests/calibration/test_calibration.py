import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats
from scipy.special import softmax
from sklearn.datasets import load_digits
from sklearn.isotonic import IsotonicRegression
from sklearn.naive_bayes import GaussianNB

import dre_jax
from dre_jax import DreWarning, UserError, metrics
from dre_jax.calibration import fit_calibrator, fit_conformal, fit_temperature, load_calibrator
from dre_jax.calibration.maps import MAPS
from dre_jax.calibration.stage import ORDERS
from dre_jax.pooling import POOLINGS, pool
from tests.helpers import ensemble_logits

LOGITS, LABELS = ensemble_logits(members=5)
PROBS = softmax(LOGITS, axis=-1)


def normalised(values):
    return values / values.sum(axis=-1, keepdims=True)


def scale(probs, temperature):
    return normalised(probs ** (1 / temperature))


def best(predict):
    def loss(temperature):
        return -np.log(predict(temperature)[range(len(LABELS)), LABELS]).mean()

    return optimize.minimize_scalar(loss, bounds=(0.2, 10), method="bounded").x


@pytest.mark.parametrize(
    ("margin", "temperature"), [(2, 1.82048), (0.2, 0.18205), (1, 0.91024), (1e4, 9102.39)]
)
def test_known_temperatures(margin, temperature):
    logits, labels = np.array([[margin, 0.0]] * 4), [0, 0, 0, 1]
    found = fit_temperature(logits, labels)
    assert found == pytest.approx(temperature, rel=3e-5)
    assert metrics.nll(softmax(logits / found, axis=1), labels) == pytest.approx(0.56234, abs=1e-5)


@pytest.mark.parametrize(("labels", "side"), [([1, 1, 1, 0], "upper"), ([0] * 4, "lower")])
def test_a_bound_is_finite_and_warned_of(labels, side):
    logits = np.float32([[2, 0]] * 4)
    with pytest.warns(DreWarning, match=f"{side} bound"):
        temperature = fit_temperature(logits, labels)
    assert 0 < temperature < np.inf
    assert softmax(logits / temperature, axis=1).argmax(axis=1).tolist() == [0] * 4


@pytest.mark.parametrize("order", ORDERS[1:])
def test_a_flawless_validation_split_is_no_reason_for_certainty(order):
    with pytest.warns(DreWarning, match="left uncalibrated"):
        fitted = fit_calibrator([[2.0, 0.0]] * 4, [0] * 4, order=order)
    assert_allclose(fitted.predict_proba([[2.0, 0.0]]), softmax([[2.0, 0.0]]))


@pytest.mark.parametrize("order", ORDERS[1:])
@pytest.mark.parametrize(("right", "wrong"), [(4, 0), (500, 0), (3, 1), (1, 3), (7500, 2500)])
def test_the_shrunk_temperature_is_the_most_probable_one(order, right, wrong):
    def loss(log_temperature):
        margin = 2 / np.exp(log_temperature)
        nll = right * np.logaddexp(0, -margin) + wrong * np.logaddexp(0, margin)
        return nll + (log_temperature / (0.25 if log_temperature < 0 else 0.75)) ** 2 / 2

    logits, labels = [[2.0, 0.0]] * (right + wrong), [0] * right + [1] * wrong
    fitted = fit_calibrator(logits, labels, order=order, calibrator="shrunk_ts")
    assert_allclose(fitted.temperature, np.exp(optimize.minimize_scalar(loss).x), rtol=3e-4)


def test_poolings():
    expected = {
        "logit_mean": softmax(LOGITS.mean(axis=0), axis=-1),
        "prob_mean": PROBS.mean(axis=0),
        "median": normalised(np.median(PROBS, axis=0)),
        "trimmed_mean": normalised(stats.trim_mean(PROBS, 0.2)),
    }
    for name in POOLINGS:
        assert_allclose(np.exp(pool(LOGITS, name)), expected[name], rtol=1e-9)
    assert_allclose(np.exp(pool(LOGITS[:4], "median")), normalised(np.median(PROBS[:4], axis=0)))


def test_the_orders_against_their_definitions():
    own = [best(lambda t, probs=probs: scale(probs, t)) for probs in PROBS]
    joint = best(lambda t: scale(PROBS, t).mean(axis=0))
    last = best(lambda t: scale(PROBS.mean(axis=0), t))
    expected = {
        "calibrate_then_pool": (own, np.mean(list(map(scale, PROBS, own)), axis=0)),
        "joint": (joint, scale(PROBS, joint).mean(axis=0)),
        "pool_then_calibrate": (last, scale(PROBS.mean(axis=0), last)),
    }
    for order, (temperature, probs) in expected.items():
        fitted = fit_calibrator(LOGITS, LABELS, order=order)
        assert_allclose(fitted.temperature, temperature, rtol=2e-4)
        assert_allclose(fitted.predict_proba(LOGITS), probs, atol=1e-4)


@pytest.mark.parametrize("kind", ["irova", "irova_ts"])
def test_isotonic_maps_agree_with_scikit_learn(kind):
    temperature = best(lambda t: scale(PROBS[0], t)) if kind == "irova_ts" else 1
    fitting, new = scale(PROBS[0], temperature), scale(PROBS[1], temperature)
    columns = [
        IsotonicRegression(out_of_bounds="clip").fit(fitting[:, c], c == LABELS).predict(new[:, c])
        for c in range(5)
    ]
    found = fit_calibrator(LOGITS[0], LABELS, calibrator=kind).predict_proba(LOGITS[1])
    assert_allclose(found, normalised(np.transpose(columns) + 1e-9 * new), atol=2e-3)


def test_ets_gives_random_labels_to_the_uniform_part():
    logits, labels = ensemble_logits(1, 5000, sharpness=3)
    labels[::3] = np.random.default_rng(0).integers(5, size=len(labels[::3]))
    fitted = fit_calibrator(logits, labels, calibrator="ets")
    weights = fitted.after.mixture
    parts = [
        softmax(logits[0] / fitted.temperature, 1),
        softmax(logits[0], 1),
        np.full((5000, 5), 0.2),
    ]
    found = fitted.predict_proba(logits)
    assert_allclose(found, np.tensordot(weights, parts, 1), atol=1e-9)
    assert min(weights) >= 0
    assert weights[2] > 0.05
    rivals = np.random.default_rng(0).dirichlet(np.ones(3), 50)
    rival_losses = [metrics.nll(np.tensordot(rival, parts, 1), labels) for rival in rivals]
    assert metrics.nll(found, labels) <= min(rival_losses)


@pytest.mark.filterwarnings("ignore::dre_jax.DreWarning")
@pytest.mark.parametrize("pooling", POOLINGS)
@pytest.mark.parametrize(
    ("order", "kind"), [(o, k) for o in ORDERS for k in MAPS if k == "ts" or "then" in o]
)
def test_extreme_logits_give_no_nan_and_the_file_is_exact(pooling, order, kind, tmp_path):
    logits = np.float32(LOGITS[:3, :40])
    logits[0, :9], logits[1, :, 0], logits[2, 5] = 1e4 * np.sign(logits[0, :9]), -np.inf, 0
    fitted = fit_calibrator(logits, LABELS[:40], pooling=pooling, order=order, calibrator=kind)
    probs = fitted.predict_proba(logits)
    assert_allclose(probs.sum(axis=1), 1)
    fitted.save(tmp_path / "calibrator.json")
    assert_array_equal(load_calibrator(tmp_path).predict_proba(logits), probs)


def test_a_calibrator_refuses_another_ensemble():
    with pytest.raises(UserError, match="2 members and 5 classes, but the calibrator"):
        fit_calibrator(LOGITS, LABELS).predict_proba(LOGITS[:2])


@given(
    st.integers(0, 1000),
    st.sampled_from([0.7, 0.9, 0.95]),
    st.sampled_from(["threshold", "adaptive"]),
    st.floats(0.3, 5),
)
def test_conformal_sets_cover(seed, coverage, kind, sharpness):
    logits, labels = ensemble_logits(2, 8000, 5, sharpness, seed)
    fitted = fit_conformal(logits[:, :4000], labels[:4000], coverage=coverage)
    sets = fitted.predict_sets(logits[:, 4000:], kind)
    deviation = np.sqrt(coverage * (1 - coverage) * (1 / 2000 + 1 / 4000))
    assert sets[range(4000), labels[4000:]].mean() == pytest.approx(coverage, abs=4 * deviation)


def test_conformal_coverage_survives_a_calibrator_that_overfits():
    """With the same examples for both jobs, an isotonic fit on 30 would cover far too little."""
    covered = []
    for seed in range(30):
        logits, labels = ensemble_logits(1, 260, 10, seed=seed)
        fitted = fit_conformal(logits[:, :60], labels[:60], coverage=0.8, calibrator="irova")
        covered.append(fitted.predict_sets(logits[:, 60:])[range(200), labels[60:]].mean())
    assert np.mean(covered) > 0.77


def test_too_few_examples_give_full_sets():
    fitted = fit_conformal(LOGITS[:, :16], LABELS[:16], coverage=0.9, order="pool")
    assert fitted.predict_sets(LOGITS).all()


def test_a_few_absurdly_deep_mistakes_do_not_decide_the_temperature(tmp_path):
    x, y = load_digits(return_X_y=True)
    logs = GaussianNB().fit(x[::2], y[::2]).predict_log_proba(x[1::2])
    as_in_a_file = fit_calibrator(np.maximum(logs, np.log(1.2e-38)), y[1::2])
    fit_calibrator(logs, y[1::2]).save(tmp_path / "c.json")
    fitted = load_calibrator(tmp_path / "c.json")
    assert fitted.temperature == pytest.approx(as_in_a_file.temperature, rel=0.05)
    assert fit_temperature(logs, y[1::2]) == pytest.approx(fitted.temperature, rel=1e-3)
    assert metrics.ece(fitted.predict_proba(logs), y[1::2]) < 0.07


def test_one_probability_of_zero_does_not_decide_a_temperature():
    from sklearn.datasets import load_digits
    from sklearn.ensemble import RandomForestClassifier

    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    train, val, test = np.split(order, [900, 1200])
    probs = RandomForestClassifier(20, random_state=0).fit(x[train], y[train]).predict_proba(x)
    y[val[0]] = probs[val[0]].argmin()
    with np.errstate(divide="ignore"):
        logits = np.log(probs)
    fitted = dre_jax.calibration.fit_calibrator(logits[val], y[val])
    assert dre_jax.metrics.ece(fitted.predict_proba(logits[test]), y[test]) < 0.03
