"""The page's photos with their labels and roles, and the one place that writes labelled.csv."""

import collections
import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import filelock

from dre_jax import terminal
from dre_jax.config.schema import DataConfig
from dre_jax.data.cache import cache_dir, key_of, writable
from dre_jax.data.decoding.files import stamp
from dre_jax.data.listing.decisions import (
    COLUMNS,
    COPIED,
    DROPPED,
    Overlay,
    Record,
    is_fair,
    journal_of,
    labels_in,
    last_step,
    matched,
    read_decisions,
    read_journal,
    replayed,
    source_and_decisions,
)
from dre_jax.data.listing.layout import list_source
from dre_jax.data.targets import class_order
from dre_jax.errors import UserError
from dre_jax.files import append_json_line, content_of, write_csv


class Conflict(UserError):
    """The photo was decided elsewhere, since the page showed it."""


class Decisions:
    """It reads the files again whenever someone else has changed them."""

    def __init__(self, source: Path, config: DataConfig) -> None:
        if not source.exists():
            raise UserError(f"There is no folder or table {source}.")
        self.source, self.path = source_and_decisions(source.resolve())
        self.paths: list[str] = []
        self._records: list[Record] = []
        self._config = config
        self._stamps: object = None
        locks = writable(cache_dir()) / "locks"
        locks.mkdir(parents=True, exist_ok=True)
        self._lock = filelock.FileLock(locks / f"{key_of(str(self.path)):016x}")
        with self.current():
            self._copies = _copies(self.paths)

    @contextlib.contextmanager
    def current(self) -> Iterator[bool]:
        """Holds the file, and tells whether it or the source has changed."""
        with self._lock:
            has_changed = self._now() != self._stamps
            if has_changed:
                self._read()
            yield has_changed

    def name(self, path: str) -> str:
        return Path(path.removeprefix(f"{self.path.parent}{os.sep}")).as_posix()

    def of(self, path: str) -> Record:
        return self._found.get(path) or dict.fromkeys(COLUMNS, "")

    def is_fair(self, path: str) -> bool:
        return is_fair(self.of(path))

    @property
    def classes(self) -> list[str]:
        """Every class that there has been, each in the place that gives it its key."""
        earlier = self._journal[-1]["classes"] if self._journal else []
        now = class_order(name for text in set(self.labels.values()) for name in labels_in(text))
        return list(dict.fromkeys([*earlier, *now]))

    @property
    def last_step(self) -> int | None:
        """The latest that can be undone."""
        undone = {entry["undoes"] for entry in self._journal}
        steps = (
            e["step"]
            for e in reversed(self._journal)
            if not e["undoes"] and e["step"] not in undone
        )
        return next(steps, None)

    def write(
        self, changes: Mapping[str, Record], classes: Sequence[str] = (), undoes: int | None = None
    ) -> int:
        """Set those cells of each photo's row, and give the step's number.

        Nothing changes if the file cannot be written, as while a spreadsheet holds it.
        """
        step = 1 + max(last_step(self._records), self._journal[-1]["step"] if self._journal else 0)
        pairs = [self._pair(path, cells | {"step": str(step)}) for path, cells in changes.items()]
        entry = {
            "step": step,
            "undoes": undoes,
            "classes": classes or self.classes,
            "classes_before": self.classes,
            "changes": pairs,
        }
        records = replayed(self._records, entry)
        header = list(dict.fromkeys(itertools.chain(COLUMNS, *records)))
        write_csv(
            self.path, [header, *([record.get(name, "") for name in header] for record in records)]
        )
        if not self._journal:
            journal_of(self.path).unlink(missing_ok=True)
        append_json_line(journal_of(self.path), entry)
        self._journal.append(entry)
        self._records = records
        self._stamps = self._now()
        for path, (_, after) in zip(changes, pairs, strict=True):
            copies = [each for each in self._copies.get(path, ()) if not self.of(each)["image"]]
            self._found |= matched([path, *copies], [after], self.path.parent) | {path: after}
            self._overlay.known.update((after["label"], after["source_label"]))
            self._relabel([path, *copies])
        return step

    def undo(self, step: int) -> list[str]:
        """Gives the photos' paths. Their roles stay."""
        entry = next((each for each in self._journal if each["step"] == step), None)
        places = {
            (record["image"], record["content"]): path for path, record in self._found.items()
        }
        changes = {}
        for before, after in entry["changes"] if entry else ():
            path = places.get((after["image"], after["content"]))
            path = path or next(
                (p for (_, content), p in places.items() if content == after["content"]), ""
            )
            if any(self.of(path)[name] != after[name] for name in ("label", "decided", "content")):
                raise Conflict(
                    f"{after['image']} has been changed since, so that cannot be undone."
                )
            changes[path] = {
                name: before[name] for name in ("label", "decided", "reviewed", "source_label")
            }
        if not entry or any(each["undoes"] == step for each in self._journal):
            raise Conflict("That has been undone already.")
        self.write(changes, entry["classes_before"], step)
        return list(changes)

    def _pair(self, path: str, cells: Record) -> tuple[Record, Record]:
        own = {"image": self.name(path), "content": content_of(path)}
        before = self.of(path) if self.of(path)["image"] else self.of(path) | own
        is_outdated = (
            before["label"]
            and before["decided"] != DROPPED
            and self._overlay.is_corrected(path, before)
        )
        after = before | ({"label": "", "decided": ""} if is_outdated else {})
        return before, after | own | {"source_label": self._overlay.given[path]} | cells

    def _now(self) -> object:
        return stamp(str(self.path)), self.source.is_file() and stamp(str(self.source))

    def _read(self) -> None:
        stamps = self._now()
        with terminal.silenced():
            listing = list_source(self.source, self._config)
        self.paths = self.paths or [example.path for example in listing.examples]
        records = read_decisions(self.path)
        if self.path.exists() and not records and not journal_of(self.path).exists():
            raise UserError(f"{self.path} needs the columns {', '.join(COLUMNS)}. Mend or move it.")
        self._journal = read_journal(self.path) if self.path.exists() else []
        self._overlay = Overlay.of(listing, records, self._journal)
        self._overlay.given.update(
            (path, "") for path in self.paths if path not in self._overlay.given
        )
        self._found = matched(self.paths, records, self.path.parent)
        for path, record in self._found.items():
            if not record["content"]:  # From the next step on, it follows its photo too.
                record |= {"content": content_of(path), "source_label": self._overlay.given[path]}
        self._records = [each for each in records if not _is_needless(each)]
        self.labels: dict[str, str] = {}
        self._relabel(self.paths)
        self._stamps = stamps

    def _relabel(self, paths: Iterable[str]) -> None:
        self.labels |= {path: self._overlay.label(path, self._found.get(path)) for path in paths}


def _copies(paths: Sequence[str]) -> dict[str, list[str]]:
    """The files that have each one's content. Only those that share their size are read."""
    sizes = {path: stamp(path)[1:2] for path in paths}
    counts = collections.Counter(sizes.values())
    by_content = collections.defaultdict(list)
    for path in (path for path in paths if counts[sizes[path]] > 1):
        by_content[content_of(path)].append(path)
    return {path: alike for alike in by_content.values() for path in alike}


def _is_needless(record: Record) -> bool:
    """Whether it only repeats the source."""
    others = (cell for name, cell in record.items() if name == "reviewed" or name not in COLUMNS)
    return bool(record["decided"] == COPIED and record["source_label"] and not any(others))
