"""What metrics.jsonl says of each member after an epoch."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dre_jax import metrics, pooling
from dre_jax.core.algorithm import Member
from dre_jax.core.leaves import Arrays
from dre_jax.data.dataset import Split
from dre_jax.data.targets import UNKNOWN, Target, columns
from dre_jax.methods.interface import group
from dre_jax.models.counts import is_kernel
from dre_jax.models.network import Variables
from dre_jax.training.mesh import TOTALS

_MOST_SAMPLED = 256


def masks_of(members: Sequence[Variables]) -> np.ndarray:
    """A row of bits for each member."""
    return np.array([packed_mask(member.params) for member in members])


@jax.jit
def packed_mask(params: Arrays) -> Array:
    kernels = [array.ravel() for path, array in params.items() if is_kernel(path)]
    return jnp.packbits(jnp.concatenate(kernels) != 0)


def mask_figures(before: np.ndarray | None, masks: np.ndarray) -> dict[str, np.ndarray]:
    """The share of its mask that a member has lost, and its mean Jaccard index with the others."""

    def count(bits: np.ndarray) -> np.ndarray:
        return np.bitwise_count(bits).sum(axis=1)

    figures = {"mask_change": np.full(len(masks), np.nan)}
    if before is not None:
        figures["mask_change"] = count(before & ~masks) / np.maximum(count(before), 1)
    if len(masks) > 1:
        jaccard = np.array([count(own & masks) / count(own | masks) for own in masks])
        figures["mask_overlap"] = (jaccard.sum(axis=1) - 1) / (len(masks) - 1)
    return figures


def sampled(split: Split) -> Split:
    """Few enough that predicting them costs little beside an epoch."""
    return split.take(slice(None, None, max(10, len(split) // _MOST_SAMPLED)))


def disagreements(logits: np.ndarray, targets: Sequence[Target]) -> Any:
    """For each member: how often another member gives another class."""
    votes = np.hstack([logits[..., place].argmax(axis=-1) for place in columns(targets)])
    return (
        np.array([np.mean(votes != own) for own in votes]) * len(votes) / (len(votes) - 1 or np.nan)
    )


def training_metrics(members: Member, logged: dict[int, dict[str, float]]) -> list[dict[str, Any]]:
    """``logged`` has the mean diagnostics of each slot that trained."""
    records: list[dict[str, Any]] = [{"member": int(i)} for i in np.asarray(members.id)]
    sums = {name: np.asarray(total) for name, total in group(members, TOTALS).items()}
    for slot, entry in logged.items():
        totals = {name: total[slot] for name, total in sums.items()}
        records[slot] |= entry | {
            "loss": totals["loss"] / totals["examples"],
            "cross_entropy": totals["cross_entropy"] / totals["examples"],
            "accuracy": totals["correct"] / totals["examples"],
        }
    return records


def validation_metrics(
    logits: np.ndarray, split: Split, targets: Sequence[Target], bins: int
) -> dict[str, Any]:
    """Each member's, as means over the targets."""

    def measure(logits: np.ndarray, labels: np.ndarray) -> list[float]:
        probs = pooling.softmax(logits[labels != UNKNOWN])
        labels = labels[labels != UNKNOWN]
        scores = (metrics.accuracy, metrics.nll, functools.partial(metrics.ece, bins=bins))
        return [score(probs, labels) for score in scores]

    pairs = list(zip(columns(targets), split.label_columns, strict=True))
    means = (np.mean([measure(z[:, at], labels) for at, labels in pairs], axis=0) for z in logits)
    return dict(zip(("val_accuracy", "val_nll", "val_ece"), np.transpose([*means]), strict=True))
