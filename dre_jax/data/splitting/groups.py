"""Which examples belong together: copies of one picture, and the subjects that the user names."""

import dataclasses
import itertools
import re
from pathlib import PurePath

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from dre_jax import terminal
from dre_jax.data.dataset import Dataset, Split
from dre_jax.data.splitting import copies
from dre_jax.errors import UserError, abbreviated, counted

MOST_SEARCHED = 500_000  # The search's time grows with the square.
_QUICKLY_SEARCHED = 5000
_LARGEST_SHARE, _LARGEST_COUNT = 0.05, 50  # A picture with more near-copies than both is a scene.


def grouped(dataset: Dataset, near_copies: np.ndarray | None = None) -> tuple[Dataset, np.ndarray]:
    """With the table's numbers set, and the pairs of digests that are near-copies.

    A run that has begun gives the pairs that it found, so that its splits never change.
    """
    table, splits = dataset.examples.copy(), dataset.splits()
    table["digest"] = np.concatenate([split.digests() for split in splits.values()])
    distinct, firsts, places = np.unique(table["digest"], return_index=True, return_inverse=True)
    if near_copies is None:
        is_first = dataset.by_split(np.isin(np.arange(len(table)), firsts))
        pairs = _searched([split.take(is_first[name]) for name, split in splits.items()])
        near_copies = table["digest"][np.sort(firsts)][pairs]
    pairs = near_copies[np.isin(near_copies, distinct).all(axis=1)]
    links = np.r_[np.c_[: len(table), firsts[places]], firsts[np.searchsorted(distinct, pairs)]]
    table["picture"] = _joined(len(table), links)
    seen: dict[object, int] = {}
    named = [(row, seen.setdefault(s, row)) for row, s in enumerate(table["subject"]) if s]
    table["group"] = _joined(len(table), np.r_[links, np.array(named, int).reshape(-1, 2)])
    parts = dataset.by_split(table)
    return dataset.changed(lambda n, s: dataclasses.replace(s, examples=parts[n])), near_copies


def subjects_in_paths(paths: list[str], root: PurePath, pattern: str) -> list[str]:
    """What the pattern's brackets, or all of it, match in each path below ``root``."""
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise UserError(f"data.group_pattern is not a regular expression: {error}.") from None
    pure = map(PurePath, paths)
    names = [(p.relative_to(root) if p.is_relative_to(root) else p).as_posix() for p in pure]
    matches = [compiled.search(name) for name in names]
    if missed := [name for name, match in zip(names, matches, strict=True) if not match]:
        raise UserError(
            f"data.group_pattern finds no group in {counted(len(missed), 'path')}: "
            f"{abbreviated(missed, 3)}."
        )
    return [ascii(match.groups() or match[0]) for match in matches if match]


def _searched(splits: list[Split]) -> np.ndarray:
    count, none = sum(map(len, splits)), np.empty((0, 2), int)
    if min(splits[0].image_shape[:2]) < copies.SMALLEST_SIDE:
        return none
    if count > MOST_SEARCHED:
        terminal.say(f"Note: above {MOST_SEARCHED:,} images, only exact copies are looked for.")
        return none
    if count > _QUICKLY_SEARCHED:
        terminal.say(f"Looking for copies among {count:,} images")
    pairs = copies.near_copies(itertools.chain(*(split.blocks() for split in splits)))
    pictures = _joined(count, pairs)
    is_scene = np.bincount(pictures)[pictures] > max(_LARGEST_COUNT, _LARGEST_SHARE * count)
    if is_scene.any():
        terminal.say(
            f"Note: {is_scene.sum():,} images look nearly alike, as from a fixed camera, and are "
            "not taken for copies. To keep a series together, set data.group_by or "
            "data.group_pattern."
        )
    return pairs[~is_scene[pairs[:, 0]]]


def _joined(count: int, links: np.ndarray) -> np.ndarray:
    """A number from 1 for each set of places that the links join."""
    graph = coo_array((np.ones(len(links), bool), tuple(links.T)), shape=(count, count))
    return connected_components(graph, directed=False)[1] + 1
