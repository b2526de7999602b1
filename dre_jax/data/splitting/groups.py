"""Which examples belong together: copies of one picture, and the subjects that the user names."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from dre_jax import terminal
from dre_jax.data.dataset import Dataset, Split
from dre_jax.data.splitting import copies
from dre_jax.data.targets import note_spellings
from dre_jax.errors import UserError, abbreviated, counted

MOST_SEARCHED = 500_000  # The search's time grows with the square.
_QUICKLY_SEARCHED = 5000
# A picture with more near-copies than both is a scene.
_LARGEST_SHARE = 0.05
_LARGEST_COUNT = 50
_SIDE = 64
_MOST_SKETCHED = 50_000
SKETCH = np.dtype([("digest", "<u8"), ("grey", np.uint8, (_SIDE, _SIDE)), ("colour", "<f4", (3,))])


def grouped(dataset: Dataset, look_alikes: np.ndarray | None = None) -> Dataset:
    """With the table's numbers set. The pairs of look-alikes are searched for, unless given.

    A pair is two digests, and 1 if they are copies of one picture. Others, such as two shots of one
    part, only share a group.
    """
    table = dataset.examples.copy()
    table["digest"] = np.concatenate([split.digests() for split in dataset.splits().values()])
    distinct, firsts, places = np.unique(table["digest"], return_index=True, return_inverse=True)
    if look_alikes is None:
        pairs = _searched(dataset, np.sort(firsts))
        compared = (copies.is_one_picture(*dataset.images(pair)) for pair in pairs)
        are_copies = [*terminal.tracked("Comparing look-alikes", compared, len(pairs))]
        look_alikes = np.c_[table["digest"][pairs], np.array(are_copies, np.uint64)]
    present = look_alikes[np.isin(look_alikes[:, :2], distinct).all(axis=1)]
    pairs = firsts[np.searchsorted(distinct, present[:, :2])]
    exact = np.c_[: len(table), firsts[places]]
    table["picture"] = _joined(len(table), np.r_[exact, pairs[present[:, 2:].all(axis=1)]])
    seen: dict[object, int] = {}
    named = [(row, seen.setdefault(s, row)) for row, s in enumerate(table["subject"]) if s]
    note_spellings([str(subject) for subject in seen], "groups")
    table["group"] = _joined(len(table), np.r_[exact, pairs, np.array(named, int).reshape(-1, 2)])
    parts = dataset.by_split(table)
    return dataset.changed(lambda n, s: dataclasses.replace(s, examples=parts[n]))


def named_in_paths(paths: list[str], root: PurePath, pattern: str, kind: str) -> dict[str, str]:
    """What the pattern's brackets, or all of it, match in each path below ``root``."""
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise UserError(f"data.{kind}_pattern is not a regular expression: {error}.") from None
    pure = map(PurePath, paths)
    names = [(p.relative_to(root) if p.is_relative_to(root) else p).as_posix() for p in pure]
    matches = [compiled.search(name) for name in names]
    missed = [name for name, match in zip(names, matches, strict=True) if not match]
    if missed:
        raise UserError(
            f"data.{kind}_pattern finds no {kind} in {counted(len(missed), 'path')}: "
            f"{abbreviated(missed, 3)}."
        )
    parts = (match.groups() or [match[0]] for match in matches if match)
    return {path: "/".join(map(str, p)) or "(empty)" for path, p in zip(paths, parts, strict=True)}


def _searched(dataset: Dataset, rows: np.ndarray) -> np.ndarray:
    """Pairs of look-alikes among these rows of the table."""
    is_searched = dataset.by_split(np.isin(np.arange(len(dataset.labels)), rows))
    splits = [split.take(is_searched[name]) for name, split in dataset.splits().items()]
    count = len(rows)
    none = np.empty((0, 2), int)
    if min(splits[0].image_shape[:2]) < copies.SMALLEST_SIDE:
        return none
    if count > MOST_SEARCHED:
        terminal.say(f"Note: above {MOST_SEARCHED:,} images, only exact copies are looked for.")
        return none
    if count > _QUICKLY_SEARCHED:
        terminal.say(f"Looking for copies among {count:,} images")
    pairs = copies.look_alikes(copies.Thumbnails.of(b for split in splits for b in split.blocks()))
    pictures = _joined(count, pairs)
    is_scene = np.bincount(pictures)[pictures] > max(_LARGEST_COUNT, _LARGEST_SHARE * count)
    if is_scene.any():
        terminal.say(
            f"Note: {is_scene.sum():,} images look nearly alike, as from a fixed camera, and are "
            "not taken for copies. To keep a series together, set data.group_by or "
            "data.group_pattern."
        )
    return rows[pairs[~is_scene[pairs[:, 0]]]]


def _joined(count: int, links: np.ndarray) -> np.ndarray:
    """A number from 1 for each set of places that the links join."""
    graph = coo_array((np.ones(len(links), bool), tuple(links.T)), shape=(count, count))
    return connected_components(graph, directed=False)[1] + 1


class History(NamedTuple):
    """What a run's splits rest on, beside its data and config."""

    learnt: np.ndarray | None = None  # Digests of the images that its members knew at the start.
    sketches: np.ndarray = np.empty(0, SKETCH)  # Of those images.
    folds: Mapping[int, int] = {}  # By digest: the member that has never learnt the image.
    look_alikes: np.ndarray | None = None  # If they are known already. See `grouped`.
    splits_stay: bool = True  # As images are added.
    keeps_copies: bool = True  # On one side.


def sketched(split: Split) -> np.ndarray:
    """Of images that are large enough to be told apart, and not too many."""
    if not 0 < len(split) <= _MOST_SKETCHED or min(split.image_shape[:2]) < copies.SMALLEST_SIDE:
        return np.empty(0, SKETCH)
    sketches = np.empty(len(split), SKETCH)
    small = copies.Thumbnails.of(split.blocks(), _SIDE)
    sketches["digest"], sketches["grey"], sketches["colour"] = split.digests(), *small
    return sketches


def with_copies(digests: np.ndarray, sketches: np.ndarray, split: Split) -> np.ndarray:
    """The digests, and those of the split's near-copies of the images that have one of them."""
    old = sketches[np.isin(sketches["digest"], digests)]
    if not len(old) or not len(new := sketched(split.take(~np.isin(split.digests(), digests)))):
        return digests
    both = np.concatenate([old, new])
    greys = both["grey"][..., None]
    small = copies.Thumbnails.of([greys])._replace(colours=both["colour"])
    rows = [
        b for a, b in copies.look_alikes(small, len(old)) if copies.is_one_picture(*greys[[a, b]])
    ]
    return np.union1d(digests, both["digest"][rows])
