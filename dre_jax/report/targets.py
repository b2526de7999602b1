"""The verdict and the table of a model with several targets."""

import shlex
from pathlib import Path

from dre_jax.errors import abbreviated
from dre_jax.inference.targets import PARTS
from dre_jax.report.confidence import can_tell, confidence_state, is_clearly_off
from dre_jax.report.page import Line, Section
from dre_jax.report.tables import Results, Table, percent
from dre_jax.report.verdict import grade_sentence, verdict


def target_table(results: Results) -> Table:
    def row(target: Results) -> list[str]:
        test, metrics = target["test"], target["test"]["ensemble"]
        label = test["classes"][1] if target["kind"] == "label" else {}
        grades = test.get("grades") or {}
        return [
            target["name"],
            percent(metrics["accuracy"], ".1f"),
            *(percent(label.get(key), ".1f") for key in ("average_precision", "f1")),
            *(f"{grades[key]:.2f}" if grades else "–" for key in ("mean_absolute_error", "kappa")),
            f"{percent(metrics['ece'], '.1f')} ({percent(metrics['ece_if_calibrated'], '.1f')})",
        ]

    header = ("Target", "Accuracy %", "Average precision %", "F1 %", "Mean error", "Kappa")
    columns = zip((*header, "ECE % (floor)"), *map(row, results["targets"]), strict=True)
    header, *rows = zip(*(column for column in columns if set(column[1:]) != {"–"}), strict=True)
    return Table(header, rows)


def target_section(results: Results) -> Section:
    links = {f"{PARTS}/{at}/report.html": t["name"] for at, t in enumerate(results["targets"])}
    text = (
        "Average precision is how well a yes-or-no label is ranked, and F1 balances its misses and "
        "false alarms. Kappa is 1 for perfect grades and 0 for guesses. The ECE is how far the "
        "confidence is off, beside what chance alone would give. Each target has a report of its "
        "own:"
    )
    return Section("Targets", text, [target_table(results)], links=links)


def joint_verdict(results: Results, run: Path | None = None) -> list[Line]:
    targets = results["targets"]
    own = [verdict(target, run) for target in targets]

    def gathered(label: str) -> list[Line]:
        """Once for each text, with the targets that it holds for unless those are all."""
        owners: dict[str, list[str]] = {}
        for target, lines in zip(targets, own, strict=True):
            for line in (line for line in lines if line.label == label):
                owners.setdefault(line.text, []).append(target["name"])
        return [
            Line(label, text if len(names) == len(targets) else f"({abbreviated(names, 3)}) {text}")
            for text, names in owners.items()
        ]

    steps = [line for line in gathered("Next") if "dre-jax predict" not in line.text]
    if "training" in results:
        place = shlex.quote(str(run or "RUN"))
        steps.append(Line("Next", f"Try it on new images: dre-jax predict {place} FOLDER"))
    lines = [
        *gathered("Caution")[:3],
        Line("Accuracy", _accuracy(targets)),
        Line("Weakest label", _weakest_label(targets)),
        *gathered("Rule"),
        Line("Trust", _trust(targets)),
        Line("Data", _data(targets)),
        *steps[:1],
    ]
    return [line for line in lines if line.text]


def _accuracy(targets: list[Results]) -> str:
    sentences = []
    if shares := [t["test"]["ensemble"]["accuracy"] for t in targets if t["kind"] == "label"]:
        ends = dict.fromkeys(f"{share:.0%}" for share in (min(shares), max(shares)))
        sentences.append(f"Each yes or no is right on {' to '.join(ends)}.")
    for target in (t for t in targets if t["kind"] != "label"):
        text = f"{target['name']} is right on {target['test']['ensemble']['accuracy']:.0%}."
        sentences += [text, grade_sentence(target["test"])]
    return " ".join(filter(None, sentences))


def _weakest_label(targets: list[Results]) -> str:
    labels = [(t["test"]["classes"][1], t["name"]) for t in targets if t["kind"] == "label"]
    if not (tested := [each for each in labels if each[0]["recall"]]):
        return ""
    label, name = min(tested, key=lambda each: each[0]["f1"])
    recall, precision = label["recall"], label["precision"] or {"of": 0, "count": 0}
    return (
        f"{name}. It found {recall['count']:,} of {recall['of']:,}, and wrongly said yes to "
        f"{precision['of'] - precision['count']:,}."
    )


def _trust(targets: list[Results]) -> str:
    if off := [t for t in targets if is_clearly_off(t)]:
        states = (f"{t['name']} is {confidence_state(t['test']['ensemble'])}" for t in off)
        return f"{abbreviated(states, 3)}. No other target is clearly off."
    if untold := [t["name"] for t in targets if not can_tell(t["test"]["ensemble"])]:
        return f"Too few test images to tell if the confidence holds for {abbreviated(untold, 5)}."
    return "No target's confidence is clearly off from how often it is right."


def _data(targets: list[Results]) -> str:
    counts = {t["name"]: t["audit"]["counts"]["suspect_label"] for t in targets if "audit" in t}
    doubted = [f"{count:,} of {name}" for name, count in counts.items() if count]
    return f"Doubted labels: {abbreviated(doubted, 5) or 'none'}." if counts else ""
