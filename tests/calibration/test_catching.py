"""Catching a class, costs, and counting subjects, by closed forms and by simulation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax, softmax
from scipy.stats import norm
from sklearn.metrics import precision_score, recall_score, roc_auc_score

from dre_jax import UserError, metrics
from dre_jax.calibration import fit_conformal
from dre_jax.calibration.calibrator import Calibrator
from dre_jax.calibration.decision import Decision
from dre_jax.calibration.query import Catch, Cost, Query, expected_costs
from dre_jax.calibration.stage import Recipe, Settings
from dre_jax.calibration.thresholds import Recall, check_examples
from dre_jax.runs.metrics import class_metrics
from dre_jax.runs.promises import broken_promises
from tests.helpers import ensemble_logits, held_out


def recall_of(scores, **columns):
    """Of a class whose log-probabilities are these, less 10."""
    log_probs = np.c_[scores - 10, 0 * scores]
    return Recall.fit(
        held_out(log_probs[None], np.zeros(len(scores), int), log_probs=log_probs, **columns), 0
    )


@pytest.mark.parametrize("frames", [1, 8])
def test_a_catch_holds_on_average_and_with_a_guarantee_nine_times_in_ten(frames):
    random, groups = np.random.default_rng(0), np.arange(120).repeat(frames)
    fits = [recall_of(random.normal(size=120)[groups], groups=groups) for _ in range(2000)]
    estimated, guaranteed = (
        norm.sf([10 + each.least_log_prob(0.9, sure) for each in fits]) for sure in (None, 0.9)
    )
    assert 0.897 < estimated.mean() < 0.91
    assert np.mean(guaranteed < 0.9) <= 0.1 < 0.3 < np.mean(estimated < 0.9)
    assert guaranteed.mean() < 0.95


@pytest.mark.parametrize(("guarantee", "fewest"), [(None, 19), (0.9, 45)])
def test_too_few_examples_of_the_class_are_refused(guarantee, fewest):
    assert recall_of(np.arange(fewest) / 100).least_log_prob(0.95, guarantee) == -10
    assert recall_of(np.arange(fewest - 1) / 100).least_log_prob(0.95, guarantee) is None
    check_examples(Catch(0, 0.95, guarantee), fewest, ["a"])
    with pytest.raises(UserError, match=f"at least {fewest} independent"):
        check_examples(Catch(0, 0.95, guarantee), fewest - 1, ["a"])


def test_an_unknown_example_counts_as_caught():
    scores = np.arange(39) / 100
    assert recall_of(scores).least_log_prob(0.95, None) == pytest.approx(-9.99)
    assert recall_of(scores, unknown=scores < 0.05).least_log_prob(0.95, None) == pytest.approx(
        -9.94
    )


def test_costs_are_a_matrix_with_ones_where_none_is_given():
    query = Query.of(["a", "b:c", "d,e"], costs="b:c=20, b:c:a=5,a:d,e=0")
    assert query.costs == [Cost(1, None, 20), Cost(1, 0, 5), Cost(0, 2, 0)]
    probs = softmax(np.random.default_rng(0).normal(size=(9, 3)), axis=1)
    matrix = [[0, 1, 0], [5, 0, 20], [1, 1, 0]]
    assert_allclose(expected_costs(probs, query.costs), probs @ matrix, atol=1e-12)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"catch": "cat=95"}, "0.95 for 95%"),
        ({"catch": {"cot": 0.9}}, "Did you mean 'cat'"),
        ({"catch": "cat"}, "CLASS=NUMBER"),
        ({"catch": 0.9}, "for each class"),
        ({"costs": "cat=-1"}, "0 or more"),
        ({"costs": "cat:cat=2"}, "another answer"),
        ({"costs": "cat:dug=2"}, "Did you mean 'dog'"),
        ({"costs": "cat=2", "guarantee": 0.9}, "for a risk or a catch"),
    ],
)
def test_a_mistaken_rule_names_the_cause(given, cause):
    with pytest.raises(UserError, match=cause):
        Query.of(["cat", "dog"], **given)


def test_class_metrics_are_scikit_learns():
    logits, labels = ensemble_logits(1, classes=3)
    log_probs = log_softmax(logits[0].round(), axis=1)
    found, said = class_metrics(held_out(logits, labels, log_probs=log_probs)), log_probs.argmax(1)
    for key, score in (("recall", recall_score), ("precision", precision_score)):
        assert_allclose([c[key]["share"] for c in found], score(labels, said, average=None))
    expected = [roc_auc_score(labels == label, log_probs[:, label]) for label in range(3)]
    assert_allclose([each["auroc"] for each in found], expected)


def test_frames_of_one_subject_add_nothing_to_a_floor_or_a_set():
    logits, labels = ensemble_logits(1, 60, sharpness=1)
    groups, probs = np.arange(60).repeat(10), softmax(logits[0], axis=1)
    floor = metrics.ece_if_calibrated(probs)
    assert metrics.ece_if_calibrated(probs[groups], groups=groups) == pytest.approx(floor, rel=0.1)
    assert metrics.ece_if_calibrated(probs[groups]) < floor / 2
    alone = fit_conformal(logits, labels, order="pool")
    framed = fit_conformal(logits[:, groups], labels[groups], order="pool", groups=groups)
    for kind in ("threshold", "by_class"):
        assert_array_equal(framed.limits[kind], alone.limits[kind])


def test_folds_give_the_pools_temperature_better_than_a_members():
    random = np.random.default_rng(0)
    truth = 2 * random.normal(size=(20_000, 5))
    labels = (truth + random.gumbel(size=truth.shape)).argmax(axis=1)
    logits, settings = (
        truth + 0.4 * random.normal(size=(5, *truth.shape)),
        Settings(Recipe("logit_mean", calibrator="shrunk_ts")),
    )
    pooled, single, folded = (
        Calibrator.fit(held_out(part, labels, ensemble_size=size), settings).temperature
        for part, size in ((logits, None), (logits[:1], None), (logits[:1], 5))
    )
    assert abs(folded - pooled) < abs(single - pooled) / 2


def test_a_kept_promise_is_seldom_called_broken_and_a_broken_one_is():
    def broken(seed, blur):
        decision = Decision.unfitted(1, 5).fitted(
            held_out(*ensemble_logits(1, 400, seed=seed)), Settings()
        )
        logits, labels = ensemble_logits(1, 400, seed=seed + 1000)
        labels = np.where(np.arange(400) < blur * 400, (labels + 1) % 5, labels)
        return bool(broken_promises(decision, decision.apply(held_out(logits, labels))))

    assert np.mean([broken(seed, 0) for seed in range(100)]) <= 0.05
    assert all(broken(seed, 0.25) for seed in range(5))
