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
from dre_jax.files import atomic_write
from dre_jax.inference.prediction import Prediction

FIRST_COLUMNS = ("input", "label", "confidence")
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r\n]")  # noqa: RUF001
_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")
_ROWS_MEASURED = 64


def rows(
    batches: Iterable[Prediction], class_names: Sequence[str], extras: Collection[str]
) -> Iterator[list[str]]:
    """The header, then a row an input. ``extras`` names further columns, or is probs."""
    names = np.array(class_names)
    chosen = [column for column in ("flagged", "unsure", "set", "disagreement") if column in extras]
    chosen += ["unknown", "unknown_score"] if "unknown" in extras else []
    yield [*FIRST_COLUMNS, *chosen, *(f"p_{name}" for name in class_names if "probs" in extras)]
    for batch in batches:
        for row, probs in enumerate(batch.probs):
            cells = [str(batch.input[row]), str(batch.label[row]), f"{batch.confidence[row]:.6f}"]
            cells += [str(f[row]).lower() for f in (batch.flagged, batch.unsure) if f is not None]
            if batch.sets is not None and "set" in extras:
                order = np.argsort(-probs, kind="stable")
                cells.append(_joined(names[order[batch.sets[row, order]]]))
            if "disagreement" in extras:
                share = batch.disagreement[row]
                cells.append("" if np.isnan(share) else f"{share:.3f}")
            if "unknown" in extras:
                cells += [str(batch.unknown[row]).lower(), f"{batch.unknown_score[row]:.3f}"]
            yield cells + [f"{value:.6g}" for value in (probs if "probs" in extras else ())]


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
