"""The sections for what ``dre-jax evaluate`` added to a run's results."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from dre_jax.metrics.binned import Reliability
from dre_jax.report.details import confidence_sentences
from dre_jax.report.page import SMALL, Section, plotted
from dre_jax.report.plots import (
    BLUE,
    ORANGE,
    draw_f_score,
    draw_reliability,
    metric_axes,
    styled,
    with_legend,
)
from dre_jax.report.rule_sentences import broken_promise, rule_sentences
from dre_jax.report.slices import slice_tables
from dre_jax.report.tables import (
    FIGURE_HEADER,
    Results,
    Table,
    conformal_table,
    member_title,
    metric_cells,
    percent,
)
from dre_jax.report.verdict import accuracy_sentence

_SLIGHT_AUROC = 0.05
_SCORE_TITLES = {
    "detector": "Detector",
    "top_probability": "Top probability",
    "entropy": "Entropy",
    "mutual_information": "Mutual information",
}


def evaluation_sections(results: Results, with_plots: bool = True) -> Iterator[Section]:
    for group, section, pictures in (
        ("evaluations", _data_section, _data_plots),
        ("shift", _shift_section, _shift_plots),
        ("open_set", _open_set_section, _open_set_plots),
    ):
        for name, entry in results.get(group, {}).items():
            drawn = [plotted(*each) for each in pictures(entry)] if with_plots else []
            yield section(name, entry)._replace(pictures=drawn)


def _data_section(name: str, entry: Results) -> Section:
    members = entry["members"] if len(entry["members"]) > 1 else []
    rows = [[member_title(*pair), *metric_cells(pair[1])] for pair in enumerate(members)]
    rows.append(["saved predictor", *metric_cells(entry["ensemble"])])
    tables = [Table(("", *FIGURE_HEADER), rows, len(members))]
    if entry["conformal"]:
        tables.append(conformal_table(entry["conformal"]))
    names, accuracy = entry.get("class_names", ()), accuracy_sentence(entry, "test images")
    tables += slice_tables(entry, names)
    rule = rule_sentences(entry.get("rule"), names)
    text = " ".join([accuracy, *rule, confidence_sentences(entry["ensemble"])])
    alerts = [broken_promise(each, names) for each in entry.get("broken_promises", ())[:1]]
    alert = " ".join([entry.get("unknown_warning") or "", *alerts]).strip()
    if left_out := entry.get("left_out"):
        text += f" Left out, since the run was trained or calibrated on them: {left_out:,} images."
    return Section(f"Evaluation on {name}", text, tables, alert=alert)


def _data_plots(entry: Results) -> list[tuple[str, Any]]:
    table = Reliability(*(np.array(entry["reliability"][key]) for key in Reliability._fields))
    worth = entry["ensemble"].get("independent", entry["examples"]) / entry["examples"]
    return [("reliability", partial(draw_reliability, table, worth=worth))]


def _shift_section(name: str, entry: Results) -> Section:
    clean, mean, kinds = entry["clean"], entry["mean"], entry["corruptions"]
    rows = [
        ["clean", *metric_cells(clean)],
        *(
            [kind + ("" if each["in_mean"] else " (not in the mean)"), *metric_cells(each["mean"])]
            for kind, each in kinds.items()
        ),
        *([f"severity {level}", *metric_cells(f)] for level, f in entry["severities"].items()),
        ["mean", *metric_cells(mean)],
    ]
    every = [
        [f"{kind}, {level}", *metric_cells(measured)]
        for kind, each in kinds.items()
        for level, measured in each["severities"].items()
    ]
    return Section(
        f"Under shift: {name}",
        f"On {entry['title']}, with {entry['examples']:,} examples a set, accuracy goes from "
        f"{clean['accuracy']:.1%} to a mean of {mean['accuracy']:.1%}, and ECE from "
        f"{clean['ece']:.2%} to {mean['ece']:.2%}."
        + (
            f" Softening was fitted on some of these kinds; on the others the ECE is "
            f"{unseen['ece']:.2%}."
            if (unseen := entry.get("mean_of_unfitted_kinds"))
            else ""
        ),
        [Table(("", *FIGURE_HEADER), rows, len(rows) - 1)],
        folded=("Every corruption and severity", Table(("", *FIGURE_HEADER), every)),
    )


def _shift_plots(entry: Results) -> list[tuple[str, Any]]:
    def draw(metric: str, ax: Axes) -> None:
        def line(severities: Results, **style: Any) -> None:
            values = [measured[metric] for measured in (entry["clean"], *severities.values())]
            ax.plot([0, *map(int, severities)], values, **style)

        metric_axes(ax, "Severity", metric)
        colours = colormaps["tab10" if len(entry["corruptions"]) <= 10 else "tab20"]
        for index, (kind, each) in enumerate(entry["corruptions"].items()):
            line(each["severities"], color=colours(index % colours.N), linewidth=0.9, label=kind)
        line(entry["severities"], color="black", marker="o", markersize=4, label="mean")
        if metric == "ece":
            with_legend(ax, "upper left", fontsize="x-small", labelspacing=0.15)

    return [("", partial(draw, metric)) for metric in ("accuracy", "ece", "nll")]


def _open_set_section(name: str, entry: Results) -> Section:
    keys = ("auroc", "average_precision", "fpr95_unknown_positive", "fpr95_known_positive")
    rows = [
        [_SCORE_TITLES[score], *(percent(measured[key]) for key in keys)]
        for score, measured in entry["scores"].items()
    ]
    known, unknown = entry["known_examples"], entry["unknown_examples"]
    return Section(
        f"Unknown classes: {name}",
        f"{_open_set_verdict(entry)} "
        f"The table shows how well each score tells {unknown:,} unknown examples from {known:,} "
        "known ones. Chance "
        f"is an AUROC of 50% and an average precision of {unknown / (known + unknown):.1%}. FPR95 "
        "is given both ways: known examples rejected when 95% of the unknown are, and unknown ones "
        f"accepted when 95% of the known are. The median entropy gap is "
        f"{entry['median_entropy_gap']:.3f} nats.",
        [
            Table(
                ("Score", "AUROC %", "Precision %", "Known rejected %", "Unknown accepted %"), rows
            )
        ],
        layout="small",
    )


def _open_set_verdict(entry: Results) -> str:
    aurocs = {name: measured["auroc"] for name, measured in entry["scores"].items()}
    # Twice the deviation of the AUROC of a score that knows nothing.
    known, unknown = entry["known_examples"], entry["unknown_examples"]
    chance = 0.5 + max(_SLIGHT_AUROC, 2 * math.sqrt((known + unknown + 1) / (12 * known * unknown)))
    detector = aurocs.pop("detector", None)
    best = max(aurocs, key=aurocs.__getitem__)
    if detector is None:
        text = "This model holds no detector of unknown inputs."
    else:
        text = (
            f"The detector catches {entry['detector']['caught']:.1%} of the unknown examples, and "
            f"flags {entry['detector']['false_alarms']:.1%} of the known."
        )
        text += " It is no better than chance here." if detector <= chance else ""
    if aurocs[best] <= chance:
        return f"{text} The confidence scores are no better than chance at telling them apart."
    if useless := [_SCORE_TITLES[name].lower() for name in aurocs if aurocs[name] <= chance]:
        text += f" No better than chance: {', '.join(useless)}."
    if detector is not None:
        text += (
            f" The detector's AUROC is {detector:.1%}, against {aurocs[best]:.1%} for the best "
            "confidence score."
        )
    return text


def _open_set_plots(entry: Results) -> list[tuple[str, Any, tuple[float, float]]]:
    def histogram(score: str, ax: Axes) -> None:
        styled(ax, _SCORE_TITLES[score], "Share of examples", percent="y")
        counts = entry["scores"][score]["histogram"]
        known, unknown = (np.divide(counts[g], sum(counts[g])) for g in ("known", "unknown"))
        ax.stairs(known, counts["edges"], fill=True, alpha=0.45, color=BLUE, label="known")
        ax.stairs(unknown, counts["edges"], linewidth=1.6, color=ORANGE, label="unknown")
        with_legend(ax)

    curve = entry["f_score"]
    f_score = partial(draw_f_score, curve["confidence_threshold"], curve["f_score"])
    draws = [*(partial(histogram, score) for score in entry["scores"]), f_score]
    return [("", draw, SMALL) for draw in draws]
