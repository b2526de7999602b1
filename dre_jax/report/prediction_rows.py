"""Predictions as rows of text, for the terminal or a CSV file."""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from rich.cells import cell_len

from dre_jax import terminal
from dre_jax.data.targets import Spec
from dre_jax.files import atomic_write
from dre_jax.inference.prediction import Prediction

FIRST_COLUMNS = ("input", "label", "confidence")
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r\n]")  # noqa: RUF001
_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")
_ROWS_MEASURED = 64


def rows(
    batches: Iterable[Sequence[Prediction]],
    specs: Sequence[Spec],
    extras: Sequence[Collection[str]],
) -> Iterator[list[str]]:
    """The header, then a row an input. Each target's ``extras`` name further columns, or probs."""
    is_alone, header = len(specs) == 1, ["input"]
    for spec, own in zip(specs, extras, strict=True):
        chosen = [name for name in ("flagged", "unsure", "set", "disagreement") if name in own]
        if is_alone:
            header += [*FIRST_COLUMNS[1:], *chosen]
        else:
            header += [spec.name, *(f"{spec.name}_{name}" for name in ("confidence", *chosen))]
    header += ["unknown", "unknown_score"] if "unknown" in extras[0] else []
    shown = [slice(None) if is_alone else spec.shown for spec in specs]
    for spec, at in zip(specs, shown, strict=True) if "probs" in extras[0] else ():
        header += [
            f"p_{name}" for name in (spec.class_names if is_alone else spec.qualified_names[at])
        ]
    yield header
    for batch in batches:
        for row, name in enumerate(batch[0].input):
            cells = [str(name)]
            for part in zip(batch, specs, extras, strict=True):
                cells += _cells(*part, row)
            if "unknown" in extras[0]:
                cells += [str(batch[0].unknown[row]).lower(), f"{batch[0].unknown_score[row]:.3f}"]
            for each, at in zip(batch, shown, strict=True) if "probs" in extras[0] else ():
                cells += [f"{value:.6g}" for value in each.probs[row, at]]
            yield cells


def _cells(batch: Prediction, spec: Spec, extras: Collection[str], row: int) -> Iterator[str]:
    yield from (str(batch.label[row]), f"{batch.confidence[row]:.6f}")
    yield from (
        str(each[row]).lower() for each in (batch.flagged, batch.unsure) if each is not None
    )
    if batch.sets is not None and "set" in extras:
        order = np.argsort(-batch.probs[row] * (spec.kind != "grade"), kind="stable")
        yield _joined(spec.class_names[at] for at in order[batch.sets[row, order]])
    if "disagreement" in extras:
        yield "" if np.isnan(share := batch.disagreement[row]) else f"{share:.3f}"


def _joined(names: Iterable[str]) -> str:
    """With bars between. A name that has one is quoted, as in a CSV."""
    text = io.StringIO()
    csv.writer(text, delimiter="|").writerow(names)
    return text.getvalue().removesuffix("\r\n")


def write_csv(path: Path, table: Iterable[Sequence[str]]) -> int:
    """Write the rows, and return how many are below the header."""
    count = -1
    with atomic_write(path) as file:
        text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
        writer = csv.writer(text)
        for row in table:
            writer.writerow(map(as_text, row))
            count += 1
        text.detach()
    return count


def add_column(path: Path, title: str, cells: Iterable[str]) -> None:
    """To a file that `write_csv` wrote."""
    with path.open(encoding="utf-8", newline="") as file:
        table = list(csv.reader(file))
    write_csv(path, ([*row, cell] for row, cell in zip(table, [title, *cells], strict=True)))


def as_text(cell: str) -> str:
    """A cell that a spreadsheet would run as a formula gets a leading apostrophe."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def show_rows(table: Iterable[Sequence[str]]) -> None:
    """Print the rows as they come, in columns as wide as the first few need."""
    safe = ([terminal.printable(cell).replace("\n", "\\n") for cell in row] for row in table)
    first = list(itertools.islice(safe, _ROWS_MEASURED))
    widths = [max(map(cell_len, column)) for column in zip(*first, strict=True)]
    for row in itertools.chain(first, safe):
        cells = (cell + " " * (w - cell_len(cell)) for cell, w in zip(row, widths, strict=True))
        terminal.say("  ".join(cells).rstrip())
