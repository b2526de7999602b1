"""`data.corrections`: audits' CSV files, given back to leave out or relabel images."""

import collections
import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np

from dre_jax import terminal
from dre_jax.data.dataset import Dataset, Split
from dre_jax.data.findings import ISSUES
from dre_jax.data.listing.csv_table import read_columns
from dre_jax.data.targets import rule_names, tidy
from dre_jax.errors import UserError, counted, unknown_name
from dre_jax.files import content_of

DROP = "drop"
RELABEL = "relabel"
_ACTIONS = ("keep", DROP, RELABEL)
_DROPPED = -2  # Beside the label that is unknown.
# By an image's row and issue: its new label, if any, and the file that says so.
_Decided = dict[tuple[int, str], tuple[int | None, str]]


class Line(NamedTuple):
    """Of audit.csv."""

    input: str
    label: str
    issue: str
    other: str
    score: str
    split: str
    action: str
    other_probability: str
    audited_label: str  # The label as the audit wrote it, which shows if another was typed in.
    content: str

    @property
    def is_retyped(self) -> bool:
        return self.audited_label not in ("", self.label)


def read_lines(paths: str | Sequence[str] | None) -> Iterator[tuple[str, int, Line]]:
    """With the file and the line's number."""
    for path in [paths] if isinstance(paths, str) else paths or ():
        for number, cells in read_columns(Path(path), Line._fields, ("input", "action", "other")):
            line = Line._make(cells)
            content = line.content or content_of(line.input)
            yield path, number, line._replace(action=line.action.lower(), content=content)


def corrected(dataset: Dataset, paths: str | Sequence[str]) -> Dataset:
    """Decisions add up. Where two files differ on an image's issue, the later one counts."""
    images = _Images(dataset.examples["input"].tolist())
    lines = list(read_lines(paths))
    columns = []
    for given, names in zip(dataset.label_columns, rule_names(dataset.targets), strict=True):
        others = set(dataset.logit_names) - set(names)
        own = [
            e for e in lines if e[2].action == DROP or others.isdisjoint((e[2].label, e[2].other))
        ]
        columns.append(_corrected_labels(given, names, images, own))
    parts = dataset.by_split(np.stack(columns, axis=1))
    return dataset.changed(lambda name, split: _changed(name, split, parts[name]))


def _corrected_labels(
    labels: np.ndarray,
    names: tuple[str, ...],
    images: "_Images",
    lines: Sequence[tuple[str, int, Line]],
) -> np.ndarray:
    decided = _Decided()
    lost = collections.Counter[str]()
    applied = set()
    for path, number, line in lines:
        if not (line.input or line.action):
            continue
        try:
            label = _new_label(line, names)
            rows = images.rows(line)
            for row in rows if line.action or line.is_retyped else ():
                _decide(decided, (row, line.issue), label, path)
        except UserError as error:
            raise UserError(f"{path}, line {number}: {error}") from None
        if rows:
            applied.add(path)
        elif label is not None:
            lost[path] += 1
        if rows and label is None and not line.audited_label and line.label in names:
            _note_other_label(f"{path}, line {number}", line, names[labels[rows[0]]])
    for path, count in lost.items():
        if path not in applied:
            raise UserError(f"{path} is for other data: this has none of the images in it.")
        terminal.say(f"Note: the images of {counted(count, 'line')} of {path} are no longer there.")

    labels = labels.copy()
    # Two copies under two labels are both set to drop. Relabelling one settles that.
    relabelled = {row for (row, _), (label, _) in decided.items() if label not in (None, _DROPPED)}
    for (row, issue), (label, _) in decided.items():
        if issue == "conflicting_labels" and label == _DROPPED and row in relabelled:
            continue
        if label is not None and labels[row] != _DROPPED:
            labels[row] = label
    return labels


def _new_label(line: Line, class_names: tuple[str, ...]) -> int | None:
    if line.action and line.action not in _ACTIONS:
        raise unknown_name("action", line.action, _ACTIONS)
    # The audit itself set this drop, so a class that was typed in is the later word.
    is_settled = line.issue == "conflicting_labels" and line.is_retyped
    if line.action == DROP and not is_settled:
        return _DROPPED
    if not (line.action == RELABEL or line.is_retyped):
        return None
    column, name = ("label", line.label) if line.is_retyped else ("other", line.other)
    name = name if name in class_names else name.removeprefix("'")
    if name not in class_names:
        raise unknown_name(f"class in the column {column}", name, class_names)
    return class_names.index(name)


def _decide(
    decided: _Decided,
    key: tuple[int, str],
    label: int | None,
    path: str,
) -> None:
    rivals = (decided.get((key[0], issue), (None, "")) for issue in {*ISSUES, key[1]})
    classes = {label, *(other for other, file in rivals if file == path)} - {None, _DROPPED}
    if len(classes) > 1:
        raise UserError("an earlier line gives this image another class.")
    if decided.pop(key, None) == (_DROPPED, path):
        label = _DROPPED
    decided[key] = label, path


def _note_other_label(place: str, line: Line, label: str) -> None:
    if line.label != label:
        terminal.say(
            f"Note: {place} has the label {line.label!r}, and the data's {label!r} stays. To "
            "change it, write relabel under action and the class under other."
        )


class _Images:
    """Finds a line's image by its content, so that the data may have moved or been renamed."""

    def __init__(self, inputs: list[str]) -> None:
        self._inputs = inputs
        self._by_name = collections.defaultdict(list)
        paths = list(map(_parts, inputs))
        shared = len(os.path.commonprefix([parts[:-1] for parts in paths]))  # noqa: RUF071
        for row, parts in enumerate(paths):
            self._by_name[parts[-1]].append((parts[shared:], row))

    def rows(self, line: Line) -> list[int]:
        parts = _parts(line.input)
        if not parts:
            raise UserError("it names no image.")
        namesakes = self._by_name.get(parts[-1], [])
        fitting = [(len(end), row) for end, row in namesakes if parts[-len(end) :] == end]
        by_path = [max(fitting)[1]] if fitting else []
        if not line.content or (by_path and content_of(self._inputs[by_path[0]]) == line.content):
            return by_path
        of_size = self._by_size.get(line.content.partition("-")[0], [])
        same = [row for row in of_size if content_of(self._inputs[row]) == line.content]
        # A duplicate has the content of its original, which must stay.
        return same[:-1] if line.issue == "duplicate" else same

    @functools.cached_property
    def _by_size(self) -> dict[str, list[int]]:
        rows = collections.defaultdict(list)
        for row, path in enumerate(map(Path, self._inputs)):
            rows[str(path.stat().st_size) if path.is_file() else ""].append(row)
        return rows


def _parts(name: str) -> tuple[str, ...]:
    return PureWindowsPath(tidy(name).removeprefix("'")).parts


def _changed(name: str, split: Split, labels: np.ndarray) -> Split:
    """``labels`` has a column for each target."""
    is_kept = (labels != _DROPPED).all(axis=1)
    is_new = (labels != split.label_columns.T).any(axis=1)
    if not is_kept.any():
        raise UserError(f"data.corrections leaves no image in the {name} split.")
    if is_new.any():
        terminal.say(
            f"Corrections to the {name} split: {counted(np.sum(~is_kept), 'image')} left out, "
            f"{np.sum(is_kept & is_new):,} relabelled"
        )
    if split.targets is None:
        return dataclasses.replace(split, labels=labels[:, 0]).take(is_kept)
    return dataclasses.replace(split, targets=labels).take(is_kept)
