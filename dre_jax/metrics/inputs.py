"""The one way in for logits, probabilities and labels, and the choice between NumPy and JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dre_jax.arrays import to_numpy
from dre_jax.errors import UserError

# A NumPy array, a JAX array or tracer, a PyTorch tensor, or nested lists.
AnyArray = Any

# A probability of 0 counts as this, so that logarithms stay finite.
SMALLEST_PROBABILITY = float(np.finfo(np.float32).tiny)
PADDING = -100  # A label that does not count, as in PyTorch.
_ROW_SUM_TOLERANCE = 0.01  # Lets through half precision and probabilities rounded for a file.
_MASKED = -1e30  # People mask a class with their type's lowest number as often as with -inf.
_MASK_DEPTH = 40  # Times the other logits' spread: 0 at any temperature that suits those.
_TELLING_ROWS = 5  # So many different rows do not all sum to 1 by chance.
_AXES = {2: "(examples, classes)", 3: "(members, examples, classes)"}


def namespace(*arrays: AnyArray) -> Any:
    return jnp if any(isinstance(array, jax.core.Tracer) for array in arrays) else np


def as_array(values: AnyArray, name: str) -> AnyArray:
    try:
        return values if namespace(values) is jnp else to_numpy(values)
    except ValueError:
        raise UserError(f"{name} holds rows of several lengths.") from None


def checked_probs(probs: AnyArray, name: str = "probs", ndim: int = 2) -> AnyArray:
    """A single column is the probability of class 1."""
    probs = _floats(probs, name, ndim)
    if probs.shape[-1] == 1:
        probs = namespace(probs).concatenate([1 - probs, probs], axis=-1)
    if namespace(probs) is np:
        if not probs.min() >= 0:
            _refuse(name, "has NaN", np.isnan(probs))
            _refuse(name, "has a negative value (are these logits?)", probs < 0)
        sums = np.einsum("...c->...", probs)
        off = abs(sums - 1) > _ROW_SUM_TOLERANCE
        if off.any():
            _refuse(name, f"has a row that sums to {sums[off][0]:.4g}, not 1,", off)
    return probs


def checked_logits(logits: AnyArray, name: str = "logits", ndim: int = 2) -> AnyArray:
    """Finite logits, so masked ones are floored. A single column is the log-odds of class 1."""
    logits = _floats(logits, name, ndim)
    if logits.shape[-1] == 1:
        logits = namespace(logits).insert(logits, 0, 0, axis=-1)
    if namespace(logits) is jnp:
        return jnp.maximum(logits, _MASKED)
    top = logits.max(axis=-1, keepdims=True)
    if not np.isfinite(top).all():
        _refuse(name, "has NaN", np.isnan(logits))
        _refuse(name, "has an infinite value", np.isposinf(logits) | np.isinf(top))
    if logits.min() > _MASKED:
        return logits
    is_masked = logits <= _MASKED
    depth = -np.log(SMALLEST_PROBABILITY)
    spread = float(np.max(top - np.where(is_masked, top, logits)))
    # Among log-probabilities, -inf is only an underflow.
    with np.errstate(over="ignore"):
        are_logs = np.allclose(np.exp(logits).sum(axis=-1), 1, atol=_ROW_SUM_TOLERANCE)
    if not are_logs or spread > 2 * depth:
        depth = max(depth, _MASK_DEPTH * spread)
    return np.where(is_masked, top - logits.dtype.type(depth), logits)


def mistaken_probs(logits: np.ndarray, name: str = "logits") -> str | None:
    """What to tell someone who gave a softmax's outputs as logits, if they did."""
    if namespace(logits) is jnp:
        return None
    rows = logits.reshape(-1, logits.shape[-1])
    if (
        rows[0].min() < 0
        or rows.min() < 0
        or np.any(abs(rows.sum(axis=1) - 1) > _ROW_SUM_TOLERANCE)
    ):
        return None
    if len(np.unique(rows.max(axis=1))) < _TELLING_ROWS:
        return None
    return (
        f"{name} holds probabilities: each row sums to 1. Give the values from before the softmax, "
        "or their logarithm. In a file, name them probs."
    )


def refuse_probs(logits: np.ndarray, name: str = "logits") -> np.ndarray:
    message = mistaken_probs(logits, name)
    if message:
        raise UserError(message)
    return logits


def checked_labels(
    labels: AnyArray, scores: AnyArray, name: str = "labels", scores_name: str = "probs"
) -> AnyArray:
    examples, classes = scores.shape[-2:]
    labels = as_array(labels, name)
    if labels.shape == (examples, 1):  # As Keras has them.
        labels = labels[:, 0]
    if labels.shape != (examples,):
        raise UserError(
            f"{name} has shape {labels.shape}, but {scores_name} has shape {scores.shape}, read as "
            f"{_AXES[scores.ndim]}. Give one class number for each of the {examples:,} examples."
        )
    if namespace(labels) is np:
        if labels.dtype.kind not in "biuf":
            raise UserError(f"{name} must hold class numbers, not values of type {labels.dtype}.")
        wrong = ~np.isin(labels, np.arange(classes))
        if wrong.any():
            _refuse(name, f"has {labels[wrong][0]}, not a class from 0 to {classes - 1},", wrong)
    return labels.astype(np.int32)


def as_rows(
    scores: AnyArray, labels: AnyArray, where: AnyArray, members: int = 0
) -> tuple[Any, Any, Any]:
    """With the examples' axes as one, and which examples count.

    Those that do not count are left out, or under `jit` made harmless. ``members`` is 1 if the
    scores start with an axis of members.
    """
    scores = as_array(scores, "probs")
    labels = as_array(labels, "labels")
    where = as_array(True if where is None else where, "where")
    xp = namespace(scores, labels, where)
    if labels.shape != scores.shape[members:-1] or labels.ndim == 0:
        labels = labels[..., 0] if labels.shape == (*scores.shape[members:-1], 1) else labels
        if labels.shape != scores.shape[members:-1]:
            return scores, labels, True  # The checks say what is wrong.
    if where.shape not in ((), labels.shape):
        raise UserError(f"where has shape {where.shape}, but the labels have {labels.shape}.")
    counted = (xp.broadcast_to(where.astype(bool), labels.shape) & (labels != PADDING)).ravel()
    scores = scores.reshape(*scores.shape[:members], labels.size, scores.shape[-1])
    if xp is jnp:
        shown = counted.reshape(*[1] * members, -1, 1)
        return (
            jnp.where(shown, scores, 1 / scores.shape[-1]),
            jnp.where(counted, labels.ravel(), 0),
            counted,
        )
    rows = slice(None) if counted.all() else counted
    return scores[..., rows, :], labels.ravel()[rows], True


def prepared(
    probs: AnyArray, labels: AnyArray, where: AnyArray = None
) -> tuple[Any, Any, Any, Any]:
    """The array module to compute with, the checked rows as its arrays, and which rows count."""
    probs, labels, counted = as_rows(probs, labels, where)
    probs = checked_probs(probs)
    labels = checked_labels(labels, probs)
    xp = namespace(probs, labels)
    return xp, xp.asarray(probs), xp.asarray(labels), xp.broadcast_to(counted, labels.shape)


def top_label(probs: AnyArray, labels: AnyArray, where: AnyArray = None) -> tuple[Any, Any, Any]:
    """Each row's confidence, whether its most probable class is right, and whether it counts."""
    xp, probs, labels, counted = prepared(probs, labels, where)
    predicted = probs.argmax(axis=-1)
    confidence = xp.take_along_axis(probs, predicted[:, None], axis=-1)[:, 0]
    return confidence, predicted == labels, counted


def any_probs(probs: AnyArray, name: str = "probs", least: int = 2) -> AnyArray:
    """`checked_probs` with any further leading axes."""
    probs = as_array(probs, name)
    rows = (
        probs.reshape(*probs.shape[: least - 2], -1, probs.shape[-1])
        if probs.ndim > least
        else probs
    )
    return checked_probs(rows, name, least).reshape(*probs.shape[:-1], -1)


def _floats(values: AnyArray, name: str, ndim: int) -> AnyArray:
    array = as_array(values, name)
    if array.ndim != ndim:
        hint = f" For one score an example, pass {name}[:, None]." if array.ndim == 1 else ""
        raise UserError(f"{name} must have shape {_AXES[ndim]}; it has shape {array.shape}.{hint}")
    if array.size == 0:
        raise UserError(f"{name} is empty: it has shape {array.shape}.")
    if not (jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.kind in "biu"):
        raise UserError(f"{name} must hold numbers, not values of type {array.dtype}.")
    return array if array.dtype in (np.float32, np.float64) else array.astype(np.float32)


def _refuse(name: str, fault: str, where: np.ndarray) -> None:
    if where.any():
        first = [int(index) for index in np.unravel_index(where.argmax(), where.shape)]
        raise UserError(f"{name} {fault} at index {first} ({where.sum():,} in all).")
