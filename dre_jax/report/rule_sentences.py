"""Thresholds, rules and their promises, as sentences."""

import math
from collections.abc import Iterator, Sequence

from dre_jax.report.tables import Results

_MOST_ASKED = 10  # Times the calibration examples. More is no advice.


def threshold_sentence(
    risk: float, guarantee: float | None, outcome: Results | None, examples: int
) -> str:
    aim = (
        f"For at most {100 * risk:g}% errors, with {100 * guarantee:g}% certainty"
        if guarantee
        else f"To keep errors to about {100 * risk:g}%"
    )
    if outcome is None:
        return f"{aim}, no confidence is high enough."
    flags = f"--risk {risk:g}" + (f" --guarantee {guarantee:g}" if guarantee else "")
    return f"{aim}, answer {_start(outcome)} ({flags}): that is {_counts(outcome, examples)}."


def threshold_lines(results: Results) -> Iterator[str]:
    """From the lowest risk up, until every image is answered."""
    examples, most = results["test"]["examples"], _MOST_ASKED * results["val_examples"]
    for row in results["thresholds"]:
        text, sure = (
            threshold_sentence(row["risk"], None, row["estimated"], examples),
            row["guaranteed"],
        )
        if sure:
            text += (
                f" With --guarantee {row['guarantee']:g}, answer {_start(sure)}: "
                f"{_counts(sure, examples)}."
            )
        elif (missing := row["missing_examples"]) and missing < most:
            text += f" A guarantee would take about {float(f'{missing:.2g}'):,.0f} more images."
        elif row["estimated"]:
            text += " A guarantee is out of reach."
        yield text
        if sure and not sure["threshold"]:
            return


def rule_sentences(rule: Results | None, names: Sequence[str]) -> Iterator[str]:
    if not rule:
        return
    for each in rule["catch"]:
        caught, alarms = each["caught"], each["false_alarms"]
        text = f"To catch {100 * each['share']:g}% of {names[each['label']]}, it flags from "
        text += f"{_level(each['threshold'])} probability."
        if caught and alarms:
            text += (
                f" It missed {caught['of'] - caught['count']:,} of {caught['of']:,} "
                f"({1 - caught['share']:.1%}), and flagged {alarms['count']:,} of the "
                f"{alarms['of']:,} others ({alarms['share']:.0%})."
            )
        yield text
    if risk := rule["risk"]:
        yield threshold_sentence(risk["risk"], risk["guarantee"], risk["outcome"], rule["examples"])
    if costs := rule["costs"]:
        yield (
            f"Answering at the least expected cost, it costs {costs['mean']:.3g} an image and is "
            f"right on {costs['accuracy']:.1%}. The likeliest class would cost "
            f"{costs['of_likeliest']:.3g}."
        )


def broken_promise(promise: Results, names: Sequence[str]) -> str:
    allowed, failed = promise["allowed"], promise["failed"]
    if promise["kind"] == "catch":
        name = names[promise["label"]]
        text = f"It should catch {100 - 100 * allowed:g}% of {name}, but caught {1 - failed:.1%}"
    elif promise["kind"] == "sets":
        text = (
            f"Its sets should hold the true class {100 - 100 * allowed:g}% of the time, but did "
            f"{1 - failed:.1%}"
        )
    else:
        aim = "a guaranteed" if promise["guarantee"] else "a risk of"
        text = f"With {aim} {100 * allowed:g}%, {failed:.1%} of its answers were wrong"
    return f"{text}, which is more than chance explains."


def promise_cause(results: Results) -> str:
    if results.get("is_split_at_random"):
        if results.get("has_named_groups"):
            return "The groups may differ too much for so few of them."
        return "If several images show one subject, name those groups."
    return "The likely cause is that the test images differ from those that calibrated it."


def _start(outcome: Results) -> str:
    threshold = outcome["threshold"]
    return f"from {_level(threshold)} confidence" if threshold else "at any confidence"


def _counts(outcome: Results, examples: int) -> str:
    answered = round(outcome["answered"] * examples)
    wrong = round((outcome["error"] or 0) * answered)
    return f"{answered:,} of {examples:,} images, with {wrong or 'none'} wrong"


def _level(confidence: float) -> str:
    """With enough digits to tell it from 0 and 100%."""
    digits = -math.floor(math.log10(max(min(confidence, 1 - confidence), 1e-6))) - 1
    return f"{confidence:.{digits}%}"
