"""`data.corrections`: an audit's CSV, given back to leave out or relabel images."""

import collections
import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

import numpy as np

from dre_jax import terminal
from dre_jax.data.dataset import Dataset, Split
from dre_jax.data.labels import tidy
from dre_jax.data.listing.csv_table import read_columns
from dre_jax.errors import UserError, counted, unknown_name

DROP, RELABEL = "drop", "relabel"
_ACTIONS = ("keep", DROP, RELABEL)
_DROPPED = -1
ByEnd = dict[str, list[tuple[tuple[str, ...], int]]]


def corrected(dataset: Dataset, path: Path) -> Dataset:
    inputs = dataset.examples["input"]
    by_end, wanted, lost = _by_end(inputs), dict[int, int](), 0
    for line, (name, action, other) in read_columns(path, ("input", "action", "other")):
        try:
            label = _new_label(action.lower(), other, dataset.class_names)
            if label is None:
                continue
            if (row := _row(name, by_end)) is None:
                lost += 1
            elif _DROPPED in (label, wanted.setdefault(row, label)):
                wanted[row] = _DROPPED
            elif wanted[row] != label:
                raise UserError(f"an earlier line gives {name!r} another class.")
        except UserError as error:
            raise UserError(f"{path}, line {line}: {error}") from None
    if lost and not wanted:
        raise UserError(f"{path} is for other data: this has none of the images that it corrects.")
    if lost:
        terminal.say(f"Note: the images of {counted(lost, 'line')} of {path} are no longer there.")

    labels = dataset.labels.copy()
    labels[list(wanted)] = list(wanted.values())
    parts = dataset.by_split(labels)
    return dataset.changed(lambda name, split: _changed(name, split, parts[name]))


def _new_label(action: str, other: str, class_names: tuple[str, ...]) -> int | None:
    if action and action not in _ACTIONS:
        raise unknown_name("action", action, _ACTIONS)
    if action != RELABEL:
        return _DROPPED if action == DROP else None
    if (name := other if other in class_names else other.removeprefix("'")) not in class_names:
        raise unknown_name("class in the column other", other, class_names)
    return class_names.index(name)


def _parts(name: str) -> tuple[str, ...]:
    return PureWindowsPath(tidy(name).removeprefix("'")).parts


def _by_end(inputs: Iterable[str]) -> ByEnd:
    """By file name: each image's path below the folder that all share, and its row."""
    paths, by_name = list(map(_parts, inputs)), collections.defaultdict(list)
    shared = len(os.path.commonprefix([parts[:-1] for parts in paths]))  # noqa: RUF071 (of parts)
    for row, parts in enumerate(paths):
        by_name[parts[-1]].append((parts[shared:], row))
    return by_name


def _row(name: str, by_end: ByEnd) -> int | None:
    """The image whose path this one ends with, so that the data may have moved."""
    if not (parts := _parts(name)):
        raise UserError("it names no image.")
    namesakes = by_end.get(parts[-1], [])
    fitting = [(len(ending), row) for ending, row in namesakes if parts[-len(ending) :] == ending]
    return max(fitting)[1] if fitting else None


def _changed(name: str, split: Split, labels: np.ndarray) -> Split:
    is_kept = labels != _DROPPED
    if not is_kept.any():
        raise UserError(f"data.corrections leaves no image in the {name} split.")
    if (labels != split.labels).any():
        terminal.say(
            f"Corrections to the {name} split: {counted(np.sum(~is_kept), 'image')} left out, "
            f"{np.sum(is_kept & (labels != split.labels)):,} relabelled"
        )
    return dataclasses.replace(split, labels=labels).take(is_kept)
