"""Which columns of a table hold the images, labels, splits, weights, groups and slices."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from dre_jax import terminal
from dre_jax.config.schema import DataConfig
from dre_jax.data.decoding.formats import has_image_suffix
from dre_jax.data.labels import SPLIT_NAMES
from dre_jax.data.listing.csv_labels import label_names, missing
from dre_jax.data.listing.csv_table import PATH_HEADERS, Row, Table, header_key
from dre_jax.data.targets import MARKS, names_in
from dre_jax.errors import UserError, abbreviated

# From the surest name down.
LABEL_HEADERS = (
    {"label"},
    {"labels", "class", "classname", "labelname", "category", "target", "y", "level"},
    {"choice"},
)
SPLIT_HEADERS = {"split", "set", "subset", "partition", "usage"}
_FIELDS = ("image_column", "split_column", "example_weights", "group_by")
_SAMPLE = 200


class NoLabels(UserError):
    """A table names images, and no label of any."""


class Columns(NamedTuple):
    image: int
    labels: Sequence[int]  # One; or one for each class, or for each target.
    split: int | None
    weight: int | None
    subject: int | None
    slices: Sequence[int | None]
    are_marks: bool = False  # Whether the labels' columns were taken for holding only 0 and 1.


def find_columns(path: Path, table: Table, config: DataConfig) -> Columns:
    named = [_named_column(path, table, getattr(config, field), field) for field in _FIELDS]
    image, split, weight, subject = named
    labels = _named_columns(path, table, config.label_column, "label_column")
    # With one class a row, data.ordered need not name its column.
    graded = [] if labels else _named_columns(path, table, config.ordered, "ordered")
    named += [*labels, *graded]
    titles = config.slice_by.split(",") if config.slice_by else []
    named += (slices := [_named_column(path, table, title, "slice_by") for title in titles])
    sample, header = table.rows[:_SAMPLE], table.header or Row(0, [])
    columns = [c for c in range(max(len(row.cells) for row in sample)) if _is_used(table, c)]
    columns = [column for column in columns if column not in named]
    keys = {column: header_key(header.cell(column)) for column in columns}

    def only(kind: str, *choices: list[int]) -> int:
        matches = next(filter(None, choices), [])
        if len(matches) != 1:
            names = abbreviated(
                repr(header.cell(c) or sample[0].cell(c)) for c in matches or columns
            )
            raise UserError(
                f"{path}: cannot tell which column holds the {kind}, among {names}. Name it with "
                f"--config.data.{kind}_column=HEADER."
            )
        return matches[0]

    if image is None:
        files = [
            c for c in columns if 2 * sum(has_image_suffix(r.cell(c)) for r in sample) > len(sample)
        ]
        titled = [c for c in files or columns if keys[c] in PATH_HEADERS]
        image = only("image", [c for c in titled if keys[c] == "path"], titled, files)
    others = [column for column in columns if column != image]
    if split is None:
        splits = [column for column in others if keys[column] in SPLIT_HEADERS]
        if not splits and len(others) > (not labels and not graded):
            splits = [
                c for c in others if all(r.cell(c).lower() in SPLIT_NAMES for r in table.rows)
            ]
        split = only("split", splits) if splits else None
        others = [column for column in others if column not in splits]
    if labels:
        return Columns(image, labels, split, weight, subject, slices)
    if not (others or graded):
        raise NoLabels(f"{path} has image paths but no labels. Add a column 'label'.")
    by_name = [[column for column in others if keys[column] in names] for names in LABEL_HEADERS]
    # pandas and R write the row number under an empty header.
    titled = [c for c in others if not table.header or keys[c] not in ("", "unnamed0", "id")]
    marked = [c for c in titled if table.header and _holds_marks(sample, c)]
    if graded or (len(marked) > 1 and not any(by_name)):
        labels = sorted(graded + (marked if len(marked) > 1 else []))
        if unused := [header.cell(column) for column in titled if column not in labels]:
            terminal.say(
                f"Note: not used: {abbreviated(unused)}. Columns that hold more than 0 and 1 are "
                "learnt only if data.label_column lists all, or data.ordered names them."
            )
        return Columns(image, labels, split, weight, subject, slices, are_marks=not graded)
    if not table.header and len(titled) > 1 and len({len(row.cells) for row in table.rows}) == 1:
        titled = [next((column for column in titled if column > image), titled[0])]
        terminal.say(
            f"Note: {path.name} has no header, so the labels are read from column "
            f"{titled[0] + 1}. For another, set --config.data.label_column to its number."
        )
    return Columns(image, [only("label", *by_name, titled)], split, weight, subject, slices)


def _holds_marks(rows: Sequence[Row], column: int) -> bool:
    cells = {row.cell(column) for row in rows}
    return {name.lower() for name in label_names(cells - missing(cells)).values()} <= MARKS.keys()


def _named_columns(path: Path, table: Table, names: str | None, field: str) -> list[int]:
    """A header may hold commas itself."""
    headers = [header_key(cell) for cell in (table.header.cells if table.header else ())]
    titles = [names] if names and header_key(names) in headers else names_in(names)
    found = [_named_column(path, table, title, field) for title in titles]
    if len(found) > 1 and table.header is None:
        raise UserError(f"Several targets need a header in {path}, which names them.")
    return list(dict.fromkeys(column for column in found if column is not None))


def _named_column(path: Path, table: Table, name: str | None, field: str) -> int | None:
    if name is None:
        return None
    cells = table.header.cells if table.header else []
    if not cells and name.isdecimal() and 1 <= int(name) <= len(table.rows[0].cells):
        return int(name) - 1
    matches = [column for column, cell in enumerate(cells) if header_key(cell) == header_key(name)]
    if len(matches) != 1:
        raise UserError(
            f"data.{field} needs one column {name!r} in {path}. Its headers are: "
            f"{abbreviated(map(repr, cells)) or 'none'}."
        )
    return matches[0]


def _is_used(table: Table, column: int) -> bool:
    return any(row.cell(column) for row in table.rows)
