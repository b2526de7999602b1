"""The plots of evaluations and of studies, which only reports draw."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from dre_jax import metrics
from dre_jax.apps.report import plots
from dre_jax.metrics.scores import Reliability
from dre_jax.runs.metrics import Metrics
from dre_jax.runs.studies.file import Study
from dre_jax.runs.studies.table import COLUMNS, Summary


def stored_reliability(entry: Metrics, ax: Axes) -> None:
    table = Reliability(*(np.array(entry["reliability"][key]) for key in Reliability._fields))
    worth = entry["ensemble"].get("independent", entry["examples"]) / entry["examples"]
    plots.draw_reliability(table, worth=worth, ax=ax)


def by_severity(entry: Metrics, metric: str, ax: Axes) -> None:
    def line(severities: Metrics, **style: Any) -> None:
        values = [measured[metric] for measured in (entry["clean"], *severities.values())]
        ax.plot([0, *map(int, severities)], values, **style)

    plots.metric_axes(ax, "Severity", metric)
    colours = colormaps["tab10" if len(entry["corruptions"]) <= 10 else "tab20"]
    for index, (kind, each) in enumerate(entry["corruptions"].items()):
        line(each["severities"], color=colours(index % colours.N), linewidth=0.9, label=kind)
    line(entry["severities"], color="black", marker="o", markersize=4, label="mean")
    if metric == "ece":
        plots.with_legend(ax, "upper left", fontsize="x-small", labelspacing=0.15)


def score_histogram(title: str, counts: Metrics, ax: Axes) -> None:
    plots.styled(ax, title, "Share of examples", percent="y")
    known, unknown = (np.divide(counts[g], sum(counts[g])) for g in ("known", "unknown"))
    ax.stairs(known, counts["edges"], fill=True, alpha=0.45, color=plots.BLUE, label="known")
    ax.stairs(unknown, counts["edges"], linewidth=1.6, color=plots.ORANGE, label="unknown")
    plots.with_legend(ax)


def risk_curves(curves: Mapping[str, np.ndarray], labels: np.ndarray, ax: Axes) -> None:
    for name, probs in curves.items():
        plots.risk_coverage_curve(probs, labels, label=name, ax=ax)


def f_score(probs: np.ndarray, unknown: np.ndarray, ax: Axes) -> None:
    thresholds = np.linspace(0, 1, 101)
    curve = metrics.f_score_curve(-probs.max(axis=-1), -unknown.max(axis=-1), -thresholds)
    plots.draw_f_score(thresholds, curve.f_score, ax=ax)


def heat_map(study: Study, summaries: Sequence[Summary], key: str, ax: Axes) -> None:
    values = {
        each.row.cell: COLUMNS[key].scale * each.mean[key] for each in summaries if each.row.cell
    }
    rows, columns = (sorted(set(places)) for places in zip(*values, strict=True))
    grid = np.array([[values.get((row, column), np.nan) for column in columns] for row in rows])
    ax.imshow(grid, cmap="Blues")
    dark = 0.4 * np.nanmin(grid) + 0.6 * np.nanmax(grid)
    ax.set_yticks(range(len(rows)), [f"{row:g}" for row in rows])
    ax.set_xticks(range(len(columns)), [f"{column:g}" for column in columns])
    ax.set_ylabel(study.axes[0], parse_math=False)
    ax.set_xlabel(study.axes[-1], parse_math=False)
    for row, column in np.argwhere(~np.isnan(grid)):
        value = grid[row, column]
        colour = "white" if value > dark else "black"
        text = f"{value:.{COLUMNS[key].digits}f}"
        ax.text(column, row, text, ha="center", va="center", color=colour, size="small")


def curves(study: Study, summaries: Sequence[Summary], key: str, ax: Axes) -> None:
    plots.styled(ax, "", "").set_xlabel(study.axes[0], parse_math=False)
    curves: dict[str, list[tuple[float, ...]]] = {}
    for each in summaries:
        assert each.row.point is not None
        values = (
            COLUMNS[key].scale * statistic.get(key, 0) for statistic in (each.mean, each.deviation)
        )
        curves.setdefault(each.row.point[0], []).append((each.row.point[1], *values))
    for name, points in curves.items():
        x, y, deviation = zip(*sorted(points), strict=True)
        ax.errorbar(x, y, deviation, fmt="o-", markersize=4, elinewidth=0.8, label=name)
    if all(float(point[0]).is_integer() for points in curves.values() for point in points):
        ax.locator_params(axis="x", integer=True)
    plots.with_legend(ax)
