"""Faults of real data, put in on purpose to see how a method copes."""

from dataclasses import replace

import numpy as np

from dre_jax.data.dataset import Split


def imbalanced(split: Split, classes: int, ratio: float, random: np.random.RandomState) -> Split:
    """Keep all of the first class and 1 / ``ratio`` of the last, in equal factors between."""
    if ratio == 1:
        return split
    kept = []
    for label, share in enumerate(np.geomspace(1, 1 / ratio, classes)):
        rows = random.permutation(np.flatnonzero(split.labels == label))
        kept.append(rows[: max(1, round(share * len(rows)))])
    return split.take(np.sort(np.concatenate(kept)))


def mislabelled(split: Split, classes: int, share: float, random: np.random.RandomState) -> Split:
    """Give a ``share`` of the examples the label of a random other class."""
    rows = random.permutation(len(split))[: round(share * len(split))]
    labels = split.labels.copy()
    labels[rows] = (labels[rows] + random.randint(1, classes, len(rows))) % classes
    return replace(split, labels=labels)
