"""A CSV of image paths and labels, and optionally splits."""

import collections
import re
from dataclasses import replace
from pathlib import Path

from dre_jax import terminal
from dre_jax.config.schema import DataConfig
from dre_jax.data.decoding.formats import has_image_suffix
from dre_jax.data.labels import SPLIT_NAMES
from dre_jax.data.listing import labelled
from dre_jax.data.listing.csv_columns import NoLabels, find_columns
from dre_jax.data.listing.csv_labels import label_names, missing, row_labels
from dre_jax.data.listing.csv_table import (
    PATH_HEADERS,
    Row,
    header_key,
    read_rows,
    read_table,
)
from dre_jax.data.listing.files import Files
from dre_jax.data.listing.finder import Finder
from dre_jax.data.request import spread
from dre_jax.errors import UserError, counted

# A decimal comma will do, unless it could also separate thousands.
_WEIGHT = re.compile(r"(?![1-9]\d{0,2},\d{3}$)\+?(\d{1,30}[.,]?\d*|[.,]\d+)([eE][+-]?\d{1,2})?")


def list_csv(path: Path, config: DataConfig) -> dict[str, Files]:
    """The labelled images by split. Without a split column they are all "train"."""
    own_header = config.image_column and {header_key(config.image_column)}
    table = read_table(path, own_header or PATH_HEADERS)
    picked, is_decisions = set[int](), labelled.is_labelled_table(table)
    if is_decisions:
        table, separator, picked = labelled.labelled_rows(table)
        config = replace(
            config, image_column="image", label_column="label", tag_separator=separator
        )
    if not table.rows:
        raise UserError(f"{path} has a header but no {'labels' if is_decisions else 'rows'}.")
    image, labels, split, weight, subject, slices, are_marks = find_columns(path, table, config)
    narrowest = min(len(row.cells) for row in table.rows)
    width = (
        len(table.header.cells)
        if table.header
        else max(image + 1, labels[0] + 1, (split or 0) + 1, narrowest)
    )
    finder = Finder(
        path, config.images, [table.rows[i].cell(image) for i in spread(len(table.rows))]
    )
    said, group_by = row_labels(path, table, labels, are_marks, config), config.group_by
    subjects = {} if subject is None else label_names({row.cell(subject) for row in table.rows})
    missing_subjects = missing(set(subjects))

    def fault(row: Row, cause: str) -> UserError:
        return UserError(f"{path}, line {row.line}: {cause}.")

    splits: dict[str, Files] = collections.defaultdict(Files)
    first_rows: dict[str, tuple[int, str, str]] = {}
    for row, label in zip(table.rows, said, strict=True):
        name = str(label)
        role = (
            "train"
            if split is None
            else SPLIT_NAMES.get(row.cell(split).lower() or "train" * is_decisions)
        )
        if len(row.cells) > width:
            raise fault(row, f"it has {len(row.cells)} cells, not {width}. Quote text with commas")
        if "\n" in row.cell(image) or "\r" in row.cell(image):
            raise fault(
                row, "a path or label runs over several lines. Look for a lone quotation mark"
            )
        if not row.cell(image):
            raise fault(row, "it names no image. Fill it in, or remove the row")
        if label is None:
            continue
        if role is None:
            raise fault(row, f"the split {row.cell(split or 0)!r} is none of train, val and test")
        file = finder.find(row.cell(image))
        line, *earlier = first_rows.setdefault(file, (row.line, name, role))
        if earlier != [name, role]:
            raise fault(row, f"{row.cell(image)!r} has another label or split on line {line}")
        if line == row.line:
            splits[role].add(file, name)
        if row.line in picked:
            splits[role].picked.add(file)
        if isinstance(label, dict):
            splits[role].targets[file] = label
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
    if not first_rows:
        raise NoLabels(f"No row of {path} has a label. dre-jax label helps to give some.")
    if blank := [row.line for row, label in zip(table.rows, said, strict=True) if label is None]:
        terminal.say(
            f"Note: left out, for want of a label: {counted(len(blank), 'row')} of {path.name}, "
            f"such as line {blank[0]}"
        )
    if repeats := len(table.rows) - len(blank) - len(first_rows):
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
