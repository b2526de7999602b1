"""Tables for people, from results.json. The terminal and the page share them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dre_jax.calibration.calibrator import Recipe

Results = Mapping[str, Any]

_POOLING_TITLES = {
    "logit_mean": "logit mean",
    "prob_mean": "probability mean",
    "median": "median",
    "trimmed_mean": "trimmed mean",
}
_CALIBRATOR_TITLES = {
    "ts": "TS",
    "shrunk_ts": "shrunk TS",
    "ets": "ETS",
    "irova": "IROvA",
    "irova_ts": "IROvA-TS",
}
_UNBROKEN_DASH = "\u2060–\u2060"
FIGURE_HEADER = ("Accuracy %", "ECE %", "if calibrated", "Gap %", "NLL", "Brier")


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    marked: int | None = None  # The row to stress.


def percent(share: float | None, form: str = ".2f") -> str:
    return "–" if share is None else f"{100 * share:{form}}"


def metric_cells(metrics: Results) -> list[str]:
    return [
        *(percent(metrics[key]) for key in ("accuracy", "ece", "ece_if_calibrated")),
        percent(metrics["confidence_gap"], "+.2f"),
        *(f"{metrics[key]:.4f}" for key in ("nll", "brier")),
    ]


def member_title(slot: int, member: Results) -> str:
    lam = f" (lam {float(member['lam']):g})" if "lam" in member else ""
    return f"member {member.get('member', slot)}{lam}"


def method_title(method: Results, members: int) -> str:
    pooling, calibrator = (
        _POOLING_TITLES[method["pooling"]],
        _CALIBRATOR_TITLES[method["calibrator"]],
    )
    if share := method.get("wrong_share"):
        calibrator += f" {'without' if method['discounted'] else 'with'} {share:.0%} wrong labels"
    if members == 1:
        return "uncalibrated" if method["order"] == "pool" else calibrator
    return {
        "pool": pooling,
        "calibrate_then_pool": f"{calibrator} each, then {pooling}",
        "joint": f"one joint T, then {pooling}",
        "pool_then_calibrate": f"{pooling}, then {calibrator}",
    }[method["order"]]


def calibration_kind(results: Results) -> str:
    """What the examples are that everything was fitted on."""
    return "out-of-fold" if results.get("out_of_fold") else "validation"


def examples_name(results: Results) -> str:
    """What the metrics are measured on."""
    kind = calibration_kind(results) if results.get("is_tested_on_val") else "test"
    return f"{kind} {'images' if 'training' in results else 'examples'}"


def shown_members(results: Results) -> Sequence[Results]:
    """The members' own metrics, if there are several and each has judged every example."""
    members = results["test"]["members"]
    are_folded = results.get("is_tested_on_val") and results["out_of_fold"]
    return [] if are_folded or len(members) == 1 else members


def uncalibrated(results: Results) -> Results:
    """The metrics of the chosen pooling without its calibrator."""
    return results["methods"][Recipe(results["test"]["ensemble"]["pooling"], "pool").name]


def main_table(results: Results, every_method: bool, most_members: int) -> Table:
    """The members, then the ways to pool them, with the chosen one marked."""
    members, chosen = results["test"]["members"], results["test"]["ensemble"]
    rows = []
    if 1 < len(shown_members(results)) <= most_members:
        rows = [[member_title(*pair), *metric_cells(pair[1]), ""] for pair in enumerate(members)]
    elif shown_members(results):
        mean = {key: sum(m[key] for m in members) / len(members) for key in _averaged(members[0])}
        rows = [[f"mean of {len(members)} members", *metric_cells(mean), ""]]
    methods = results["methods"].values() if every_method else [uncalibrated(results)]
    # A single model makes all poolings and orders the same, and they share a title.
    titled = {method_title(method, len(members)): method for method in (*methods, chosen)}
    marked = len(rows) + list(titled).index(method_title(chosen, len(members)))
    rows += [[title, *metric_cells(m), _temperature(m)] for title, m in titled.items()]
    return Table(("", *FIGURE_HEADER, "T"), rows, marked)


def detail_table(results: Results) -> Table:
    """The chosen method's metrics with their intervals, and the ensemble's diversity."""
    test = results["test"]
    metrics, parts = test["ensemble"], test["deviation_decomposition"]

    def row(title: str, key: str, source: Results = metrics) -> list[str]:
        scale, digits = (100, 2) if title.endswith("%") else (1, 4)
        ends = [f"{scale * end:.{digits}f}" for end in source.get("intervals", {}).get(key, ())]
        floor = source.get(f"{key}_if_calibrated")
        value = f"{scale * source[key]:.{digits}f}"
        return [title, value, " to ".join(ends), "" if floor is None else percent(floor)]

    rows = [
        row("Accuracy %", "accuracy"),
        *([row("Top-5 accuracy %", "top5_accuracy")] if len(results["class_names"]) > 5 else []),
        row("NLL", "nll"),
        row("Brier score", "brier"),
        row(f"ECE, {results['bins']} equal-width bins %", "ece"),
        row("ECE, equal-mass bins %", "ece_equal_mass"),
        row("Class-wise ECE %", "classwise_ece"),
        row("Largest error of a bin %", "max_calibration_error"),
        row("Confidence minus accuracy %", "confidence_gap"),
        row("Deviation from calibration", "deviation_from_calibration"),
        row("Area under risk-coverage %", "aurc"),
        row("Entropy, nats", "entropy"),
    ]
    if shown_members(results):
        rows += [
            row("Members' mutual information, nats", "mutual_information", test),
            row("Members' disagreement %", "disagreement", test),
            row("Members' mean deviation from calibration", "members", parts),
            row("What averaging probabilities takes off it", "diversity", parts),
        ]
        if "sparsity" in results:
            rows.append(row("Overlap of the members' masks %", "mask_overlap", results["sparsity"]))
    return Table(("", "Value", "95% interval", "if calibrated"), rows)


def conformal_table(conformal: Results) -> Table:
    rows = [
        [
            kind,
            *(percent(sets.get(key)) for key in ("coverage", "worst_class")),
            f"{sets['size']:.2f}",
            percent(sets["empty"]),
        ]
        for kind, sets in conformal.items()
        if kind != "target"
    ]
    return Table(("Sets", "Coverage %", "Worst class %", "Mean size", "Empty %"), rows)


def share_cell(share: Results | None) -> str:
    """Of a share with its interval."""
    if not share:
        return "–"
    low, high = (percent(end, ".0f") for end in share["interval"])
    return f"{percent(share['share'], '.1f')} ({low}{_UNBROKEN_DASH}{high})"


def class_table(classes: Sequence[Results], names: Sequence[str]) -> Table:
    rows = [
        [
            name,
            *(share_cell(each[key]) for key in ("recall", "precision")),
            percent(each["auroc"], ".1f"),
            f"{(each['recall'] or {'of': 0})['of']:,}",
        ]
        for name, each in zip(names, classes, strict=True)
    ]
    return Table(("Class", "Recall %", "Precision %", "AUROC %", "Examples"), rows)


def catch_table(catches: Sequence[Results], names: Sequence[str]) -> Table:
    rows = [
        [
            names[each["label"]],
            f"{each['share']:g}",
            *(share_cell(each[key]) for key in ("caught", "false_alarms")),
        ]
        for each in catches
    ]
    return Table(("Class", "Catch", "Caught %", "False alarms %"), rows)


def cost_table(cost: Results, members: int) -> Table:
    rows = [
        [title, *(f"{count:,}" for count in (part["kept"], members * part["dense"], part["dense"]))]
        for title, part in (
            ("Parameters", cost["parameters"]),
            ("Multiply-adds an image", cost["multiply_adds"]),
        )
    ]
    dense_bytes = 4 * cost["parameters"]["dense"]
    rows.append(
        ["File, MB", *map(megabytes, (cost["file_bytes"], members * dense_bytes, dense_bytes))]
    )
    return Table(("", "Kept", "All members dense", "One dense network"), rows)


def latency_table(cost: Results) -> Table:
    times = cost["latency_seconds"]
    rows = [
        [name, *(f"{1000 * t:.2f}" for t in by_batch.values())] for name, by_batch in times.items()
    ]
    return Table(("Engine", *(f"Batch {size}, ms" for size in times["xla"])), rows)


def teacher_table(results: Results) -> Table:
    def row(title: str, metrics: Results, cost: Results) -> list[str]:
        counts = (f"{cost[key]['kept']:,}" for key in ("parameters", "multiply_adds"))
        return [title, *metric_cells(metrics), *counts, megabytes(cost["file_bytes"])]

    teacher = results["teacher"]
    rows = [
        row("teacher", teacher["ensemble"], teacher["cost"]),
        row("student", results["test"]["ensemble"], results["cost"]),
    ]
    return Table(("", *FIGURE_HEADER, "Parameters", "Multiply-adds", "MB"), rows)


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.2f}"


def _averaged(member: Results) -> list[str]:
    return [key for key, value in member.items() if isinstance(value, float) and key != "lam"]


def _temperature(method: Results) -> str:
    value = method["temperature"]
    if isinstance(value, list):
        return f"{min(value):.2f}–{max(value):.2f}"
    return "" if value is None else f"{value:.3f}"
