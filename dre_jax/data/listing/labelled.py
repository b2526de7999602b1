"""labelled.csv, which ``dre-jax label`` writes, as a table of images and labels."""

import re
from pathlib import Path

from dre_jax.data.listing.csv_table import Row, Table, header_key

NAME = "labelled.csv"
COLUMNS = ("image", "label", "decided", "drawn", "reviewed")
SEPARATOR, NO_LABEL = "|", "(none)"
# In the column decided: a label that the data came with, one that a person chose, or a guess that
# was accepted in bulk; and images without one.
GIVEN, CHOSEN, ACCEPTED, SKIPPED, DROPPED = "given", "chosen", "accepted", "skipped", "dropped"
RANDOM, PICKED = "random", "picked"  # In the column drawn.


def is_labelled_table(table: Table) -> bool:
    return bool(table.header and {*COLUMNS[:4]} <= set(map(header_key, table.header.cells)))


def records(table: Table) -> list[dict[str, str]]:
    """By header, without the apostrophe that keeps a spreadsheet from running a cell."""
    assert table.header is not None
    names = [header_key(c) if header_key(c) in COLUMNS else c for c in table.header.cells]
    cells = (
        [re.sub(r"^'(?=[=+\-@])", "", r.cell(c)) for c in range(len(names))] for r in table.rows
    )
    return [dict(zip(names, each, strict=True)) for each in cells]


def has_label(record: dict[str, str]) -> bool:
    return bool(record["label"]) and record["decided"].lower() != DROPPED


def is_fair(record: dict[str, str]) -> bool:
    """Whether the image may test and calibrate. Picked ones are harder, and guesses easier."""
    return record["drawn"].lower() != PICKED and record["decided"].lower() != ACCEPTED


def has_several(labels: list[str]) -> bool:
    return any(SEPARATOR in label or label == NO_LABEL for label in labels)


def labelled_rows(table: Table) -> tuple[Table, str | None, set[int]]:
    """The rows that have a label, any separator of tags, and the lines that are not fair."""
    pairs = [pair for pair in zip(table.rows, records(table), strict=True) if has_label(pair[1])]
    separator = SEPARATOR if has_several([each["label"] for _, each in pairs]) else None
    rows = [Row(row.line, [c * (c != NO_LABEL) for c in each.values()]) for row, each in pairs]
    return table._replace(rows=rows), separator, {r.line for r, each in pairs if not is_fair(each)}


def table_for(source: Path) -> Path:
    """Where the decisions on a table's images are kept, beside it."""
    return source if source.name.endswith(NAME) else source.with_name(f"{source.stem}.{NAME}")
