"""A CSV of image paths and labels, and optionally splits."""

import ast
import collections
import contextlib
import json
import re
from pathlib import Path

from dre_jax import terminal
from dre_jax.config.schema import DataConfig
from dre_jax.data.decoding.formats import has_image_suffix
from dre_jax.data.labels import SPLIT_NAMES, tidy
from dre_jax.data.listing.csv_columns import MARKS, Columns, find_columns
from dre_jax.data.listing.csv_table import (
    PATH_HEADERS,
    Row,
    Table,
    header_key,
    read_rows,
    read_table,
)
from dre_jax.data.listing.files import Files
from dre_jax.data.listing.finder import Finder
from dre_jax.data.request import spread
from dre_jax.errors import UserError, abbreviated, counted

_MISSING = re.compile(r"|nan|null|n/?a|[-–—?]|#(n/a|\w+[!?]|div/0!)", re.IGNORECASE)
_NUMBER = re.compile(r"-?[0-9]+([.,]00?|(\.[0-9]+)?[eE][+-][0-9]{1,2})?")
# A decimal comma will do, unless it could also separate thousands.
_WEIGHT = re.compile(r"(?![1-9]\d{0,2},\d{3}$)\+?(\d{1,30}[.,]?\d*|[.,]\d+)([eE][+-]?\d{1,2})?")
_CODE = re.compile(r"[A-Z]{2}")


def list_csv(path: Path, config: DataConfig) -> dict[str, Files]:
    """The labelled images by split. Without a split column they are all "train"."""
    own_header = config.image_column and {header_key(config.image_column)}
    table = read_table(path, own_header or PATH_HEADERS)
    if not table.rows:
        raise UserError(f"{path} has a header but no rows.")
    image, labels, split, weight, subject, slices = columns = find_columns(path, table, config)
    narrowest = min(len(row.cells) for row in table.rows)
    width = (
        len(table.header.cells)
        if table.header
        else max(image + 1, labels[0] + 1, (split or 0) + 1, narrowest)
    )
    finder = Finder(
        path, config.images, [table.rows[i].cell(image) for i in spread(len(table.rows))]
    )
    cells = [_label_cell(path, table, row, columns) for row in table.rows]
    names, group_by = label_names(set(cells)), config.group_by
    missing = _missing(set(names.values()))
    subjects = {} if subject is None else label_names({row.cell(subject) for row in table.rows})
    missing_subjects = _missing(set(subjects))

    def fault(row: Row, cause: str) -> UserError:
        return UserError(f"{path}, line {row.line}: {cause}.")

    splits: dict[str, Files] = collections.defaultdict(Files)
    first_rows: dict[str, tuple[int, str, str]] = {}
    for row, label in zip(table.rows, cells, strict=True):
        name = names[label]
        role = "train" if split is None else SPLIT_NAMES.get(row.cell(split).lower())
        if len(row.cells) > width:
            raise fault(row, f"it has {len(row.cells)} cells, not {width}. Quote text with commas")
        if any("\n" in text or "\r" in text for text in (row.cell(image), label)):
            raise fault(
                row, "a path or label runs over several lines. Look for a lone quotation mark"
            )
        if not row.cell(image):
            raise fault(row, "it names no image. Fill it in, or remove the row")
        if name in missing:
            raise fault(row, f"{row.cell(image)!r} has no label ({name!r}). Give one, or remove it")
        if role is None:
            raise fault(row, f"the split {row.cell(split or 0)!r} is none of train, val and test")
        file = finder.find(row.cell(image))
        line, *earlier = first_rows.setdefault(file, (row.line, name, role))
        if earlier != [name, role]:
            raise fault(row, f"{row.cell(image)!r} has another label or split on line {line}")
        if line == row.line:
            splits[role].add(file, name)
        if subject is not None:
            if (cell := row.cell(subject)) in missing_subjects:
                raise fault(row, f"{row.cell(image)!r} has no {group_by} ({cell!r})")
            if splits[role].subjects.setdefault(file, subjects[cell]) != subjects[cell]:
                raise fault(row, f"{row.cell(image)!r} has another {group_by} on line {line}")
        if slices:
            splits[role].slices[file] = ", ".join(row.cell(c or 0) or "(empty)" for c in slices)
        if weight is not None and role == "train":
            cell = row.cell(weight)
            if not _WEIGHT.fullmatch(cell):
                raise fault(row, f"its weight, {cell!r}, is not a plain number such as 0.5 or 1000")
            value = float(cell.replace(",", "."))
            if splits[role].weights.setdefault(file, value) != value:
                raise fault(row, f"{row.cell(image)!r} has another weight on line {line}")
    finder.check_found()
    _note_joined_labels(set(names.values()))
    if repeats := len(table.rows) - len(first_rows):
        terminal.say(
            f"Note: left out, as repeating an earlier one: {counted(repeats, 'row')} of {path}"
        )
    return dict(splits)


def listed_images(path: Path) -> list[str]:
    """The files that a table names, with labels or without."""
    rows = read_rows(path, PATH_HEADERS)
    counts = collections.Counter(
        c for r in rows for c, x in enumerate(r.cells) if has_image_suffix(x)
    )
    titled = [c for r in rows[:1] for c, x in enumerate(r.cells) if header_key(x) in PATH_HEADERS]
    if not (columns := [column for column, _ in counts.most_common(1)] or titled):
        raise UserError(f"{path} has no column of image files.")
    cells = [row.cell(columns[0]) for row in rows]
    first = next((at for at, cell in enumerate(cells) if has_image_suffix(cell)), 1)
    if not (cells := [c for c in cells[first:] if header_key(c) not in {"", *PATH_HEADERS}]):
        raise UserError(f"{path} has a header but no rows.")
    finder = Finder(path, None, [cells[index] for index in spread(len(cells))])
    finder.check_found()
    return list(map(finder.find, cells))


def label_names(cells: set[str]) -> dict[str, str]:
    """Each label's class name. pandas and NumPy write the label 1 as 1.0 or 1.000e+00."""
    names = {cell: cell for cell in cells}
    if all(map(_NUMBER.fullmatch, cells)):
        for cell in cells:
            if not cell.isdecimal() and (value := float(cell.replace(",", "."))).is_integer():
                names[cell] = str(int(value))
    return names


def _label_cell(path: Path, table: Table, row: Row, columns: Columns) -> str:
    """In a table with a column for each class, the header of the one that is marked."""
    if len(columns.labels) == 1 or table.header is None:
        if len(listed := _listed_labels(row.cell(columns.labels[0]))) > 1:
            raise UserError(
                f"{path}, line {row.line}: an image has one class, and this row lists "
                f"{abbreviated(listed)}."
            )
        return "".join(listed)
    marks = {table.header.cell(c): MARKS.get(row.cell(c).lower()) for c in columns.labels}
    if len(marked := [name for name, mark in marks.items() if mark is not False]) != 1:
        raise UserError(
            f"{path}, line {row.line}: an image has one class, and this row marks "
            f"{abbreviated(marked) or 'none'}."
        )
    return marked[0]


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


def _note_joined_labels(names: set[str]) -> None:
    parts = {name: set(re.split(r"\s*[|;,#+]\s*|\s+", name)) for name in sorted(names)}
    if joined := [repr(name) for name in parts if len(parts[name]) > 1 and parts[name] <= names]:
        terminal.say(
            f"Note: {abbreviated(joined, 3)} may be several labels for one image. Each such "
            "combination is taken as a class of its own."
        )


def _missing(values: set[str]) -> set[str]:
    """Among codes such as EU and AS, NA is one too. Elsewhere it is R's empty cell."""
    others = [value for value in values if not _MISSING.fullmatch(value)]
    are_codes = 2 * sum(bool(_CODE.fullmatch(value)) for value in others) > len(others)
    return values - set(others) - ({"NA"} if are_codes else set())
