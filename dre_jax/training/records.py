"""The metrics of an epoch, as a line of metrics.jsonl holds them."""

from typing import Any

import numpy as np

from dre_jax import metrics, pooling
from dre_jax.core.algorithm import Member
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


def validation_metrics(logits: np.ndarray, labels: np.ndarray, bins: int) -> list[dict[str, Any]]:
    return [
        {
            "val_accuracy": metrics.accuracy(probs, labels),
            "val_nll": metrics.nll(probs, labels),
            "val_ece": metrics.ece(probs, labels, bins=bins),
        }
        for probs in pooling.softmax(logits)
    ]
