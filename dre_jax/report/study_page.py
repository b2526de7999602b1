"""A study's page and files."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from dre_jax import metrics, terminal
from dre_jax.config.study import Study
from dre_jax.files import write_json, write_text
from dre_jax.report import plots
from dre_jax.report.console import show
from dre_jax.report.page import SMALL, Picture, Section, plotted, render
from dre_jax.report.prediction_rows import write_csv
from dre_jax.report.study_table import (
    COLUMNS,
    Summary,
    csv_rows,
    latex,
    markdown,
    present_keys,
    study_table,
)

FORMAT_VERSION = 1
_PLOTTED = ("accuracy", "ece", "nll", "brier", "rare_alignment", "spurious_probability")
_IN_TERMINAL = 7  # Columns.


class RowPlots(NamedTuple):
    reliability: Picture
    histogram: Picture
    f_score: Picture | None


def row_plots(
    name: str, probs: np.ndarray, labels: np.ndarray, bins: int, unknown: np.ndarray | None
) -> RowPlots:
    f_score = None
    if unknown is not None:
        thresholds = np.linspace(0, 1, 101)
        curve = metrics.f_score_curve(-probs.max(axis=-1), -unknown.max(axis=-1), -thresholds)
        f_score = plotted(name, partial(plots.draw_f_score, thresholds, curve.f_score), SMALL)
    return RowPlots(
        plotted(name, partial(plots.reliability_diagram, probs, labels, bins=bins), SMALL),
        plotted(name, partial(plots.confidence_histogram, probs, labels), SMALL),
        f_score,
    )


def write_study(
    study: Study,
    workdir: Path,
    summaries: Sequence[Summary],
    pictures: Sequence[RowPlots],
    warnings: Sequence[str] = (),
) -> None:
    table = study_table(summaries)
    seeds = f"{len(study.seeds)} seeds" if len(study.seeds) > 1 else "the one seed"
    notes = [
        f"Test metrics: the mean ± the deviation over {seeds}, and over the draws of a row that "
        "has several. To choose among rows, use the validation NLL instead."
    ]
    if any(each.row.published for each in summaries):
        notes.append("The last column is the paper's figure, not ours: accuracy / ECE and so on.")
    if any(each.seeds < len(study.seeds) for each in summaries):
        notes.append(
            "Some runs are missing or failed; the column Seeds shows which rows lack them."
        )
    sections = [Section("Table", tables=[table]), *_charts(study, summaries)]
    titles = ("Reliability", "Confidence of right and wrong predictions", "Unknown classes")
    for title, column in zip(titles, zip(*pictures, strict=True), strict=False):
        if shown := [picture for picture in column if picture]:
            sections.append(Section(title, "The first seed.", pictures=shown, layout="small"))

    write_text(workdir / "table.md", markdown(table))
    write_text(workdir / "table.tex", latex(table))
    write_csv(workdir / "table.csv", csv_rows(summaries))
    rows = {each.row.name: each._asdict() | {"published": each.row.published} for each in summaries}
    rows = {name: {k: v for k, v in row.items() if k != "row"} for name, row in rows.items()}
    write_json(workdir / "table.json", {"format_version": FORMAT_VERSION, "rows": rows})
    write_text(workdir / "study.html", render(study.name, [*notes, *warnings], sections))
    show(
        table._replace(
            header=table.header[:_IN_TERMINAL], rows=[r[:_IN_TERMINAL] for r in table.rows]
        )
    )
    for warning in warnings:
        terminal.say(warning)
    terminal.say(f"The whole table: {workdir / 'study.html'}, and table.md, .csv, .tex and .json")


def _charts(study: Study, summaries: Sequence[Summary]) -> Iterator[Section]:
    for title, place, draw, size in (
        ("Heat maps", "cell", _heat_map, (5.2, 4.4)),
        ("Curves", "point", _curves, (5.2, 3.2)),
    ):
        placed = [each for each in summaries if getattr(each.row, place) and each.mean]
        for panel in dict.fromkeys(each.row.panel for each in placed):
            in_panel = [each for each in placed if each.row.panel == panel]
            keys = [key for key in present_keys(in_panel) if key in _PLOTTED]
            drawn = [
                plotted(COLUMNS[k].title, partial(draw, study, in_panel, k), size) for k in keys
            ]
            yield Section(f"{title}: {panel}" if panel else title, pictures=drawn, layout="wide")


def _heat_map(study: Study, summaries: Sequence[Summary], key: str, ax: Axes) -> None:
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


def _curves(study: Study, summaries: Sequence[Summary], key: str, ax: Axes) -> None:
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
