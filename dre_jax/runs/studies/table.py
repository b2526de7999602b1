"""A study's one table, as text cells, Markdown, LaTeX and CSV."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dre_jax import terminal
from dre_jax.files import write_csv, write_json, write_text
from dre_jax.optional import reports
from dre_jax.runs.studies.file import Row, Study
from dre_jax.terminal import printable


class Column(NamedTuple):
    title: str
    scale: float = 100
    digits: int = 2
    shows_deviation: bool = True


COLUMNS = {
    "accuracy": Column("Accuracy %"),
    "ece": Column("ECE %"),
    "ece_if_calibrated": Column("if calibrated", shows_deviation=False),
    "uncalibrated_ece": Column("ECE before calibration %"),
    "worst_slice_accuracy": Column("Worst class and slice %", digits=1),
    "worst_slice_gap": Column("Its confidence minus accuracy", digits=1),
    "usual_mix_accuracy": Column("The training mix %", digits=1),
    "nll": Column("NLL", 1, 3),
    "brier": Column("Brier", 1, 3),
    "disagreement": Column("Disagreement %", digits=1),
    "shift_accuracy": Column("Shifted accuracy %"),
    "shift_ece": Column("Shifted ECE %"),
    "auroc": Column("Open-set AUROC %"),
    "entropy_gap": Column("Entropy gap", 1, 3),
    "parameters": Column("Kept parameters, M", 1e-6, 3, False),
    "multiply_adds": Column("Multiply-adds, M", 1e-6, 1, False),
    "training_seconds": Column("Training, min", 1 / 60, 1, False),
    "confidence_gap": Column("Confidence minus accuracy %"),
    "corrupted_accuracy": Column("Corrupted accuracy %"),
    "corrupted_ece": Column("Corrupted ECE %"),
    "corrupted_nll": Column("Corrupted NLL", 1, 3),
    "file_bytes": Column("File, MB", 1e-6, 2, False),
    "val_nll": Column("Validation NLL", 1, 3),
    "rare_alignment": Column("Alignment with the rare feature", 1, 3),
    "spurious_probability": Column("Spurious class's probability %"),
    "single_view_accuracy": Column("Single-view accuracy %"),
}
_IN_TERMINAL = 7  # Columns.
_LATEX = {
    **{mark: "\\" + mark for mark in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"},
    **{"*": "{*}", "±": r"$\pm$", "–": "--", "λ": r"$\lambda$", "α": r"$\alpha$"},
}


class Summary(NamedTuple):
    row: Row
    seeds: int
    mean: dict[str, float]
    deviation: dict[str, float]  # Empty for a single sample.


def summarise(row: Row, seeds: int, samples: Sequence[Mapping[str, float]]) -> Summary:
    """The mean and sample deviation over seeds, and over the row's draws."""
    columns = {key: [each[key] for each in samples] for key in (samples[0] if samples else ())}
    columns = {key: values for key, values in columns.items() if not np.isnan(values).any()}
    return Summary(
        row,
        seeds,
        {key: float(np.mean(values)) for key, values in columns.items()},
        {key: float(np.std(values, ddof=1)) for key, values in columns.items() if len(values) > 1},
    )


def present_keys(summaries: Sequence[Summary]) -> list[str]:
    return [key for key in COLUMNS if any(key in each.mean for each in summaries)]


def study_table(summaries: Sequence[Summary]) -> list[list[str]]:
    keys = present_keys(summaries)
    header = ["", *(COLUMNS[key].title for key in keys), "Seeds"]
    rows = [[s.row.name, *(_cell(s, key) for key in keys), str(s.seeds)] for s in summaries]
    if any(each.row.published for each in summaries):
        header.append("Published")
        rows = [[*row, each.row.published] for row, each in zip(rows, summaries, strict=True)]
    return [header, *rows]


def csv_rows(summaries: Sequence[Summary]) -> Iterator[list[str]]:
    """Unrounded, with shares as fractions."""
    keys = present_keys(summaries)
    yield ["name", *(key + end for key in keys for end in ("", "_deviation")), "seeds", "published"]
    for each in summaries:
        cells = (
            statistic.get(key, "") for key in keys for statistic in (each.mean, each.deviation)
        )
        yield [each.row.name, *map(str, cells), str(each.seeds), each.row.published]


def markdown(table: Sequence[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        escaped = (re.sub(r"[\\`*_\[\]<>|$&~]", r"\\\g<0>", _one_line(cell)) for cell in cells)
        return f"| {' | '.join(escaped)} |\n"

    rule = "|---" + "|--:" * (len(table[0]) - 1) + "|\n"
    return line(table[0]) + rule + "".join(map(line, table[1:]))


def latex(table: Sequence[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return " & ".join(_one_line(c).translate(str.maketrans(_LATEX)) for c in cells) + " \\\\\n"

    return (
        f"\\begin{{tabular}}{{l{'r' * (len(table[0]) - 1)}}}\n\\hline\n{line(table[0])}"
        f"\\hline\n{''.join(map(line, table[1:]))}\\hline\n\\end{{tabular}}\n"
    )


def _one_line(cell: str) -> str:
    return printable(cell).replace("\n", " ")


def _cell(summary: Summary, key: str) -> str:
    if key not in summary.mean:
        return "–"
    column = COLUMNS[key]
    values = [summary.mean[key]]
    if column.shows_deviation and key in summary.deviation:
        values.append(summary.deviation[key])
    return " ± ".join(f"{column.scale * value:.{column.digits}f}" for value in values)


def write_tables(
    study: Study, workdir: Path, summaries: Sequence[Summary], **shown: Any
) -> dict[str, Any]:
    """In every format. It gives the rows of table.json."""
    table = study_table(summaries)
    rows = {
        each.row.name: {
            "seeds": each.seeds,
            "mean": each.mean,
            "deviation": each.deviation,
            "published": each.row.published,
        }
        for each in summaries
    }
    write_text(workdir / "table.md", markdown(table))
    write_text(workdir / "table.tex", latex(table))
    write_csv(workdir / "table.csv", csv_rows(summaries))
    write_json(workdir / "table.json", {"format_version": 1, "rows": rows})
    report = reports()
    if report:
        report.write_study(
            workdir, study.name, study=study, summaries=summaries, table=table, **shown
        )
    header, *cells = (row[:_IN_TERMINAL] for row in table)
    terminal.show_table(header, cells)
    terminal.say("\n".join(shown.get("notes", ())))
    terminal.say(f"The whole table: {workdir / 'study.html'}, and table.md, .csv, .tex and .json")
    return rows
