"""The metrics of an epoch, as a line of metrics.jsonl holds them."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from dre_jax import metrics, pooling
from dre_jax.core.algorithm import Member
from dre_jax.data.dataset import Split
from dre_jax.data.targets import UNKNOWN, Spec, columns
from dre_jax.methods.extras import group
from dre_jax.training.step import TOTALS


def training_metrics(members: Member, logged: dict[int, dict[str, float]]) -> list[dict[str, Any]]:
    """``logged`` has the last step's diagnostics of each slot that trained."""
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
    logits: np.ndarray, split: Split, specs: Sequence[Spec], bins: int
) -> list[dict[str, Any]]:
    """Each member's, as means over the targets."""

    def measure(logits: np.ndarray, labels: np.ndarray) -> list[float]:
        probs, labels = pooling.softmax(logits[labels != UNKNOWN]), labels[labels != UNKNOWN]
        scores = (metrics.accuracy, metrics.nll, functools.partial(metrics.ece, bins=bins))
        return [score(probs, labels) for score in scores]

    pairs = list(zip(columns(specs), split.label_columns, strict=True))
    means = (np.mean([measure(z[:, at], labels) for at, labels in pairs], axis=0) for z in logits)
    return [dict(zip(("val_accuracy", "val_nll", "val_ece"), m, strict=True)) for m in means]
