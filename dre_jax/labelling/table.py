"""The decisions' one CSV. It is read again whenever someone else has changed it."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import filelock

from dre_jax import terminal
from dre_jax.config.schema import DataConfig
from dre_jax.data.decoding.files import stamp
from dre_jax.data.listing import labelled
from dre_jax.data.listing.csv_columns import NoLabels
from dre_jax.data.listing.csv_files import list_csv, listed_images
from dre_jax.data.listing.csv_table import PATH_HEADERS, read_rows, read_table
from dre_jax.data.listing.folders import image_files
from dre_jax.data.listing.layout import list_images
from dre_jax.data.targets import MARKS
from dre_jax.errors import UserError
from dre_jax.report.prediction_rows import write_csv

Record = dict[str, str]


class Decisions:
    """``records`` has one for each image that the file names, by its absolute path."""

    def __init__(self, source: Path, config: DataConfig) -> None:
        if not source.exists():
            raise UserError(f"There is no folder or table {source}.")
        source = source.resolve()
        self.path = source / labelled.NAME if source.is_dir() else labelled.table_for(source)
        self.records: dict[str, Record] = {}
        self._stamp: object = None
        self._lock = filelock.FileLock(self.path.with_name(f".{self.path.name}.lock"))
        with self.current():
            found = list(image_files(source)) if source.is_dir() else listed_images(source)
            self.paths = list(dict.fromkeys(map(os.path.normpath, found)))
            is_new = any(path not in self.records for path in self.paths) and source != self.path
            given = _given(source, config) if is_new else {}
            if added := {p: r for p, r in given.items() if not self.of(p)["decided"]}:
                self.write({path: self.of(path) | record for path, record in added.items()})

    def of(self, path: str) -> Record:
        return self.records.get(path) or dict.fromkeys(labelled.COLUMNS, "")

    @contextlib.contextmanager
    def current(self) -> Iterator[bool]:
        """Holds the file, and tells whether it has changed."""
        with self._lock:
            has_changed = stamp(str(self.path)) != self._stamp
            if has_changed and self.path.exists():
                self.records = self._read()
            self._stamp = stamp(str(self.path))
            yield has_changed

    def write(self, changed: Mapping[str, Record]) -> None:
        """Nothing changes if the file cannot be written, as while a spreadsheet holds it."""
        records = self.records | dict(changed)
        header = list(dict.fromkeys([*labelled.COLUMNS, *(n for r in records.values() for n in r)]))
        start = f"{self.path.parent}{os.sep}"
        rows = (
            [Path(path.removeprefix(start)).as_posix(), *(record.get(n, "") for n in header[1:])]
            for path, record in records.items()
            if any(record.get(name) for name in header[1:])
        )
        write_csv(self.path, [header, *rows])
        self.records, self._stamp = records, stamp(str(self.path))

    def _read(self) -> dict[str, Record]:
        if not labelled.is_labelled_table(table := read_table(self.path)):
            raise UserError(
                f"{self.path} needs the columns {', '.join(labelled.COLUMNS)}. Mend or move it."
            )
        records = {}
        for record in labelled.records(table):
            record = (
                {"reviewed": ""} | record | {n: record[n].lower() for n in ("decided", "drawn")}
            )
            if record["label"] and record["decided"] in ("", labelled.SKIPPED):  # Typed in.
                record["decided"] = labelled.CHOSEN
            records[os.path.normpath(self.path.parent / record["image"])] = record
        return records


def _given(source: Path, config: DataConfig) -> dict[str, Record]:
    """The labels that the data has already, with their splits, groups and slices."""
    try:
        with terminal.silenced():
            splits = (
                list_images(source, config, with_decisions=False)
                if source.is_dir()
                else list_csv(source, config)
            )
    except UserError as error:
        if not (source.is_dir() or isinstance(error, NoLabels) or _is_plain_list(source)):
            raise
        return {}
    classes = {label for files in splits.values() for label in files.labels}
    if source.is_dir() and len(classes) < 2:  # A folder that merely holds the photos.
        return {}
    records = {}
    for split, files in splits.items():
        for path, label in zip(files.paths, files.labels, strict=True):
            record = {
                "label": _tags(files.targets[path]) if files.targets else label,
                "decided": labelled.GIVEN,
            }
            record |= {"split": split} if len(splits) > 1 else {}
            for column, values in (
                (config.group_by, files.subjects),
                (config.slice_by, files.slices),
            ):
                record |= {column: values[path]} if column and values else {}
            records[os.path.normpath(path)] = record
    return records


def _is_plain_list(table: Path) -> bool:
    return sum(len(row.cells) > 1 for row in read_rows(table, PATH_HEADERS)) <= 1


def _tags(targets: Mapping[str, str | None]) -> str:
    if any((value or "").lower() not in MARKS for value in targets.values()):
        raise UserError(
            "The page takes classes or yes-or-no labels, and no grades or unknown cells."
        )
    names = [name for name, value in targets.items() if MARKS[str(value).lower()]]
    return labelled.SEPARATOR.join(names) or labelled.NO_LABEL
