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
    """With the tags' numbers set, and the pairs of digests that are near-copies.

    A run that has begun gives the pairs that it found, so that its splits never change.
    """
    splits = dataset.splits()
    tags = np.concatenate([split.tags for split in splits.values()])  # type: ignore[arg-type]
    tags["digest"] = np.concatenate([split.digests() for split in splits.values()])
    distinct, firsts, places = np.unique(tags["digest"], return_index=True, return_inverse=True)
    starts = np.cumsum([0, *map(len, splits.values())])
    if near_copies is None:
        is_first = np.split(np.isin(np.arange(len(tags)), firsts), starts[1:-1])
        parts = [split.take(own) for split, own in zip(splits.values(), is_first, strict=True)]
        near_copies = tags["digest"][np.sort(firsts)][_searched(parts)]
    pairs = near_copies[np.isin(near_copies, distinct).all(axis=1)]
    links = np.r_[np.c_[: len(tags), firsts[places]], firsts[np.searchsorted(distinct, pairs)]]
    tags["picture"] = _joined(len(tags), links)
    seen: dict[object, int] = {}
    named = [(row, seen.setdefault(s, row)) for row, s in enumerate(tags["subject"]) if s]
    tags["group"] = _joined(len(tags), np.r_[links, np.array(named, int).reshape(-1, 2)])
    tagged = {
        name: dataclasses.replace(splits[name], tags=own)
        for name, own in zip(splits, np.split(tags, starts[1:-1]), strict=True)
    }
    return Dataset.of(dataset.class_names, tagged), near_copies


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
