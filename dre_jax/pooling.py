"""Pooling an ensemble's members into one prediction."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from dre_jax.errors import unknown_name
from dre_jax.metrics.inputs import AnyArray, as_array, checked_logits, namespace, refuse_probs

_BLOCK_VALUES = 1 << 17
_MODERATE = 35  # Logits within this of 0 give probabilities that float32 can hold.
# Each pooling, and the share of members that it drops from each end.
POOLINGS = {"logit_mean": 0, "prob_mean": 0, "median": 0.5, "trimmed_mean": 0.1}


def pool(logits: AnyArray, pooling: str = "logit_mean") -> np.ndarray:
    """The pooled log-probabilities (examples, classes) of logits (members, examples, classes).

    Args:
        logits: The members' logits. Log-probabilities are logits too. The examples may have
            several axes.
        pooling: ``logit_mean``; ``prob_mean``; or each class's ``median`` or ``trimmed_mean``
            probability, renormalised. Trimming drops a tenth of the members, rounded up, from
            each end.

    >>> np.exp(pool(np.log([[[0.9, 0.1]], [[0.5, 0.5]]]), "prob_mean")).round(3)
    array([[0.7, 0.3]])
    """
    logits = as_array(logits, "logits")
    rows = logits.reshape(len(logits), -1, logits.shape[-1]) if logits.ndim > 3 else logits
    pooled = pool_transformed(refuse_probs(checked_logits(rows, ndim=3)), pooling)
    return pooled.reshape(*logits.shape[1:-1], -1)


def pool_transformed(
    logits: np.ndarray, pooling: str, transform: Callable[[np.ndarray], np.ndarray] = lambda z: z
) -> np.ndarray:
    """`pool` after a map of the members' logits, a block of examples at a time to save memory."""
    if pooling not in POOLINGS:
        raise unknown_name("pooling", pooling, POOLINGS)
    if namespace(logits) is not np:
        return log_softmax(_pooled(transform(logits), pooling))
    blocks = [_pooled(transform(block), pooling) for block in _blocks(logits)]
    return log_softmax(np.concatenate(blocks, dtype=np.float64))


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    shifted -= namespace(logits).log(_row_sums(floored_exp(shifted)))
    return shifted


def log_add(first: AnyArray, second: AnyArray) -> AnyArray:
    """log(exp(first) + exp(second)) of finite values, in operations that ONNX has."""
    xp = namespace(first, second)
    return xp.maximum(first, second) + xp.log(1 + xp.exp(-abs(first - second)))


def softmax(logits: np.ndarray) -> np.ndarray:
    odds = logits - logits.max(axis=-1, keepdims=True)
    np.exp(odds, out=odds)
    return np.divide(odds, _row_sums(odds), out=odds)


def floored_exp(shifted: np.ndarray) -> np.ndarray:
    """For sums with a term of 1. The floor changes nothing there, and avoids slow subnormals."""
    xp = namespace(shifted)
    return xp.exp(
        shifted if xp is np and shifted.min(initial=0) > -80 else xp.maximum(shifted, -80)
    )


def _row_sums(values: np.ndarray) -> np.ndarray:
    # Over short rows, NumPy's sum is much slower.
    return namespace(values).einsum("...c->...", values)[..., None]


def _blocks(logits: np.ndarray) -> Iterator[np.ndarray]:
    members, examples, classes = logits.shape
    size = max(1, _BLOCK_VALUES // (members * classes))
    return (logits[:, start : start + size] for start in range(0, examples, size))


def _pooled(logits: np.ndarray, pooling: str) -> np.ndarray:
    """Logits of the pooled prediction."""
    xp = namespace(logits)
    if pooling == "logit_mean":
        return logits.mean(axis=0, dtype=np.float64 if xp is np else None)
    if xp is np and max(logits.max(), -logits.min()) < _MODERATE:
        probs = np.exp(logits)
        probs /= _row_sums(probs)
        return np.log(_trimmed(probs, pooling).sum(axis=0))
    log_probs = _trimmed(log_softmax(logits), pooling)
    top = log_probs.max(axis=0)
    return top + xp.log(floored_exp(log_probs - top[None]).sum(axis=0))


def _trimmed(values: np.ndarray, pooling: str) -> np.ndarray:
    dropped = min(math.ceil(round(POOLINGS[pooling] * len(values), 9)), (len(values) - 1) // 2)
    return namespace(values).sort(values, axis=0)[dropped:-dropped] if dropped else values
