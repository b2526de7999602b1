"""Pooling an ensemble's members into one prediction, in log space."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from dre_jax.errors import unknown_name
from dre_jax.metrics.inputs import AnyArray, checked_logits

_BLOCK_VALUES = 1 << 18
_TRIMMED_SHARE = 0.1


def pool(logits: AnyArray, pooling: str = "logit_mean") -> np.ndarray:
    """The pooled log-probabilities (examples, classes) of logits (members, examples, classes).

    Args:
        logits: The members' logits. Log-probabilities are logits too.
        pooling: ``logit_mean``; ``prob_mean``; or each class's ``median`` or ``trimmed_mean``
            probability, renormalised. Trimming drops a tenth of the members, rounded up, from
            each end.

    >>> np.exp(pool(np.log([[[0.9, 0.1]], [[0.5, 0.5]]]), "prob_mean")).round(3)
    array([[0.7, 0.3]])
    """
    return pool_transformed(checked_logits(logits, ndim=3), pooling, log_softmax)


def pool_transformed(
    logits: np.ndarray, pooling: str, to_log_probs: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """`pool` after a map of the members' logits, a block of examples at a time to save memory."""
    if pooling not in POOLINGS:
        raise unknown_name("pooling", pooling, POOLINGS)
    blocks = [POOLINGS[pooling](to_log_probs(block)) for block in _blocks(logits)]
    return log_softmax(np.concatenate(blocks, dtype=np.float64))


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    shifted -= np.log(_exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


def softmax(logits: np.ndarray) -> np.ndarray:
    shifted = log_softmax(logits)
    return np.exp(shifted, out=shifted)


def _exp(shifted: np.ndarray) -> np.ndarray:
    # Next to a term of 1 the floor changes nothing, and it avoids slow subnormal numbers.
    return np.exp(np.maximum(shifted, -80))


def _blocks(logits: np.ndarray) -> Iterator[np.ndarray]:
    members, examples, classes = logits.shape
    size = max(1, _BLOCK_VALUES // (members * classes))
    return (logits[:, start : start + size] for start in range(0, examples, size))


def _log_sum(log_probs: np.ndarray) -> np.ndarray:
    top = log_probs.max(axis=0)
    return top + np.log(_exp(log_probs - top).sum(axis=0))


def _log_sum_of_middle(log_probs: np.ndarray, share: float) -> np.ndarray:
    members = len(log_probs)
    dropped = min(math.ceil(round(share * members, 9)), (members - 1) // 2)
    return _log_sum(np.sort(log_probs, axis=0)[dropped : members - dropped])


# Each gives logits of the pooled prediction from the members' log-probabilities.
POOLINGS: Mapping[str, Callable[[np.ndarray], np.ndarray]] = {
    "logit_mean": lambda log_probs: log_probs.mean(axis=0),
    "prob_mean": _log_sum,
    "median": functools.partial(_log_sum_of_middle, share=0.5),
    "trimmed_mean": functools.partial(_log_sum_of_middle, share=_TRIMMED_SHARE),
}
