"""labelled.csv: the decisions that were made in the labelling page, laid over their source.

A decision goes by its picture's content, so it follows the photo. A hidden journal beside the
file serves to undo, and to notice that a spreadsheet has saved an older copy over it.
"""

import collections
import functools
import glob
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dre_jax import migrations, terminal
from dre_jax.config.schema import DataConfig
from dre_jax.data.listing.csv_table import Row, header_key, read_rows
from dre_jax.data.listing.examples import Example, Listing, of_class
from dre_jax.data.targets import MARKS, SPLIT_NAMES, tidy
from dre_jax.errors import UserError, abbreviated, counted
from dre_jax.files import content_of, read_json_lines

DECISIONS = "labelled.csv"
COLUMNS = ("image", "label", "decided", "drawn", "reviewed", "source_label", "content", "step")
SEPARATOR = "|"
NO_LABEL = "(none)"
# In the column decided. A guess in a grid is accepted if it is ticked, and else rejected.
CHOSEN = "chosen"
ACCEPTED = "accepted"
REJECTED = "rejected"
SKIPPED = "skipped"
DROPPED = "dropped"
COPIED = "copied"  # A label that counts only where the source gives none.
# In the column drawn. It is empty for a photo that came with a label.
RANDOM = "random"
PICKED = "picked"

_NEW_NAME = "A new name may be a mere place, so the decision counts. The page can change it."

Record = dict[str, str]


def source_and_decisions(path: Path) -> tuple[Path, Path]:
    """Of a folder, a table, or the decisions on either."""
    if path.is_dir():
        return path, path / DECISIONS
    if not holds_decisions(path):
        return path, path.with_name(f"{path.stem}.{DECISIONS}")
    tables = path.parent.glob(glob.escape(path.name.removesuffix(DECISIONS)) + "*")
    own = (table for table in tables if f"{table.stem}.{DECISIONS}" == path.name)
    return next(own, path.parent), path


def holds_decisions(path: Path) -> bool:
    """A table of the user's own may have such a name too."""
    return path.name.endswith(DECISIONS) and bool(journal_of(path).exists() or read_decisions(path))


def read_decisions(path: Path) -> list[Record]:
    """Nothing if there is no such file, or if a table of the user's own has that name."""
    if not path.is_file():
        return []
    rows = read_rows(path, ["decided"])
    start = next(
        (at for at, row in enumerate(rows) if set(COLUMNS[:4]) <= set(map(header_key, row.cells))),
        None,
    )
    if start is None:
        if journal_of(path).exists():
            raise UserError(f"{path} needs the columns {', '.join(COLUMNS)}. Mend or move it.")
        return []
    header = map(rows[start].cell, range(max(len(row.cells) for row in rows)))
    names = [
        header_key(cell).replace("sourcel", "source_l")
        if header_key(cell) in map(header_key, COLUMNS)
        else cell
        for cell in header
    ]
    names = [
        name if name and name not in names[:at] else f"column {at + 1}"
        for at, name in enumerate(names)
    ]
    records = [_record(names, row) for row in rows[start + 1 :] if row.cells != rows[start].cells]
    last = last_step(records)
    newer = [entry for entry in read_journal(path) if entry["step"] > last]
    if newer:
        terminal.say(
            f"Note: {path} lacks the last {counted(len(newer), 'decision')} of the page, which "
            "still count. To take one back, undo it there, or empty its label."
        )
    return functools.reduce(replayed, newer, records)


def last_step(records: Iterable[Record]) -> int:
    steps = (record["step"].partition(".")[0] for record in records)
    return max(map(int, filter(str.isdecimal, steps)), default=0)


def is_fair(record: Record) -> bool:
    """Whether the photo may test and calibrate. Picked ones are harder, and guesses easier."""
    return record.get("drawn", "") in ("", RANDOM) and record.get("decided") != ACCEPTED


def journal_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.journal")


def read_journal(path: Path) -> list[dict[str, Any]]:
    """For each step of the page: its number, and pairs of a row before and after."""
    return read_json_lines(journal_of(path))


def replayed(records: list[Record], entry: Mapping[str, Any]) -> list[Record]:
    """With a step's changes, but for rows that someone has edited since."""
    rows = {(record["image"], record["content"]): record for record in records}
    for before, after in entry["changes"]:
        keys = [(before["image"], before["content"]), (before["image"], "")]
        old = next((rows.pop(key) for key in keys if key in rows), before)
        is_edited = (old["label"], old["decided"]) != (before["label"], before["decided"])
        new = old if is_edited else old | {name: after[name] for name in COLUMNS}
        rows[new["image"], new["content"]] = new
    return list(rows.values())


def matched(paths: Sequence[str], records: Sequence[Record], folder: Path) -> dict[str, Record]:
    """Each photo's record: its own, or else that of the same picture under another path."""
    by_path = {
        (os.path.normpath(folder / each["image"]), each["content"]): each for each in records
    }
    sizes = {record["content"].partition("-")[0] for record in records}
    contents = {path: content_of(path, sizes) for path in paths}
    found = {
        path: record
        for path, content in contents.items()
        if (
            record := by_path.get((os.path.normpath(path), content))
            or by_path.get((os.path.normpath(path), ""))
        )
    }
    taken = set(map(id, found.values()))
    # A row that was typed in has no content, and is known by its file's name if that is unique.
    names = collections.Counter(map(os.path.basename, paths))
    moved = collections.defaultdict(list)
    for record in (record for record in records if id(record) not in taken):
        moved[record["content"] or os.path.basename(record["image"])].append(record)
    labelled = {
        each["content"]: each for each in records if each["content"] and each["decided"] != DROPPED
    }
    for path in (path for path in paths if path not in found):
        name = os.path.basename(path)
        waiting = moved[contents[path]] or (names[name] == 1 and moved[name])
        if waiting:
            found[path] = waiting.pop()
        elif contents[path] in labelled:  # A copy. It gets a row of its own once it is decided.
            found[path] = labelled[contents[path]] | {"image": ""}
    return found


def source_labels(listing: Listing, records: Sequence[Record]) -> dict[str, str]:
    """Each photo's label by the source alone, as the column label would hold it."""
    classes = listing.classes()
    is_unused = len(classes) == 1 and not classes & {record["label"] for record in records}
    if is_unused and not listing.is_table:  # One folder, which merely holds the photos.
        return {example.path: "" for example in listing.examples}
    return {example.path: _as_text(example) for example in listing.examples}


class Overlay(NamedTuple):
    """What decides between a record and its source."""

    given: dict[str, str]  # From `source_labels`.
    classes: set[str]  # Those that the source still has.
    known: set[str]  # Those that the records mention.
    shown: dict[str, list[str]]  # Those that the page showed, by step.

    @classmethod
    def of(cls, listing: Listing, records: Sequence[Record], journal: Iterable[Any]) -> "Overlay":
        given = source_labels(listing, records)
        known = {record[name] for record in records for name in ("label", "source_label")}
        classes = set(given.values()) - {""}
        shown = {str(entry["step"]): entry["classes_before"] for entry in journal}
        # What is typed into a table is a label. A new folder may be a mere place.
        return cls(given, classes | {""} if listing.is_table else classes, known, shown)

    def is_corrected(self, path: str, record: Record) -> bool:
        """Whether the source has changed its label since. A renamed class is no correction."""
        now = self.given[path]
        if record["decided"] == COPIED or not now:
            return bool(now)
        then = record["source_label"]
        if not record["content"] or now == then:
            return False
        was_a_class = now in self.known or now in self.shown.get(record["step"], ())
        return was_a_class or then in self.classes or then == record["label"]

    def label(self, path: str, record: Record | None) -> str:
        if record and record["decided"] == DROPPED:
            return ""
        if record and record["label"] and not self.is_corrected(path, record):
            return record["label"]
        return self.given[path]


def overlaid(
    listing: Listing, records: Sequence[Record], path: Path, config: DataConfig
) -> Listing:
    """With the labels and roles of the page. All else of an example stays."""
    found = matched([example.path for example in listing.examples], records, path.parent)
    overlay = Overlay.of(listing, records, read_journal(path))
    texts = [overlay.label(example.path, found.get(example.path)) for example in listing.examples]
    are_tags = (
        listing.are_tags
        or has_several(texts)
        or any(len(e.labels or ()) > 1 for e in listing.examples)
    )
    is_split = any(example.split != "train" for example in listing.examples)

    def decided(example: Example, text: str) -> Example:
        labels = dict.fromkeys(labels_in(text), "1") if are_tags and text else of_class(text)
        record = found.get(example.path, {})
        return example._replace(
            labels=labels,
            is_picked=not is_fair(record),
            # The file's own columns serve where the source has none.
            split=example.split
            if is_split
            else SPLIT_NAMES.get(record.get("split", "").lower(), "train"),
            subject=example.subject or record.get(config.group_by or ""),
            slice=example.slice or record.get(config.slice_by or ""),
        )

    notes = list(listing.notes)
    clashes = collections.defaultdict(list)
    for photo, record in found.items():
        is_decided = record["label"] and record["content"] and record["decided"] != COPIED
        if is_decided and overlay.given[photo] not in ("", record["label"], record["source_label"]):
            clashes[overlay.is_corrected(photo, record)].append(record["image"])
    for is_corrected, names in clashes.items():
        notes.append(
            f"the source has changed its label since {abbreviated(names, 3)} was decided. "
            + ("The source's counts." if is_corrected else _NEW_NAME)
        )
    used = set(map(id, found.values()))
    lost = [record["image"] for record in records if id(record) not in used and record["label"]]
    if lost:
        notes.append(
            f"{path.name} keeps decisions on photos that are gone or changed: "
            f"{abbreviated(lost, 3)}."
        )
    description = "; ".join(
        filter(
            None,
            [listing.description * any(overlay.given.values()), f"decisions are in {path.name}"],
        )
    )
    return Listing([*map(decided, listing.examples, texts)], description, notes, are_tags)


def labels_in(text: str) -> list[str]:
    names = map(tidy, text.split(SEPARATOR))
    return [name for name in names if name not in ("", NO_LABEL)]


def has_several(texts: Iterable[str]) -> bool:
    return any(SEPARATOR in text or text == NO_LABEL for text in texts)


def _as_text(example: Example) -> str:
    if example.labels is None:
        return ""
    marks = {example.label: "1"} if example.label else example.labels
    if any((value or "").lower() not in MARKS for value in marks.values()):
        raise UserError(
            "The page takes classes or yes-or-no labels, and no grades or unknown cells."
        )
    names = sorted(name for name, value in marks.items() if MARKS[str(value).lower()])
    for name in names:
        if has_several([name]):
            raise UserError(f"{DECISIONS} would read the class {name!r} as a list. Rename it.")
    return SEPARATOR.join(names) or NO_LABEL


def _record(names: Sequence[str], row: Row) -> Record:
    # Without the apostrophe that keeps a spreadsheet from running a cell.
    cells = {name: re.sub(r"^'(?=[=+\-@])", "", row.cell(at)) for at, name in enumerate(names)}
    record = dict.fromkeys(COLUMNS, "") | cells
    record |= {name: record[name].lower() for name in ("decided", "drawn")}
    if record["label"] and record["decided"] in ("", SKIPPED, REJECTED):  # It was typed in.
        record["decided"] = CHOSEN
    return migrations.decision(record)
