"""The verdict on simulated tasks, whose truth is known."""

import collections
import dataclasses
import functools
import re

import numpy as np
import pytest

from dre_jax.apps.report.run import verdict
from dre_jax.calibration.query import Query
from dre_jax.calibration.stage import HeldOut, Recipe, Settings
from dre_jax.data.dataset import Dataset, Split
from dre_jax.data.findings import find
from dre_jax.files import to_plain
from dre_jax.runs.metrics import assess, decide, grade_metrics
from dre_jax.runs.predictions import Predictions


def task(random, count, strength, shares=(1, 1, 1), sharpness=1.0):
    shares = np.divide(shares, sum(shares))
    labels = random.choice(len(shares), count, p=shares)
    evidence = strength * np.eye(len(shares))[labels] + random.normal(size=(count, len(shares)))
    return HeldOut(sharpness * (strength * evidence + np.log(shares))[None], labels=labels)


def judged(val, test, **rule):
    names = tuple("abc"[: val.logits.shape[2]])
    predictions = Predictions(test, val, names)
    decision = decide(predictions, Settings(Recipe(calibrator="shrunk_ts")))
    decision = dataclasses.replace(decision, rule=Query.of(names, **rule))
    results = to_plain(assess(predictions, decision, 15))
    lines = collections.defaultdict(str)
    for label, text in verdict(results | {"training": {"examples": 1}}):
        lines[label] += text
    return lines, decision, results


@pytest.mark.slow
@pytest.mark.parametrize("count", [50, 300, 5000])
def test_an_advised_threshold_exceeds_its_risk_in_at_most_one_draw_in_five(count):
    random, exceeded = np.random.default_rng(count), []
    for strength in np.linspace(0.1, 5, 15 if count > 1000 else 60):
        draw = functools.partial(task, random, strength=strength, sharpness=random.uniform(0.5, 2))
        lines, decision, results = judged(draw(count), draw(count))
        test = results["test"]["ensemble"]
        assert f"right on {test['accuracy']:.1%} of {count:,}" in lines["Accuracy"]
        assert ("over-confident" in lines["Trust"]) <= (test["confidence_gap"] >= 0.005)
        assert ("under-confident" in lines["Trust"]) <= (test["confidence_gap"] <= -0.005)
        assert not (lines["Next"].startswith("Try it") and "no proven use" in lines["Caution"])
        advice = re.search(r"--risk (\S+) .* is ([\d,]+) of .* with (\w+) wrong", lines["Trust"])
        if advice:
            risk, answered = float(advice[1]), int(advice[2].replace(",", ""))
            assert int(advice[3].replace("none", "0")) <= risk * answered
            fresh = decision.apply(draw(100_000), Query(risk, guarantee=0.9))
            exceeded.append(np.mean((fresh.probs.argmax(1) != fresh.labels)[~fresh.unsure]) > risk)
    assert len(exceeded) >= 8
    assert np.mean(exceeded) <= 0.2


def draws(count, strength, shares=(1, 1, 1)):
    random = np.random.default_rng(0)
    return task(random, count, strength, shares), task(random, count, strength, shares)


def test_a_useless_model_is_not_to_be_tried():
    lines = judged(*draws(400, 0.05, (7, 2, 1)))[0]
    assert "no proven use" in lines["Caution"]
    assert "answer" not in lines["Trust"]
    assert lines["Next"].startswith("Check that the labels are right")


def test_a_perfect_model_is_not_called_under_confident():
    assert "confident" not in judged(*draws(400, 9))[0]["Trust"]


def test_a_rule_that_flags_nearly_everything_says_what_another_would_cost():
    lines = judged(*draws(1500, 0.5, (1, 1)), catch={"b": 0.95})[0]
    assert re.match(
        r"This rule sorts out little: it flags \d+%.* Catching \d+% would", lines["Next"]
    )


def test_a_rare_class_is_not_found_and_not_doubted_and_the_unknown_score_is_offered():
    def with_scores(held):
        return dataclasses.replace(held, unknown_score=held.labels + np.linspace(0, 1, 200))

    val, test = map(with_scores, draws(200, 0.4, (200, 4)))
    assert re.search(
        "cannot find b: it found 0 .* highest unknown_score", judged(val, test)[0]["Caution"]
    )
    data = Dataset(("a", "b"), Split.of(np.zeros((200, 4, 4, 1), np.uint8), val.labels))
    assert not [each for each in find(data, val, np.arange(200)) if val.labels[each.row]]


def test_numbered_grades_count_by_their_values():
    held = HeldOut(np.zeros((1, 2, 3)), log_probs=np.eye(3)[[2, 0]], labels=np.array([1, 1]))
    assert grade_metrics(held, ("0", "1", "4"))["within_one"] == 0.5
    assert grade_metrics(held, ("10 low", "20", "30"))["within_one"] == 1
