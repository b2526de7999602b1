"""Guaranteed risks and sets that cover each class, by simulation and beside MAPIE."""

import numpy as np
import pytest
from mapie.classification import SplitConformalClassifier
from mapie.risk_control import BinaryClassificationController
from numpy.testing import assert_array_equal
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin

from dre_jax.calibration import fit_conformal
from tests.helpers import curve_of


def curve(confidence, is_wrong, groups=None):
    return curve_of(np.c_[confidence, 1 + 1e-12 - confidence], np.int32(is_wrong), groups)


def calibrated_draw(random, examples):
    """The true risk above a threshold t is (1 - t) / 2."""
    confidence = random.uniform(0.5, 1, examples)
    return confidence, random.random(examples) > confidence


@pytest.mark.parametrize(("examples", "risk"), [(150, 0.2), (2000, 0.1)])
def test_a_guarantee_fails_at_most_as_often_as_it_says_and_the_estimate_more(examples, risk):
    random = np.random.default_rng(0)
    curves = [curve(*calibrated_draw(random, examples)) for _ in range(400)]
    guaranteed = np.array([each.guaranteed_confidence(risk, 0.9) or np.inf for each in curves])
    estimated = np.array([each.least_confidence(risk, None) for each in curves])
    assert np.mean(guaranteed < 1) > 0.5
    assert np.mean(guaranteed < 1 - 2 * risk) <= 0.1 < 0.4 < np.mean(estimated < 1 - 2 * risk)


def test_a_guarantee_counts_subjects_and_not_their_frames():
    random, subjects = np.random.default_rng(0), np.arange(200).repeat(10)
    draws = [[part[subjects] for part in calibrated_draw(random, 200)] for _ in range(200)]

    def broken(groups):
        least = [curve(*draw, groups).guaranteed_confidence(0.2, 0.9) or 1 for draw in draws]
        return np.mean(np.array(least) < 0.6)

    assert broken(subjects) <= 0.1 < 0.2 < broken(None)


def test_five_percent_at_ninety_needs_45_right_answers():
    def flawless(examples):
        return curve(np.linspace(0.6, 1, examples), np.zeros(examples))

    assert flawless(45).guaranteed_confidence(0.05, 0.9) == 0
    assert flawless(44).guaranteed_confidence(0.05, 0.9) is None
    assert [flawless(n).missing_examples(0.05, 0.9) for n in (20, 44)] == [25, 1]
    hopeless = curve(np.linspace(0.6, 1, 200), np.arange(200) % 2)
    assert hopeless.missing_examples(0.05, 0.9) is None


def test_a_guarantee_answers_as_much_as_mapies():
    ours, theirs = [], []
    for seed in range(5):
        confidence, is_wrong = calibrated_draw(np.random.default_rng(seed), 3000)
        # The precision of "it is right" is one minus the risk.
        controller = BinaryClassificationController(lambda c: np.c_[1 - c, c], "precision", 0.9)
        theirs.append(controller.calibrate(confidence, np.int32(~is_wrong)).best_predict_param)
        ours.append(curve(confidence, is_wrong).guaranteed_confidence(0.1, 0.9))
    assert 0.8 < np.mean(ours) < np.mean(theirs) < np.mean(ours) + 0.08


def with_a_rare_class(random, examples):
    labels = random.choice(3, examples, p=[0.6, 0.35, 0.05])
    evidence = 1.5 * np.eye(3)[labels] + random.normal(size=(examples, 3))
    return 1.5 * evidence + np.log([0.6, 0.35, 0.05]), labels


def test_sets_by_class_cover_a_rare_class_that_the_others_neglect():
    random = np.random.default_rng(0)
    logits, labels = with_a_rare_class(random, 8000)
    fits = [fit_conformal(*with_a_rare_class(random, 1200), order="pool") for _ in range(60)]

    def coverages(kind):
        holds = np.mean([f.predict_sets(logits, kind)[np.arange(8000), labels] for f in fits], 0)
        return np.bincount(labels, holds) / np.bincount(labels)

    assert coverages("threshold")[2] < 0.6
    assert coverages("by_class") == pytest.approx([0.9] * 3, abs=0.03)


class Given(ClassifierMixin, BaseEstimator):
    """Its inputs are its probabilities."""

    classes_ = np.arange(3)

    def fit(self, probs, labels):
        self.fitted_ = True
        return self

    def predict_proba(self, probs):
        return probs

    def predict(self, probs):
        return probs.argmax(axis=1)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sets_by_class_are_mapies_for_each_class():
    random = np.random.default_rng(1)
    (logits, labels), (new, _) = with_a_rare_class(random, 2000), with_a_rare_class(random, 500)
    sets = fit_conformal(logits, labels, order="pool").predict_sets(new, "by_class")
    held = np.random.default_rng([0, 0]).permutation(2000)[1000:]
    for label in range(3):
        own = held[labels[held] == label]
        theirs = SplitConformalClassifier(Given().fit(None, None), 0.9, prefit=True)
        theirs.conformalize(softmax(logits[own], axis=1), labels[own])
        assert_array_equal(sets[:, label], theirs.predict_set(softmax(new, axis=1))[1][:, label, 0])
