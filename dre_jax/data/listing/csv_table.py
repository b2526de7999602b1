"""Finding the table in a CSV file as spreadsheets and people save it."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dre_jax.data.decoding.formats import has_image_suffix
from dre_jax.data.targets import tidy
from dre_jax.errors import UserError

MOST_BYTES = 500_000_000
PATH_HEADERS = frozenset(
    {"path", "file", "image", "img", "filename", "filepath", "fname", "id", "photo", "picture"}
    | {prefix + word for prefix in ("image", "img") for word in ("path", "file", "name", "id")}
)
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_DELIMITERS = "\t;,|"
_SNIFFED_CHARACTERS = 1 << 16


class NoLabels(UserError):
    """The data gives no label at all, as before anyone has labelled it."""


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class Table(NamedTuple):
    header: Row | None
    rows: list[Row]


def header_key(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


def read_table(path: Path, keys: Collection[str] = PATH_HEADERS) -> Table:
    """The header, which has one of the ``keys``, if there is one; and the rows below it.

    Titles and empty rows are left out.
    """
    rows = read_rows(path, keys)
    first_image = next((i for i, row in enumerate(rows) if _names_an_image(row)), None)
    named = [i for i, row in enumerate(rows[:first_image]) if is_header(row, keys)]
    if named:
        start = named[-1] if first_image is not None else named[0]
    elif first_image is None:
        raise NoLabels(
            f"{path} has no rows of an image file and a label. Write a header such as path,label "
            "and under it rows such as cat/1.jpg,cat."
        )
    else:
        # Rows above that lack their label are still rows, and not titles.
        while first_image and _is_unlabelled(rows[first_image - 1]):
            first_image -= 1
        if not first_image or _filled(rows[first_image - 1]) < 2:
            return Table(None, rows[first_image:])
        start = first_image - 1
    header = rows[start]
    return Table(header, [row for row in rows[start + 1 :] if row.cells != header.cells])


def read_columns(
    path: Path, names: Sequence[str], needed: Sequence[str]
) -> list[tuple[int, list[str]]]:
    """Each row's line and its cells under these headers, for a table whose headers are fixed."""
    rows = read_rows(path, needed)
    for start, header in enumerate(rows):
        places = {header_key(cell): at for at, cell in reversed(list(enumerate(header.cells)))}
        if places.keys() >= set(needed):
            columns = [places.get(header_key(name), len(header.cells)) for name in names]
            below = rows_below(path, header, rows[start + 1 :])
            return [(row.line, list(map(row.cell, columns))) for row in below]
    raise UserError(f"{path} needs the columns {', '.join(needed)}, as dre-jax audit writes them.")


def read_rows(path: Path, keys: Collection[str]) -> list[Row]:
    """All that are neither empty nor remarks. ``keys`` help to find the delimiter."""
    text = _read_text(path)
    if path.suffix.lower() == ".jsonl":
        return _json_rows(path, text)

    def likelihood(delimiter: str) -> tuple[int, ...]:
        rows = list(_rows(text[:_SNIFFED_CHARACTERS], delimiter, keys))
        has_header = any(is_header(row, keys) for row in rows)
        counts = sum(_filled(row) > 1 for row in rows), sum(map(_is_unlabelled, rows))
        return sum(map(_names_an_image, rows)), has_header, *counts

    try:
        best = max(_DELIMITERS, key=likelihood)
        if not any(likelihood(best)[:2]) and _is_spaced(text, keys):
            best = " "
        return list(_rows(text, best, keys))
    except csv.Error as error:
        raise UserError(f"{path} is not a CSV that can be read: {error}.") from None


def rows_below(path: Path, header: Row, rows: list[Row]) -> list[Row]:
    wide = next((row for row in rows if len(row.cells) > len(header.cells)), None)
    if wide:
        raise UserError(f"{path}, line {wide.line}: it has more cells than the header.")
    return [row for row in rows if row.cells != header.cells]


def is_header(row: Row, keys: Collection[str]) -> bool:
    return _filled(row) > 1 and any(header_key(cell) in keys for cell in row.cells)


def _read_text(path: Path) -> str:
    import chardet

    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    if path.stat().st_size > MOST_BYTES:
        raise UserError(f"{path} is over the limit of {MOST_BYTES // 10**6} MB for a CSV.")
    content = path.read_bytes()
    found = chardet.detect(content, max_bytes=MOST_BYTES, include_encodings=_ENCODINGS)
    try:
        return content.decode(str(found["encoding"])).rstrip("\x1a\0")
    except (LookupError, UnicodeError):
        raise UserError(
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV UTF-8."
        ) from None


def _rows(text: str, delimiter: str, keys: Collection[str]) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    line = 1
    for record in reader:
        cells = [tidy(cell) for cell in record]
        while cells and not cells[-1]:
            cells.pop()
        if cells and not (
            cells[0].startswith(("#", "```")) and not any(map(has_image_suffix, cells))
        ):
            yield Row(line, cells)
        elif is_header(row := Row(line, cells), keys):  # As numpy.savetxt writes it.
            yield row
        line = reader.line_num + 1


def _is_spaced(text: str, keys: Collection[str]) -> bool:
    """Whether runs of spaces part the columns, and not the words of files' names."""
    rows = list(_rows(text[:_SNIFFED_CHARACTERS], " ", keys))
    return any(len(row.cells) > 1 and has_image_suffix(row.cells[0]) for row in rows)


def _json_rows(path: Path, text: str) -> list[Row]:
    """Of one object a line, under a header of all their keys."""
    records: dict[int, dict[str, object]] = {}
    for line, content in enumerate(text.split("\n"), 1):
        try:
            records |= {line: dict(json.loads(content).items())} if content.strip() else {}
        except (ValueError, AttributeError):
            raise UserError(f"{path}, line {line}: it is not a JSON object.") from None

    def cell(value: object) -> str:
        return "" if value is None else tidy(value) if isinstance(value, str) else json.dumps(value)

    names = list(dict.fromkeys(name for record in records.values() for name in record))
    rows = (Row(line, [cell(record.get(n)) for n in names]) for line, record in records.items())
    return [Row(0, names), *rows]


def _filled(row: Row) -> int:
    return sum(map(bool, row.cells))


def _names_an_image(row: Row) -> bool:
    return _filled(row) > 1 and any(map(has_image_suffix, row.cells))


def _is_unlabelled(row: Row) -> bool:
    return any(map(has_image_suffix, row.cells))


def frame_rows(frame: Any) -> list[Row]:
    """Of a DataFrame, as if it were saved."""
    return list(_rows(frame.to_csv(index=False), ",", PATH_HEADERS))
