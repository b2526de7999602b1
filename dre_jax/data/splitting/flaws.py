"""Faults of real data, put in on purpose to see how a method copes."""

import colorsys
from dataclasses import replace

import numpy as np

from dre_jax.data.dataset import Split
from dre_jax.errors import UserError

_SHORTCUT_SHARE = 0.95
_CAST = 0.6
_BLOCK = 256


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


def with_shortcut(
    split: Split, classes: int, kind: str, is_test: bool, random: np.random.RandomState
) -> Split:
    """With a colour that gives the class away, but for the test split. It names the slices."""
    if split.image_shape[-1] != 3:
        raise UserError("data.shortcut paints in colour. Set data.channels=3.")
    others = (split.labels + random.randint(1, classes, len(split))) % classes
    agrees = random.random_sample(len(split)) < (1 / classes if is_test else _SHORTCUT_SHARE)
    hues = np.where(agrees, split.labels, others)
    colours = np.array([colorsys.hsv_to_rgb(hue / classes, 1, 1) for hue in range(classes)])[hues]
    side = max(1, min(split.image_shape[:2]) // 6)

    def painted(start: int, block: np.ndarray) -> np.ndarray:
        colour = colours[start : start + len(block), None, None]
        if kind == "colour":
            return (block * (1 - _CAST + _CAST * colour)).astype(np.uint8)
        block = block.copy()
        block[:, :side, :side] = 255 * colour
        return block

    examples = split.examples.copy()
    examples["slice"] = [f"{kind} {hue}" for hue in hues]
    examples["digest"] = 0
    blocks = map(painted, range(0, len(split), _BLOCK), split.blocks(_BLOCK))
    return replace(split.with_blocks(blocks), examples=examples)
