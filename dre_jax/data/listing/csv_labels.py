"""What the rows of a table say of their images: one class each, or several targets."""

import ast
import contextlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

from dre_jax import terminal
from dre_jax.config.schema import DataConfig
from dre_jax.data.labels import tidy
from dre_jax.data.listing.csv_table import Row, Table
from dre_jax.data.targets import MARKS
from dre_jax.errors import UserError, abbreviated

# A class; or each target's value, where None is unknown; or None for a row without any label.
Label: TypeAlias = str | dict[str, str | None] | None

_MISSING = re.compile(r"|nan|null|n/?a|[-–—?]|#(n/a|\w+[!?]|div/0!)", re.IGNORECASE)
_NUMBER = re.compile(r"-?[0-9]+([.,]00?|(\.[0-9]+)?[eE][+-][0-9]{1,2})?")
_CODE = re.compile(r"[A-Z]{2}")
_SEPARATORS = "|;,#+ "
_MOSTLY_ONE_HOT = 0.95


def row_labels(
    path: Path, table: Table, columns: Sequence[int], are_marks: bool, config: DataConfig
) -> list[Label]:
    """``are_marks`` says that the columns were not named, but found to hold only 0 and 1."""
    if len(columns) == 1 or table.header is None:
        return _of_one_column(path, table, columns[0], config.tag_separator)
    if are_marks and (classes := _of_one_hot(path, table.header, table.rows, columns)):
        return classes
    cells = {
        table.header.cell(c): _values(path, table.rows, [r.cell(c) for r in table.rows])
        for c in columns
    }
    rows = (dict(zip(cells, values, strict=True)) for values in zip(*cells.values(), strict=True))
    return [row if any(row.values()) else None for row in rows]


def label_names(cells: set[str]) -> dict[str, str]:
    """Each label's class name. pandas and NumPy write the label 1 as 1.0 or 1.000e+00."""
    names = {cell: cell for cell in cells}
    if all(map(_NUMBER.fullmatch, numbers := cells - missing(cells))):
        for cell in numbers:
            if not cell.isdecimal() and (value := float(cell.replace(",", "."))).is_integer():
                names[cell] = str(int(value))
    return names


def missing(values: set[str]) -> set[str]:
    """Among codes such as EU and AS, NA is one too. Elsewhere it is R's empty cell."""
    others = [value for value in values if not _MISSING.fullmatch(value)]
    are_codes = 2 * sum(bool(_CODE.fullmatch(value)) for value in others) > len(others)
    return values - set(others) - ({"NA"} if are_codes else set())


def _values(path: Path, rows: Sequence[Row], cells: Sequence[str]) -> list[str | None]:
    names, absent = label_names(set(cells)), missing(set(cells))
    for row, cell in zip(rows, cells, strict=True):
        if cell in absent and cell.startswith("#"):
            cause = f"it has no label, but a spreadsheet's error ({cell!r}). Mend it, or empty it"
        elif "\n" in cell or "\r" in cell:
            cause = "a path or label runs over several lines. Look for a lone quotation mark"
        else:
            continue
        raise UserError(f"{path}, line {row.line}: {cause}.")
    return [None if cell in absent else names[cell] for cell in cells]


def _of_one_column(path: Path, table: Table, column: int, separator: str | None) -> list[Label]:
    listed = [_listed_labels(row.cell(column)) for row in table.rows]
    if all(len(each) < 2 for each in listed):
        values = _values(path, table.rows, ["".join(each) for each in listed])
        joined = _joined(names := {value for value in values if value})
        # With an empty cell too, the table was never read as classes.
        if joined and None in values:
            separator = separator or next(c for c in _SEPARATORS + "\t" if c in joined[0])
        if not separator:
            if joined:
                mark = next((c for c in _SEPARATORS if c in joined[0] and c != " "), "space")
                terminal.say(
                    f"Note: {abbreviated(map(repr, joined), 3)} may be several labels for one "
                    "image. Each such combination is taken as a class of its own. To read them as "
                    f"tags, add --config.data.tag_separator='{mark}'."
                )
            return list(values)
        listed = [
            (value or "").split(None if separator in ("space", " ") else separator)
            for value in values
        ]
    tagged = [set(map(tidy, each)) - {""} for each in listed]
    if len(names := set().union(*tagged)) < 2:
        raise UserError(f"{path} has under two different tags: {abbreviated(names) or 'none'}.")
    if untagged := tagged.count(set()):
        terminal.say(f"Note: {untagged:,} rows have no tag, and are taken to have none of them.")
    return [{name: "01"[name in tags] for name in sorted(names)} for tags in tagged]


def _of_one_hot(
    path: Path, header: Row, rows: Sequence[Row], columns: Sequence[int]
) -> list[Label] | None:
    """The one marked column of each row, or None if the columns are labels of their own."""
    marked = [
        [header.cell(c) for c in columns if MARKS.get(row.cell(c).lower()) is not False]
        for row in rows
    ]
    is_blank = [not any(map(row.cell, columns)) for row in rows]
    odd = [at for at, names in enumerate(marked) if len(names) != 1 and not is_blank[at]]
    if len(odd) > max(1, (1 - _MOSTLY_ONE_HOT) * len(rows)):
        return None
    if odd:
        raise UserError(
            f"{path}, line {rows[odd[0]].line}: nearly all rows mark one class, and this row marks "
            f"{abbreviated(marked[odd[0]]) or 'none'}. If an image may have any number of labels, "
            f"add --config.data.label_column={','.join(map(header.cell, columns))}"
        )
    return [None if blank else names[0] for names, blank in zip(marked, is_blank, strict=True)]


def _listed_labels(cell: str) -> list[str]:
    """Labelling tools and pandas write lists: ``['a']``, or ``{"choices": ["a", "b"]}``."""

    def names(value: object) -> list[str]:
        if isinstance(value, dict):
            inner = [
                v for k, v in value.items() if re.search("choices|labels?$|taxonomy|value", str(k))
            ]
            return names(inner) if inner else [cell]
        return (
            [n for item in value for n in names(item)]
            if isinstance(value, list)
            else [tidy(str(value))]
        )

    for parse in (json.loads, ast.literal_eval) if cell.startswith(("[", "{")) else ():
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return list(dict.fromkeys(names(parse(cell))))
    return [cell]


def _joined(names: set[str]) -> list[str]:
    """Those that are made of others."""
    parts = {name: set(re.split(r"\s*[|;,#+]\s*|\s+", name)) for name in sorted(names)}
    return [name for name in parts if len(parts[name]) > 1 and parts[name] <= names]
