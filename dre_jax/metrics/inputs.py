"""Checks of logits, probabilities and labels, and the choice between NumPy and JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dre_jax.errors import UserError

# A NumPy array, a JAX array or tracer, or nested lists.
AnyArray = Any

# A probability of 0 counts as this, so that logarithms stay finite.
SMALLEST_PROBABILITY = float(np.finfo(np.float32).tiny)
_ROW_SUM_TOLERANCE = 0.01  # Lets through half precision and probabilities rounded for a file.
_AXES = {2: "(examples, classes)", 3: "(members, examples, classes)"}


def namespace(*arrays: AnyArray) -> Any:
    return jnp if any(isinstance(array, jax.core.Tracer) for array in arrays) else np


def checked_probs(probs: AnyArray, name: str = "probs", ndim: int = 2) -> AnyArray:
    probs = _floats(probs, name, ndim)
    if namespace(probs) is np:
        _refuse(name, "has NaN", np.isnan(probs))
        _refuse(name, "has a negative value (are these logits?)", probs < 0)
        sums = probs.sum(axis=-1)
        off = abs(sums - 1) > _ROW_SUM_TOLERANCE
        if off.any():
            _refuse(name, f"has a row that sums to {sums[off][0]:.4g}, not 1,", off)
    return probs


def checked_logits(logits: AnyArray, name: str = "logits", ndim: int = 2) -> np.ndarray:
    """Finite logits. Minus infinity, the logarithm of a probability of 0, is floored."""
    logits = _floats(np.asarray(logits), name, ndim)
    top = logits.max(axis=-1, keepdims=True)
    if not np.isfinite(top).all():
        _refuse(name, "has NaN", np.isnan(logits))
        _refuse(name, "has an infinite value", np.isposinf(logits) | np.isinf(top))
    if np.isneginf(logits.min()):
        floor = top + logits.dtype.type(np.log(SMALLEST_PROBABILITY))
        return np.where(np.isneginf(logits), floor, logits)
    return logits


def checked_labels(
    labels: AnyArray, scores: AnyArray, name: str = "labels", scores_name: str = "probs"
) -> AnyArray:
    examples, classes = scores.shape[-2:]
    labels = namespace(labels).asarray(labels)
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


def prepared(probs: AnyArray, labels: AnyArray) -> tuple[Any, AnyArray, AnyArray]:
    """The array module to compute with, and the checked arguments as its arrays."""
    probs = checked_probs(probs)
    labels = checked_labels(labels, probs)
    xp = namespace(probs, labels)
    return xp, xp.asarray(probs), xp.asarray(labels)


def top_label(probs: AnyArray, labels: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Each example's confidence, and whether its most probable class is right."""
    _, probs, labels = prepared(probs, labels)
    return probs.max(axis=-1), probs.argmax(axis=-1) == labels


def _floats(values: AnyArray, name: str, ndim: int) -> AnyArray:
    array = namespace(values).asarray(values)
    if array.ndim != ndim:
        raise UserError(f"{name} must have shape {_AXES[ndim]}; it has shape {array.shape}.")
    if array.size == 0:
        raise UserError(f"{name} is empty: it has shape {array.shape}.")
    if not (jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.kind in "biu"):
        raise UserError(f"{name} must hold numbers, not values of type {array.dtype}.")
    return array if array.dtype in (np.float32, np.float64) else array.astype(np.float32)


def _refuse(name: str, fault: str, where: np.ndarray) -> None:
    if where.any():
        first = [int(index) for index in np.unravel_index(where.argmax(), where.shape)]
        raise UserError(f"{name} {fault} at index {first} ({where.sum():,} in all).")
