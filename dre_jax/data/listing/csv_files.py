"""A table of image files: which column holds what, and the examples in its rows."""

import collections
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from dre_jax.arrays import is_frame
from dre_jax.config.schema import DataConfig
from dre_jax.data.decoding.formats import has_image_suffix
from dre_jax.data.listing.cells import Fault, holds_marks, label_names, one_column, several_targets
from dre_jax.data.listing.csv_table import (
    PATH_HEADERS,
    Row,
    Table,
    frame_rows,
    header_key,
    read_rows,
    read_table,
)
from dre_jax.data.listing.examples import Example, Labels, Listing
from dre_jax.data.listing.folders import found_files
from dre_jax.data.targets import SPLIT_NAMES, Target, names_in
from dre_jax.errors import UserError, abbreviated, counted

# From the surest name down.
LABEL_HEADERS = (
    {"label"},
    {"labels", "class", "classname", "labelname", "tags"},
    {"category", "target", "y", "level", "choice"},
)
FRAME = "the DataFrame"  # As a file in the current folder, from which its paths start.
SPLIT_HEADERS = {"split", "set", "subset", "partition", "usage"}
_SUBJECT = re.compile(r"(patient|subject|participant|person|lesion|specimen|case|video)(id|no)?")
# A bare "lesion" or "person" may head classes too.
_NO_CLASS = re.compile(rf"(?!(subject|person|lesion|case)$){_SUBJECT.pattern}")
_ROW_NUMBERS = ("", "unnamed0", "id", "index")  # As pandas and R head them.
# A decimal comma will do, unless it could also separate thousands.
_WEIGHT = re.compile(r"(?![1-9]\d{0,2},\d{3}$)\+?(\d{1,30}[.,]?\d*|[.,]\d+)([eE][+-]?\d{1,2})?")


class _Columns:
    """Hands out a table's columns, each once. Those that are left are not used."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.header = table.header or Row(0, [])
        width = max(len(row.cells) for row in [self.header, *table.rows[:200]])
        self.left = [
            column for column in range(width) if any(self.cells(column)) or self.key(column)
        ]

    def cells(self, column: int) -> list[str]:
        return [row.cell(column) for row in self.table.rows]

    def key(self, column: int) -> str:
        return header_key(self.header.cell(column))

    def titles(self, columns: Iterable[int]) -> list[str]:
        return [self.header.cell(column) or str(column + 1) for column in columns]

    def headed(self, keys: Collection[str]) -> list[int]:
        return [column for column in self.left if self.key(column) in keys]

    def take(self, columns: list[int]) -> list[int]:
        self.left = [column for column in self.left if column not in columns]
        return columns

    def named(self, names: str | None, field: str) -> list[int]:
        """Those of a config's field, with commas between. A header may hold commas itself."""
        keys = [*map(header_key, self.header.cells)]
        found = []
        for name in [names] if names and header_key(names) in keys else names_in(names):
            if not keys and name.isdecimal() and 1 <= int(name) <= len(self.table.rows[0].cells):
                found.append(int(name) - 1)
            elif keys.count(header_key(name)) == 1:
                found.append(keys.index(header_key(name)))
            else:
                raise UserError(
                    f"data.{field} needs one column {name!r}. Its headers are: "
                    f"{abbreviated(map(repr, self.header.cells)) or 'none'}."
                )
        return self.take(list(dict.fromkeys(found)))

    def only(self, kind: str, *choices: list[int]) -> list[int]:
        """The first of the choices that has any column, if it has just one."""
        matches = next(filter(None, choices), [])
        if len(matches) != 1:
            raise UserError(
                f"cannot tell which column holds the {kind}, among "
                f"{abbreviated(map(repr, self.titles(matches or self.left)))}. Name it with "
                f"--config.data.{kind}_column=HEADER"
                + ", or several with commas between" * (kind == "label")
                + "."
            )
        return self.take(matches)

    def of_images(self) -> list[int]:
        rows = self.table.rows[:200]
        files = [
            c for c in self.left if 2 * sum(has_image_suffix(r.cell(c)) for r in rows) > len(rows)
        ]
        titled = [column for column in files or self.left if self.key(column) in PATH_HEADERS]
        return self.only("image", [c for c in titled if self.key(c) == "path"], titled, files)

    def of_splits(self, has_labels: bool) -> list[int]:
        found = self.headed(SPLIT_HEADERS)
        if not found and (has_labels or len(self.left) > 1):
            found = [
                c for c in self.left if all(cell.lower() in SPLIT_NAMES for cell in self.cells(c))
            ]
        return found and self.only("split", found)

    def of_labels(self, graded: list[int]) -> list[int]:
        """Where the config names none but the ``graded``."""
        by_name = [self.headed(keys) for keys in LABEL_HEADERS]
        named = [column for column in self.left if self.key(column) not in _ROW_NUMBERS]
        marks = [c for c in named if any(self.cells(c)) and holds_marks(self.cells(c))]
        if graded or (len(marks) > 1 and not any(by_name)):
            return self.take(sorted(graded + (marks if len(marks) > 1 else [])))
        marks = [column for column in marks if len(set(self.cells(column))) > 1]
        if by_name[-1] and not any(by_name[:-1]) and set(marks) - set(by_name[-1]):
            every = ",".join(self.titles(sorted({*marks, *by_name[-1]})))
            raise UserError(
                "it can be read in two ways. For one target, add "
                f"--config.data.label_column={self.titles(by_name[-1])[0]}. For several, add "
                f"--config.data.label_column={every}"
            )
        titled = [column for column in named if not _NO_CLASS.fullmatch(self.key(column))]
        titled = titled if self.header.cells else self.left
        if not self.header.cells and len({len(row.cells) for row in self.table.rows}) == 1:
            after = [c for c in titled if c - 1 not in self.left and c > 0]
            titled = (after or titled)[:1]
        return titled and self.only("label", *by_name, titled)


def list_csv(path: Path, config: DataConfig, known: Sequence[Target] = ()) -> Listing:
    """With the rows that have no label. ``known`` are the targets of a model that is to read it."""
    table = read_table(
        path, {header_key(config.image_column)} if config.image_column else PATH_HEADERS
    )
    if not table.rows:
        raise UserError(f"{path} has a header but no rows.")
    try:
        return _listing(path, table, config, known)
    except UserError as error:
        raise UserError(f"{path}{', ' if isinstance(error, Fault) else ': '}{error}") from None


def list_frame(frame: Any, config: DataConfig, known: Sequence[Target]) -> Listing:
    header, *rows = frame_rows(frame)
    return _listing(Path(FRAME).absolute(), Table(header, rows), config, known)


def listed_images(source: Any) -> list[str]:
    """The files that a table or a DataFrame names, with labels or without."""
    path = Path(FRAME) if is_frame(source) else source
    rows = frame_rows(source) if is_frame(source) else read_rows(path, PATH_HEADERS)
    counts = collections.Counter(
        c for r in rows for c, x in enumerate(r.cells) if has_image_suffix(x)
    )
    titled = [c for r in rows[:1] for c, x in enumerate(r.cells) if header_key(x) in PATH_HEADERS]
    columns = [column for column, _ in counts.most_common(1)] or titled
    if not columns:
        raise UserError(f"{path} has no column of image files.")
    cells = [row.cell(columns[0]) for row in rows]
    first = next((at for at, cell in enumerate(cells) if has_image_suffix(cell)), 1)
    cells = [c for c in cells[first:] if header_key(c) not in {"", *PATH_HEADERS}]
    if not cells:
        raise UserError(f"{path} has a header but no rows.")
    return found_files(path, None, cells)


def listed_subjects(path: Path, column: str) -> list[tuple[str, str]]:
    """Those files, each with its cell in that column."""
    columns = _Columns(read_table(path))
    cells = columns.cells(columns.named(column, "group_by")[0])
    subjects = [*filter(None, map(label_names(set(cells)).get, cells))]
    images = listed_images(path)
    if not len(cells) == len(subjects) == len(images):
        raise UserError(f"In {path}, some rows have no {column}, or no image.")
    return [*zip(images, subjects, strict=True)]


def _listing(path: Path, table: Table, config: DataConfig, known: Sequence[Target]) -> Listing:
    columns = _Columns(table)
    rows = table.rows
    weight = columns.named(config.example_weights, "example_weights")
    subject = columns.named(config.group_by, "group_by")
    slices = columns.named(config.slice_by, "slice_by")
    split = columns.named(config.split_column, "split_column")
    labels = columns.take(columns.headed({header_key(t.name) for t in known if len(known) > 1}))
    labels = labels or columns.named(config.label_column, "label_column")
    # With one class a row, data.ordered need not name its column.
    graded = [] if labels else columns.named(config.ordered, "ordered")
    (image,) = columns.named(config.image_column, "image_column") or columns.of_images()
    split = split or columns.of_splits(bool(labels or graded))
    may_be_one_hot = not (labels or graded)
    labels = labels or columns.of_labels(graded)

    are_tags = False
    said: list[Labels | None] = [None] * len(rows)
    if len(labels) > 1 or (
        len(known) > 1 and columns.titles(labels[:1]) in ([t.name] for t in known)
    ):
        if table.header is None:
            raise UserError("several targets need a header, which names them.")
        said = several_targets(table.header, rows, labels, may_be_one_hot)
    elif labels:
        said, are_tags = one_column(rows, labels[0], config.tag_separator, known)

    width = len(columns.header.cells) or max(
        image + 1, *(c + 1 for c in labels + split), min(len(row.cells) for row in rows)
    )
    for row in rows:
        if len(row.cells) > width:
            raise Fault(row, f"it has {len(row.cells)} cells, not {width}. Quote text with commas")
        if re.search("[\r\n]", row.cell(image)):
            raise Fault(
                row, "a path or label runs over several lines. Look for a lone quotation mark"
            )
        if not row.cell(image):
            raise Fault(row, "it names no image. Fill it in, or remove the row")
    subjects = label_names(set(columns.cells(subject[0]))) if subject else {}

    def example(row: Row, file: str, own: Labels | None) -> Example:
        side = row.cell(split[0]) if split else "train"
        if side.lower() not in SPLIT_NAMES and (side or own is not None):
            raise Fault(row, f"the split {side!r} is none of train, val and test")
        found = Example(file, own, SPLIT_NAMES.get(side.lower(), "train"))
        if subject:
            found = found._replace(subject=subjects[row.cell(subject[0])])
            if found.subject is None and own is not None:
                raise Fault(
                    row, f"{row.cell(image)!r} has no {config.group_by} ({row.cell(subject[0])!r})"
                )
        if weight and found.split == "train" and (own is not None or row.cell(weight[0])):
            cell = row.cell(weight[0])
            if not _WEIGHT.fullmatch(cell):
                raise Fault(row, f"its weight, {cell!r}, is not a plain number such as 0.5 or 1000")
            found = found._replace(weight=float(cell.replace(",", ".")))
        return found._replace(slice=", ".join(row.cell(c) or "(empty)" for c in slices) or None)

    files = found_files(path, config.images, columns.cells(image))
    examples = _merged(rows, image, [*map(example, rows, files, said)], are_tags, config)
    unused = [c for c in columns.left if c or columns.key(c) not in _ROW_NUMBERS[:2]]
    notes = [
        f"if several images show one {name}, add --config.data.group_by={name} to keep them on "
        "one side of the split."
        for name in columns.titles(unused)
        if _SUBJECT.fullmatch(header_key(name)) and not config.names_groups
    ]
    repeats = len(rows) - len(examples)
    if repeats:
        notes.append(
            f"merged with an earlier one of their image: {counted(repeats, 'row')} of {path}"
        )
    description = f"the {'tags' if are_tags else 'labels'} are in {path.name}"
    description += f", under {abbreviated(columns.titles(labels))}"
    description += f"; columns not used: {abbreviated(columns.titles(unused), 20)}" * bool(unused)
    return Listing(examples, description, notes, are_tags, is_table=True)


def _merged(
    rows: Sequence[Row], image: int, examples: Sequence[Example], are_tags: bool, config: DataConfig
) -> list[Example]:
    """One for each file. An image's tags may stand in several rows."""
    first: dict[str, tuple[int, Example]] = {}
    for row, example in zip(rows, examples, strict=True):
        line, earlier = first.get(example.path, (row.line, example))
        if earlier.labels is None or example.labels is None:
            first[example.path] = line, example if earlier.labels is None else earlier
            continue
        if are_tags:
            earlier = earlier._replace(labels={**earlier.labels, **example.labels})
            example = example._replace(labels=earlier.labels)
        first[example.path] = line, earlier
        titles = ("", "label", "split", config.group_by, config.slice_by, "weight", "")
        for title, old, new in zip(titles, earlier, example, strict=True):
            if old != new:
                advice = ". If each row gives one tag, add --config.data.tag_separator='|'"
                raise Fault(
                    row,
                    f"{row.cell(image)!r} has another {title} on line {line}"
                    + advice * (title == "label"),
                )
    return [example for _, example in first.values()]
