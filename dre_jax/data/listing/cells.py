"""What a table's cells say of their images: a class, tags, or a value of each of several targets.

What has one meaning is read. What could mean two tasks is refused, with the flag for each.
"""

import ast
import collections
import contextlib
import json
import re
from collections.abc import Iterable, Sequence

from dre_jax.data.listing.csv_table import Row
from dre_jax.data.listing.examples import Labels, of_class
from dre_jax.data.targets import MARKS, Target, tidy
from dre_jax.errors import UserError, abbreviated

AS_WRITTEN = "off"  # As data.tag_separator: each cell is one class, whatever it looks like.
_MISSING = re.compile(r"|nan|null|<na>|n/?a|[-–—?]|#(n/a|\w+[!?]|div/0!)", re.IGNORECASE)
_NUMBER = re.compile(r"-?\d+([.,]00?|(\.[0-9]+)?[eE][+-][0-9]{1,2})?")
_CODE = re.compile(r"[A-Z]{2}")
# As Python, NumPy, R and PostgreSQL print lists.
_LIST = re.compile(r"(?:array\(|c)?[\[({](.*?)[\])}](?:, *dtype=.*\))?|set\(()\)", re.DOTALL)
# As pandas and R name the bins of a number.
_INTERVAL = re.compile(r"\[[^][(),]+,[^][(),]+\)|\([^][(),]+,[^][(),]+\]")
_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^,'"\s][^,]*)""")
_VECTOR = re.compile(r"[\[(]? *([01](\.0?)?[,;| ]+)+[01](\.0?)? *[\])]?")
_SEPARATORS = "|;,#+/& "
_MOSTLY_ONE_HOT = 0.95


class Fault(UserError):
    """Of one row."""

    def __init__(self, row: Row, cause: str) -> None:
        super().__init__(f"line {row.line}: {cause}.")


def label_names(cells: set[str]) -> dict[str, str | None]:
    """Each cell's value, or None if it is missing. pandas writes the label 1 as 1.0."""
    present = {cell for cell in cells if not _MISSING.fullmatch(cell)}
    # Among codes such as EU and AS, NA is one too. Elsewhere it is R's empty cell.
    if 2 * sum(bool(_CODE.fullmatch(cell)) for cell in present) > len(present):
        present |= cells & {"NA"}
    if "+" in present:
        present |= cells & {"-"}
    names: dict[str, str | None] = {cell: cell if cell in present else None for cell in cells}
    if all(map(_NUMBER.fullmatch, present)):
        for cell in present:
            value = float(cell.replace(",", "."))
            if not (cell.isascii() and cell.isdecimal()) and value.is_integer():
                names[cell] = str(int(value))
    return names


def values_of_column(rows: Sequence[Row], cells: Sequence[str]) -> list[str | None]:
    names = label_names(set(cells))
    for row, cell in zip(rows, cells, strict=True):
        if names[cell] is None and cell.startswith("#"):
            raise Fault(
                row, f"it has no label, but a spreadsheet's error ({cell!r}). Mend it, or empty it"
            )
        if "\n" in cell or "\r" in cell:
            raise Fault(
                row, "a path or label runs over several lines. Look for a lone quotation mark"
            )
    return [names[cell] for cell in cells]


def holds_marks(cells: Sequence[str]) -> bool:
    """Whether a column is meant as yes or no, even if a few cells say something else."""
    values = [value.lower() for value in map(label_names(set(cells)).get, cells) if value]
    others = [value for value in values if value not in {*MARKS, "-1"}]
    are_slips = 5 * len(others) < len(values) and not all(map(str.isdecimal, others))
    return not others or are_slips or set(values) <= {"x", "y", "n", "t", "f"}


def several_targets(
    header: Row, rows: Sequence[Row], columns: Sequence[int], may_be_one_hot: bool
) -> list[Labels | None]:
    """From a column for each."""
    values = {header.cell(column): _target_values(header, rows, column) for column in columns}
    if len(values) < len(columns):
        raise UserError("two columns of labels have the same header. Rename or remove one.")
    labels = [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]
    classes = _one_hot_classes(rows, labels) if may_be_one_hot else None
    return classes or [each if any(each.values()) else None for each in labels]


def one_column(
    rows: Sequence[Row], column: int, separator: str | None, known: Sequence[Target]
) -> tuple[list[Labels | None], bool]:
    """Each row's class, or its tags; and whether they are tags. ``known`` are a model's targets."""
    cells = [row.cell(column) for row in rows]
    if separator == AS_WRITTEN or any(map(_INTERVAL.fullmatch, set(cells))):
        return [*map(of_class, values_of_column(rows, cells))], False
    distinct = set(cells) - {""}
    if (
        not separator
        and len(distinct) > 1
        and all(map(_VECTOR.fullmatch, distinct))
        and any(len(cell) > 3 or cell in ("1,1", "0,1") for cell in distinct)
        and not all(map(_NUMBER.fullmatch, distinct))
    ):
        raise _two_tasks(distinct, "yes or no for several labels. Give each a column with a header")
    lists = {cell: _listed(cell) for cell in distinct}
    are_lists = any(len(each) > 1 for each in lists.values())
    unwrapped = [lists[cell][0] if len(lists.get(cell, ())) == 1 else cell for cell in cells]
    values = values_of_column(
        rows, [" ".join(cell.split()) if are_lists else cell for cell in unwrapped]
    )
    names = {value for value in values if value and lists.get(value) != []}
    if not (separator or are_lists):
        separator = _separator(names, "" in cells, known)
        if not separator:
            return [of_class(value if value in names else None) for value in values], False

    def tags(cell: str, value: str | None) -> Labels | None:
        if value is None:  # Only an empty cell says that there are none.
            return None if cell else {}
        parts = (
            lists[cell]
            if lists[cell] != [cell] or not separator
            else value.split(separator.replace("space", " "))
        )
        return {tidy(part): "1" for part in parts if tidy(part)}

    return [*map(tags, cells, values)], True


def _target_values(header: Row, rows: Sequence[Row], column: int) -> list[str | None]:
    cells = [row.cell(column) for row in rows]
    values = values_of_column(rows, cells)
    if not holds_marks(cells):
        return values
    name = header.cell(column)
    if set(values) - {None} == {"-1", "1"}:
        raise UserError(
            f"{name} holds -1 and 1, and -1 may be no or unknown. Write 0 for no, and nothing for "
            "unknown."
        )
    for row, value in zip(rows, values, strict=True):
        if value and value.lower() not in {*MARKS, "-1"}:
            raise Fault(
                row, f"{name} is yes or no, but here it is {value!r}. Write 1, 0 or nothing"
            )
    return [None if value == "-1" else value for value in values]


def _one_hot_classes(rows: Sequence[Row], labels: Sequence[Labels]) -> list[Labels | None] | None:
    """The one marked column of each row, or None if the columns are labels of their own."""
    marked = [
        [name for name, value in each.items() if value and MARKS[value.lower()]] for each in labels
    ]
    # With no mark and a blank, the class is unknown.
    odd = [
        at
        for at, names in enumerate(marked)
        if len(names) > 1 or (not names and all(labels[at].values()))
    ]
    if len(odd) > max(1, (1 - _MOSTLY_ONE_HOT) * len(rows)):
        return None
    if odd:
        raise Fault(
            rows[odd[0]],
            "nearly all rows mark one class, and this row marks "
            f"{abbreviated(marked[odd[0]]) or 'none'}. If an image may have any number of labels, "
            f"add --config.data.label_column={','.join(labels[0])}",
        )
    return [of_class(names[0]) if names else None for names in marked]


def _listed(cell: str) -> list[str]:
    """Labelling tools and pandas write lists: ``['a']``, or ``{"choices": ["a", "b"]}``."""

    def names(value: object) -> list[str]:
        if isinstance(value, dict):
            inner = [
                v for k, v in value.items() if re.search("choices|labels?$|taxonomy|value", str(k))
            ]
            return names(inner) if inner else [cell]
        return (
            [n for item in value for n in names(item)] if isinstance(value, list) else [str(value)]
        )

    match = _LIST.fullmatch(cell)
    if not match or (cell[0] == "(" and not re.match(r"\((['\"]|\)$)", cell)):
        return [cell]
    for parse in (json.loads, ast.literal_eval) if "{" in cell and ":" in cell else ():
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return list(dict.fromkeys(map(tidy, names(parse(cell)))))
    with contextlib.suppress(ValueError, RecursionError):
        return list(dict.fromkeys(map(tidy, names(json.loads(cell)))))
    inside = (
        re.sub(r"(?<=\d) +(?=\d)", ",", match[1])
        if re.fullmatch(r"[\d ]+", match[1] or "")
        else match[1] or ""
    )
    return list(dict.fromkeys(tidy("".join(item)) for item in _ITEM.findall(inside)))


def _separator(names: set[str], has_empty_cells: bool, known: Sequence[Target]) -> str | None:
    """What parts the tags in these cells. None if they are classes."""
    if len(known) == 1:
        return None
    for mark in _SEPARATORS:
        parts = {name: set(map(tidy, name.split(mark))) - {""} for name in names}
        counts = collections.Counter(part for each in parts.values() for part in each)
        joined = [name for name in sorted(names) if len(parts[name]) > 1]
        if known and counts.keys() <= {target.name for target in known}:
            return mark
        are_made_of_others = any(parts[name] <= names for name in joined)
        if are_made_of_others and has_empty_cells and mark != " ":
            return mark
        is_reused = any(
            counts[part] > 1 and (mark in "|;" or (part in names and mark != " "))
            for name in joined
            for part in parts[name]
        )
        is_uneven = joined and len({len(each) for each in parts.values()}) > 1
        if are_made_of_others or is_reused or (is_uneven and len(counts) < len(names)):
            flag = f"--config.data.tag_separator='{mark.replace(' ', 'space')}'"
            raise _two_tasks(joined, f"several tags for one image. For that, add {flag}")
    if names == {"-1", "0", "1"}:
        raise _two_tasks(["-1"], "a label that is unknown. For that, empty those cells")
    return None


def _two_tasks(cells: Iterable[str], other_reading: str) -> UserError:
    return UserError(
        f"cells such as {abbreviated(map(repr, sorted(cells)[:2]))} may be {other_reading}. For a "
        f"class of each as it is written, add --config.data.tag_separator={AS_WRITTEN}."
    )
