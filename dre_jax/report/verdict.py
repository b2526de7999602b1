"""The few lines that a run ends with, for someone who has never heard of an ECE."""

import math
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from dre_jax.data.targets import NO_YES, Spec
from dre_jax.errors import abbreviated, counted
from dre_jax.report.advice import advice
from dre_jax.report.confidence import is_clearly_off, plain_confidence
from dre_jax.report.galleries import finding_counts
from dre_jax.report.page import Line
from dre_jax.report.rule_sentences import (
    broken_promise,
    promise_cause,
    rule_sentences,
    threshold_sentence,
)
from dre_jax.report.slices import cost_sentence, shortcut_remedy, shortcut_sentence, weakest_cell
from dre_jax.report.tables import Results, calibration_kind, examples_name

_ROUGH = 0.2  # The width of an accuracy's interval that calls for more images.
_MOSTLY_ANSWERED = 2 / 3
_MANY_DOUBTED = 0.02
_NOTABLE = 0.01  # The share of test images with a copy in training that can move a figure.


def verdict(results: Results, run: Path | None = None) -> list[Line]:
    """Anything that undermines the figures comes first. Results of earlier releases say less."""
    test = results["test"]
    lines = [
        *(Line("Caution", text) for text in _cautions(results)),
        Line(
            "Accuracy",
            f"{accuracy_sentence(test, examples_name(results))} {grade_sentence(test)}".strip(),
        ),
        Line("Weakest slice", cell := weakest_cell(test, _names(results))),
        Line("Weakest class", "" if cell else _weakest_class(results)),
        Line("Robustness", cost_sentence(cost) if (cost := results.get("robustness")) else ""),
        Line("Rule", " ".join(rule_sentences(test.get("rule"), _names(results)))),
        Line("Trust", _trust(results)),
        Line("Data", _data(results)),
        Line("Next", next(_next_steps(results, shlex.quote(str(run or "RUN"))), "")),
    ]
    return [line for line in lines if line.text]


def accuracy_sentence(split: Results, examples: str) -> str:
    metrics, largest = split["ensemble"], split.get("largest_class_share", 1)
    low, high = metrics["intervals"]["accuracy"]
    independent = metrics.get("independent", split["examples"])
    worth = f", worth {independent:,} independent ones" * (independent < 0.9 * split["examples"])
    text = (
        f"It is right on {metrics['accuracy']:.1%} of {split['examples']:,} {examples}{worth} "
        f"(likely {math.floor(100 * low)}% to {math.ceil(round(100 * high, 6))}%)."
    )
    if largest == 1:
        return text
    text += f" Always naming the commonest class would score {largest:.0%}"
    if low > largest:
        return f"{text}."
    if high - largest < 0.02:
        return f"{text}, so it does no better than that."
    return f"{text}; too few {examples} to tell whether it does better."


def grade_sentence(split: Results) -> str:
    if not (grades := split.get("grades")):
        return ""
    return f"It is within one grade on {grades['within_one']:.0%} (kappa {grades['kappa']:.2f})."


def _names(results: Results) -> Sequence[str]:
    """A bare yes or no would not say of what."""
    if "name" in results and tuple(results["class_names"]) == NO_YES:
        return Spec(results["name"], NO_YES, "label").qualified_names
    return results["class_names"]


def _cautions(results: Results) -> Iterator[str]:
    test, training = results["test"], results.get("training", {})
    if broken := test.get("broken_promises"):
        yield f"{broken_promise(broken[0], _names(results))} {promise_cause(results)}"
    if shortcut := results.get("shortcut"):
        yield shortcut_sentence(shortcut)
    if stop := training.get("stopped_at"):
        yield f"Training was stopped after {stop['step']:,} of {stop['of']:,} steps."
    if untested := [_names(results)[c] for c in test.get("untested_classes", ())]:
        yield (
            f"No test example is of {abbreviated(untested)}, so what follows says nothing about "
            f"{'that class' if len(untested) == 1 else 'those classes'}."
        )
    if training.get("photos_from_scratch"):
        yield "This is a small network that was trained from scratch."
    if (overlap := results.get("overlap") or {}).get("examples", 0) >= _NOTABLE * test["examples"]:
        shared = (
            "a copy" if overlap["copies"] == overlap["examples"] else "a copy or the same group"
        )
        text = f"For {overlap['examples']:,} of the test images, {shared} was trained on."
        if (without := overlap["without"]) is None:
            yield f"{text} So these figures say nothing about new images."
        else:
            yield f"{text} On the others it is right on {without['accuracy']:.1%}."
    if results.get("is_tested_on_val"):
        yield (
            "No images were set aside as a test. Each was judged by members that never learnt it, "
            "but the same images set the confidence, which flatters the line on trust."
        )


def _weakest_class(results: Results) -> str:
    names, classes = _names(results), results["test"].get("classes", ())
    tested = sorted((c["recall"]["share"], at) for at, c in enumerate(classes) if c["recall"])
    if len(tested) < 2 or tested[0][0] == 1:
        return ""
    (_, label), (_, best) = tested[0], tested[-1]
    recall, (other, times) = classes[label]["recall"], classes[label]["taken_for"]
    missed = recall["of"] - recall["count"]
    text = f"{names[label]}. It missed {missed:,} of {recall['of']:,} ({1 - recall['share']:.0%})"
    if len(names) > 2:
        taken = times if times < missed else "it" if missed == 1 else "them"
        text += f", and took {taken} for {names[other]}"
    is_clear = recall["interval"][1] < classes[best]["recall"]["interval"][0]
    return f"{text}." + ("" if is_clear else " Too few to be sure that it is the weakest.")


def _trust(results: Results) -> str:
    text = plain_confidence(results["test"]["ensemble"], examples_name(results))
    if not results["val_examples"]:
        return f"{text} No images were held out to calibrate it."
    if (results["test"].get("rule") or {}).get("risk") or results["test"].get("broken_promises"):
        return text
    # Chosen by the calibration examples, of which enough must be answered to show such a risk.
    rows = [
        row
        for row in results.get("thresholds", ())
        if row["risk"] * row.get("calibration_answered", 0) * results["val_examples"] >= 2
    ]
    if not rows:
        return text
    row = next((r for r in rows if r["calibration_answered"] >= _MOSTLY_ANSWERED), rows[-1])
    examples = results["test"]["examples"]
    return f"{text} {threshold_sentence(row['risk'], None, row['estimated'], examples)}"


def _data(results: Results) -> str:
    parts = []
    if share := results["test"]["ensemble"].get("wrong_share"):
        parts.append(f"About {share:.0%} of the {calibration_kind(results)} labels seem wrong.")
    if audit := results.get("audit"):
        found = ", ".join(finding_counts(audit)) or "nothing amiss was found"
        parts.append(f"Among the {audit['examples']:,} images: {found}.")
        if rare := [f"{name} ({count})" for name, count in audit["rare_classes"]]:
            parts.append(f"Classes with few images: {abbreviated(rare, 3)}.")
    return " ".join([*parts, results["test"].get("unknown_warning") or ""]).strip()


def _next_steps(results: Results, run: str) -> Iterator[str]:
    """The most pressing first."""
    test, training, audit = results["test"], results.get("training", {}), results.get("audit")
    low, high = test["ensemble"]["intervals"]["accuracy"]
    if "stopped_at" in training:
        yield "Run its train command again, to take it to its end."
    if training.get("photos_from_scratch"):
        yield "On photos a pretrained network is usually far more accurate: --config photos."
    if shortcut := results.get("shortcut"):
        yield shortcut_remedy(shortcut)
    if test.get("untested_classes"):
        yield "Add images: a class needs several, from more than one group, to be tested."
    if audit and (results.get("overlap") or {}).get("examples", 0) > 0.02 * test["examples"]:
        yield "Take those test images out. dre-jax audit lists the copies."
    if audit and (
        test["ensemble"].get("wrong_share")
        or audit["counts"]["suspect_label"] > max(5, _MANY_DOUBTED * audit["judged"])
    ):
        yield "Look over the doubted labels, which dre-jax audit lists, and train again."
    if is_clearly_off(results) and (step := advice(results)):
        yield step[0].upper() + step[1:]
    if high - low > _ROUGH:
        yield f"Label more images: {counted(test['examples'], 'image')} test it only roughly."
    if "training" in results:
        yield f"Try it on new images: dre-jax predict {run} FOLDER"
