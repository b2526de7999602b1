"""Plots. Each draws on ``ax``, or on a new figure, returns the axes and sets nothing globally."""

import contextlib
import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps, font_manager, rcParams
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from dre_jax import metrics
from dre_jax.errors import DreWarning, abbreviated
from dre_jax.metrics.inputs import AnyArray, prepared
from dre_jax.metrics.sampling import independent_count, numbered_groups, wilson_interval
from dre_jax.metrics.scores import Reliability
from dre_jax.terminal import printable

__all__ = [
    "class_accuracy",
    "confidence_histogram",
    "confusion_matrix",
    "ensemble_size_curve",
    "layer_density",
    "reliability_diagram",
    "risk_coverage_curve",
    "training_curve",
]

BLUE = "#0072b2"
ORANGE = "#d55e00"
GREY = "#8a8f98"
MOST_NAMED_CLASSES = 25
_MOST_NAMED_MEMBERS = 6
_LONGEST_NAME = 24
_ABOVE: dict[str, Any] = {"place": "lower center", "bbox_to_anchor": (0.5, 1), "ncols": 2}
_TITLES = {
    "accuracy": "Accuracy",
    "ece": "ECE",
    "nll": "NLL",
    "brier": "Brier score",
    "cross_entropy": "Cross-entropy",
}


def reliability_diagram(
    probs: AnyArray,
    labels: AnyArray,
    *,
    bins: int = 15,
    groups: AnyArray = None,
    ax: Axes | None = None,
) -> Axes:
    """Each bin's accuracy, with its 95% interval, against its confidence.

    Points below the diagonal are over-confident. Grey bars show each bin's share of the examples.
    With ``groups``, such as each example's subject, the intervals count a group once.
    """
    units = independent_count(numbered_groups(groups, len(labels)))
    return draw_reliability(metrics.reliability(probs, labels, bins=bins), ax, units / len(labels))


def draw_reliability(table: Reliability, ax: Axes | None, worth: float = 1.0) -> Axes:
    """An example is ``worth`` so many independent ones."""
    ax = styled(ax, "Confidence", "Accuracy", percent="xy")
    bins = len(table.count)
    count, confidence, accuracy = (column[table.count > 0] for column in table)
    low, high = wilson_interval(accuracy, np.maximum(count * worth, 1))
    centres = (np.arange(bins) + 0.5) / bins
    shares = table.count / count.sum()
    ax.bar(centres, shares, 0.9 / bins, color=GREY, alpha=0.3, label="share of examples")
    ax.plot([0, 1], [0, 1], "--", color=GREY, linewidth=1, label="calibrated")
    errors = np.stack([accuracy - low, high - accuracy])
    ax.errorbar(confidence, accuracy, errors, fmt="o-", color=BLUE, markersize=4, elinewidth=0.8)
    ax.set(xlim=(0, 1.02), ylim=(0, 1.02))
    return with_legend(ax, **_ABOVE)


def confidence_histogram(
    probs: AnyArray, labels: AnyArray, *, bins: int = 20, ax: Axes | None = None
) -> Axes:
    """How many right and wrong predictions were made at each confidence, on a log scale."""
    ax = styled(ax, "Confidence", "Examples", percent="x")
    table = metrics.reliability(probs, labels, bins=bins)
    right = np.round(table.count * table.accuracy)
    edges = np.linspace(0, 1, bins + 1)
    ax.stairs(right, edges, fill=True, alpha=0.45, color=BLUE, label="right")
    ax.stairs(table.count - right, edges, linewidth=1.6, color=ORANGE, label="wrong")
    ax.set(yscale="log", xlim=(0, 1), ylim=(0.7, 1.5 * table.count.sum()))
    ax.yaxis.set_major_formatter("{x:,.0f}")
    ax.minorticks_off()
    return with_legend(ax, **_ABOVE)


def risk_coverage_curve(
    probs: AnyArray, labels: AnyArray, *, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """The error rate when only the most confident share of examples is answered."""
    ax = styled(ax, "Share answered", "Error rate", percent="xy")
    curve = metrics.risk_coverage(probs, labels)
    shown = np.linspace(0, len(curve.risk) - 1, 401).round().astype(int)[1:]
    ax.plot(curve.coverage[shown], curve.risk[shown], label=label)
    ax.set_xlim(0, 1)
    return with_legend(ax, "upper left")


def ensemble_size_curve(
    curves: Mapping[str, Sequence[Mapping[str, float]]],
    metric: str = "ece",
    *,
    ax: Axes | None = None,
) -> Axes:
    """A metric against the number of members. ``curves`` is ``results["ensemble_size"]``."""
    ax = metric_axes(ax, "Members", metric)
    for (name, points), style in zip(curves.items(), ("o-", "s--"), strict=False):
        keys = ("size", metric, f"{metric}_deviation")
        sizes, means, deviations = ([point[key] for point in points] for key in keys)
        ax.errorbar(sizes, means, deviations, fmt=style, markersize=4, elinewidth=0.8, label=name)
    return with_legend(ax)


def class_accuracy(
    probs: AnyArray,
    labels: AnyArray,
    *,
    class_names: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Accuracy and its 95% interval for each class; with over 25 classes, for the worst 25."""
    ax = styled(ax, "Accuracy", "", percent="x")
    counts = confusion_counts(probs, labels)
    present = np.flatnonzero(counts.sum(axis=1))
    totals = counts.sum(axis=1)[present]
    shares = counts.diagonal()[present] / totals
    worst = np.argsort(shares, kind="stable")[:MOST_NAMED_CLASSES]
    low, high = wilson_interval(shares[worst], totals[worst])
    errors = np.stack([shares[worst] - low, high - shares[worst]])
    rows = range(len(worst))
    ax.barh(rows, shares[worst], xerr=errors, color=BLUE, alpha=0.7, error_kw={"linewidth": 0.8})
    names, text = _names(class_names, present[worst])
    ax.set_yticks(rows, names, **text)
    ax.set_xlim(0, 1)
    return ax


def confusion_matrix(
    probs: AnyArray,
    labels: AnyArray,
    *,
    class_names: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """For each true class, the shares of the predicted ones. Up to 25 classes are named."""
    ax = styled(ax, "Predicted class", "True class")
    counts = confusion_counts(probs, labels)
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    classes = range(len(counts))
    # The square root keeps rare confusions visible beside the diagonal.
    ax.imshow(np.sqrt(shares), cmap="Blues", vmin=0, vmax=1, interpolation="none")
    if len(classes) <= MOST_NAMED_CLASSES:
        names, text = _names(class_names, classes)
        slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        ax.set_xticks(classes, names, **text, **(slant if max(map(len, names)) > 2 else {}))  # type: ignore[arg-type]
        ax.set_yticks(classes, names, **text)
    if len(classes) <= 12:
        for true, predicted in np.argwhere(counts):
            colour = "white" if shares[true, predicted] > 0.35 else "black"
            count = str(counts[true, predicted])
            ax.text(predicted, true, count, ha="center", va="center", color=colour, size="x-small")
    return ax


def training_curve(
    history: Sequence[Mapping[str, Any]], metric: str = "cross_entropy", *, ax: Axes | None = None
) -> Axes:
    """Each member's ``metric`` by epoch. ``history`` holds the lines of ``metrics.jsonl``."""
    ax = metric_axes(ax, "Epoch", metric.removeprefix("val_"))
    members = list(zip(*(record["members"] for record in history), strict=True))
    for slot, records in enumerate(members):
        epochs = [line["epoch"] for line in history if metric in line["members"][slot]]
        values = [record[metric] for record in records if metric in record]
        style = _member_style(slot, len(members), records[0]["member"])
        ax.plot(epochs, values, marker="o" if len(epochs) <= 10 else "", markersize=3, **style)
    return with_legend(ax)


def layer_density(layers: Sequence[Mapping[str, Any]], *, ax: Axes | None = None) -> Axes:
    """A member's density by layer. ``layers`` is ``results["sparsity"]["layers"]``."""
    ax = styled(ax, "Layer, from input to output", "Weights kept", percent="y")
    shares = [np.mean(layer["kept"]) / layer["weights"] for layer in layers]
    ax.bar(range(1, len(layers) + 1), shares, color=BLUE, alpha=0.7)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax


def draw_trade(
    probs: np.ndarray, labels: np.ndarray, classes: Sequence[int], names: Sequence[str], ax: Axes
) -> None:
    styled(ax, "Missed", "False alarms", percent="xy")
    missed = np.linspace(0, 0.3, 61)
    for label, name in zip(classes, _names(names, classes)[0], strict=True):
        own = probs[labels == label, label]
        others = np.sort(probs[labels != label, label])
        least = np.quantile(own, missed, method="lower")
        ax.plot(missed, 1 - np.searchsorted(others, least) / len(others), label=f" {name}")
    ax.set(xlim=(0, 0.3), ylim=(0, None))
    with_legend(ax, **_ABOVE)


def draw_f_score(thresholds: AnyArray, f_scores: AnyArray, ax: Axes) -> None:
    styled(ax, "Called unknown up to this confidence", "F-score", percent="x")
    ax.plot(thresholds, f_scores, color=BLUE)


def confusion_counts(probs: AnyArray, labels: AnyArray) -> np.ndarray:
    _, probs, labels, _ = prepared(probs, labels)
    classes = probs.shape[-1]
    cells = labels.astype(np.int64) * classes + probs.argmax(axis=-1)
    return np.bincount(cells, minlength=classes**2).reshape(classes, classes)


def styled(ax: Axes | None, x_label: str, y_label: str, percent: str = "") -> Axes:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(layout="constrained")[1]
    ax.set(xlabel=x_label, ylabel=y_label)
    ax.spines[["top", "right"]].set_visible(False)
    for name in percent:
        (ax.xaxis if name == "x" else ax.yaxis).set_major_formatter(PercentFormatter(1))
    return ax


def metric_axes(ax: Axes | None, x_label: str, metric: str) -> Axes:
    percent = "y" if metric in ("accuracy", "ece") else ""
    ax = styled(ax, x_label, _TITLES.get(metric, metric), percent)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return ax


def with_legend(ax: Axes, place: Any = "best", **style: Any) -> Axes:
    if ax.get_legend_handles_labels()[0]:
        for text in ax.legend(
            loc=place, frameon=False, **{"fontsize": "small"} | style
        ).get_texts():
            text.set(parse_math=False, usetex=False)
    return ax


def _member_style(slot: int, members: int, member_id: int) -> dict[str, Any]:
    if members <= _MOST_NAMED_MEMBERS:
        return {"label": f"member {member_id}", "linewidth": 1.3}
    return {"color": colormaps["viridis"](slot / members), "linewidth": 0.7}


def _names(class_names: Sequence[str] | None, classes: Any) -> tuple[list[str], dict[str, Any]]:
    names = (printable(str(c if class_names is None else class_names[c])) for c in classes)
    short = [n if len(n) <= _LONGEST_NAME else n[: _LONGEST_NAME - 1] + "…" for n in names]
    return drawable(short, classes)


def drawable(names: Sequence[str], numbers: Sequence[int]) -> tuple[list[str], dict[str, Any]]:
    """The names and a text style to draw them with. Without a font, a number stands for a name."""
    style: dict[str, Any] = {"parse_math": False, "usetex": False}
    if rcParams["svg.fonttype"] == "none":  # The browser finds the fonts.
        return list(names), style
    families = list(rcParams["font.family"])
    paths = [font_manager.findfont(font_manager.FontProperties(family=[name])) for name in families]
    lacking = set(map(ord, "".join(names))).difference(*map(_characters, paths))
    for font in font_manager.fontManager.ttflist if lacking else ():
        # The last resort "has" every character, as a box.
        if "Last Resort" not in font.name and not lacking.isdisjoint(_characters(font.fname)):
            families.append(font.name)
            lacking -= _characters(font.fname)
    lost = [name for name in names if not lacking.isdisjoint(map(ord, name))]
    if lost:
        message = (
            f"No font here can draw {abbreviated(lost, 3)}. Install one, such as Noto Sans CJK."
        )
        warnings.warn(message, DreWarning, stacklevel=4)
    shown = [f"class {n}" if name in lost else name for name, n in zip(names, numbers, strict=True)]
    return shown, style | {"fontfamily": families}


@functools.lru_cache(maxsize=64)
def _characters(path: str) -> frozenset[int]:
    with contextlib.suppress(OSError, RuntimeError):  # A font may be gone since it was listed.
        return frozenset(font_manager.get_font([path]).get_charmap())
    return frozenset()
