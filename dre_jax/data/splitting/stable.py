"""Splits and folds that follow from each group's identity, and so stay as others come and go.

Only a class that chance leaves too few or too many places has some of its groups moved.
"""

import math

import numpy as np

from dre_jax.data.cache import key_of
from dre_jax.data.dataset import Split


def draws(split: Split, groups: np.ndarray, seed: int, stream: int) -> np.ndarray:
    """A number in [0, 1) for each group: from its subject's name, or else from its pixels."""
    subjects, keys = split.examples["subject"], split.digests().copy()
    keys[subjects.astype(bool)] = [key_of(subject) for subject in subjects if subject]
    least = np.full(groups.max() + 1, np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(least, groups, keys)
    return np.array([key_of((seed, stream, key)) / 2**64 for key in least.tolist()])


def held_out(
    labels: np.ndarray, groups: np.ndarray, draws: np.ndarray, is_free: np.ndarray, share: float
) -> np.ndarray:
    """Which examples are held out. ``is_free`` marks the groups that may be."""
    is_held = is_free & (draws < share)
    classes = _groups_by_class(labels, groups)
    for own in classes:
        free = own[is_free[own]][np.argsort(draws[own[is_free[own]]])]
        fewest, most = max(1, math.floor(share * len(free) / 2)), math.ceil(2 * share * len(free))
        is_held[free[:fewest]], is_held[free[most:]] = True, False
    for own in classes:  # Each class keeps a group to train on.
        if is_held[own].all():
            is_held[own[draws[own].argmax()]] = False
    return is_held[groups]


def dealt(
    labels: np.ndarray, groups: np.ndarray, draws: np.ndarray, given: np.ndarray, count: int
) -> np.ndarray:
    """Each example's fold. A group's ``given`` fold stands, and ``count`` leaves it to its draw."""
    folds = np.where(given < count, given, (draws * count).astype(int))
    for own in _groups_by_class(labels, groups):
        free = own[given[own] == count]
        if len(own) == 1:
            folds[free] = -1  # Its member would never have seen the class.
        while len(own) > 1 and len(free):
            sizes = np.bincount(folds[own][folds[own] >= 0], minlength=count)
            movable = free[sizes[folds[free]] > 1]
            if sizes.all() or not len(movable := movable[folds[movable] >= 0]):
                break
            folds[movable[np.lexsort((draws[movable], sizes[folds[movable]]))[-1]]] = sizes.argmin()
    return folds[groups]


def _groups_by_class(labels: np.ndarray, groups: np.ndarray) -> list[np.ndarray]:
    classes, owners = np.unique(np.c_[labels, groups], axis=0).T
    return np.split(owners, np.flatnonzero(np.diff(classes)) + 1)
