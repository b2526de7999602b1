"""What a decision promises, held against labelled examples."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import scipy

from dre_jax.calibration.decision import Decision
from dre_jax.calibration.query import Catch, Query, expected_costs
from dre_jax.calibration.stage import HeldOut
from dre_jax.calibration.thresholds import RISKS, Catching

_MOST_TRADED = 25

CATCHES = (0.8, 0.9, 0.95, 0.99)

GUARANTEE = 0.9  # That reports list.
_BY_CHANCE = 0.005  # For each of about ten promises.
Entry = dict[str, Any]


def threshold_metrics(decision: Decision, test: HeldOut) -> list[Entry]:
    """For a few risks: the confidence to answer at, and what it gives on the test examples."""
    if decision.thresholds is None:
        return []
    curve = decision.thresholds.for_risk

    def row(risk: float) -> Entry:
        guaranteed = _answering(test, curve.guaranteed_confidence(risk, GUARANTEE))
        least = curve.least_confidence(risk, None)
        return {
            "risk": risk,
            "estimated": _answering(test, least),
            "calibration_answered": curve.share_answered(least),
            "guarantee": GUARANTEE,
            "guaranteed": guaranteed,
            "guaranteed_answered": guaranteed and curve.share_answered(guaranteed["threshold"]),
            "missing_examples": 0 if guaranteed else curve.missing_examples(risk, GUARANTEE),
        }

    return [row(risk) for risk in RISKS]


def rule_metrics(decision: Decision, test: HeldOut) -> Entry | None:
    """What the stored rule does."""
    rule = decision.rule
    if rule.is_empty:
        return None
    entry: Entry = {"examples": len(test.labels), "catch": [], "risk": None, "costs": None}
    catching = decision.catching
    if catching:
        entry["catch"] = [catch_outcome(catching, each, test) for each in rule.catch]
    if decision.thresholds and rule.risk is not None:
        outcome = _answering(test, decision.thresholds.least_confidence(rule))
        entry["risk"] = {"risk": rule.risk, "guarantee": rule.guarantee, "outcome": outcome}
    if rule.costs:
        actual = expected_costs(np.eye(test.log_probs.shape[1])[test.labels], rule.costs)
        rows = np.arange(len(actual))
        cheapest = expected_costs(test.probs, rule.costs).argmin(1)
        entry["costs"] = {
            "mean": actual[rows, cheapest].mean(),
            "of_likeliest": actual[rows, test.likeliest].mean(),
            "accuracy": np.mean(cheapest == test.labels),
        }
    return entry


def broken_promises(decision: Decision, test: HeldOut) -> list[Entry]:
    """Those that the examples miss beyond chance: the stored rule's first, then the clearest."""
    missed = [each for each in _promises(decision, test) if each["chance"] < _BY_CHANCE]
    return sorted(missed, key=lambda each: (not each.get("is_rule"), each["chance"]))


def _answering(test: HeldOut, threshold: float | None) -> Entry | None:
    if threshold is None or threshold == np.inf:
        return None
    answered = test.probs.max(axis=-1) >= threshold
    answered &= True if test.unknown is None else ~test.unknown
    wrong = test.share(~test.is_right, answered)
    return {
        "threshold": threshold,
        "answered": answered.mean(),
        "error": wrong and wrong["share"],
        "wrong": wrong,
    }


def _promises(decision: Decision, test: HeldOut) -> Iterator[Entry]:
    rule = decision.rule
    catching = decision.catching
    if catching:
        for catch in rule.catch:
            outcome = catch_outcome(catching, catch, test)
            if outcome and (caught := outcome["caught"]):
                fitted = None if catch.guarantee else catching.recalls[catch.label].examples
                held = _held(1 - catch.share, 1 - caught["share"], caught["independent"], fitted)
                yield held | {"kind": "catch", "label": catch.label, "is_rule": True}
    thresholds = decision.thresholds
    if not thresholds or not (curve := thresholds.for_risk).examples:
        return
    listed = [Query(risk, None, sure) for risk in RISKS for sure in (None, GUARANTEE)]
    for query in [rule] * (rule.risk is not None) + listed:
        risk = float(query.risk or 0)
        guarantee = query.guarantee
        least = (
            curve.guaranteed_confidence(risk, guarantee)
            if guarantee
            else curve.least_confidence(risk, None)
        )
        if least is not None and (outcome := _answering(test, least)) and outcome["wrong"]:
            fitted = None if guarantee else round(curve.examples * curve.share_answered(least))
            held = _held(risk, outcome["error"], outcome["wrong"]["independent"], fitted)
            yield held | {"kind": "risk", "guarantee": guarantee, "is_rule": query is rule}
    conformal = decision.conformal
    if conformal:
        holds = conformal.predict_sets(test.logits)[np.arange(len(test.labels)), test.labels]
        counts = test.independent_examples, curve.examples // 2
        yield _held(1 - conformal.coverage, 1 - holds.mean(), *counts) | {"kind": "sets"}


def _held(allowed: float, failed: float, examples: int, fitted_on: int | None) -> Entry:
    """With the chance of so many failures, if ``allowed`` is a bound or else an estimate."""
    fewer = np.floor(failed * examples + 1e-9) - 1
    if fitted_on is None:
        chance = scipy.stats.binom.sf(fewer, examples, allowed)
    else:
        shapes = allowed * fitted_on + 1, (1 - allowed) * fitted_on + 1e-9
        chance = scipy.stats.betabinom.sf(fewer, examples, *shapes)
    return {"allowed": allowed, "failed": failed, "chance": chance}


def catch_outcome(catching: Catching, catch: Catch, held: HeldOut) -> dict[str, Any] | None:
    """None if too few examples of the class calibrated."""
    least = catching.recalls[catch.label].least_log_prob(catch.share, catch.guarantee)
    if least is None:
        return None
    flagged = catching.apply(held, Query(catch=[catch])).flagged
    is_own = held.labels == catch.label
    return catch._asdict() | {
        "threshold": math.exp(least),
        "caught": held.share(flagged, is_own),
        "false_alarms": held.share(flagged, ~is_own),
    }


def catch_metrics(
    catching: Catching, held: HeldOut, classes: Sequence[dict[str, Any]]
) -> list[dict[str, Any]]:
    """For a few shares of each class, or of the weakest if there are many."""
    tested = [label for label, each in enumerate(classes) if each["recall"]]
    weakest = sorted(tested, key=lambda label: classes[label]["recall"]["share"])[:_MOST_TRADED]
    catches = (Catch(label, share) for label in sorted(weakest) for share in CATCHES)
    return [*filter(None, (catch_outcome(catching, catch, held) for catch in catches))]
