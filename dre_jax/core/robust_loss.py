"""The distributionally robust loss. It needs only JAX."""

import numbers
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dre_jax.errors import DreWarning

# Any smaller λ gives the maximum too, and 1 / λ² would overflow float32 in the gradient.
_SMALLEST_LAM = 1e-18


def dro_weights(losses: ArrayLike, lam: ArrayLike, *, where: ArrayLike | None = None) -> Array:
    """The worst-case example weights ``q = softmax(losses / lam)``, over the last axis.

    They maximise ``sum(q * losses) - lam * KL(q || uniform)``.

    Args:
        losses: Per-example losses, shape ``(..., N)``.
        lam: A scalar, or one value for each leading index. It may be traced. ``inf`` weighs all
            examples equally and ``0`` puts all weight on the largest losses.
        where: Booleans that broadcast to ``losses``. Examples marked false get weight 0.

    Returns:
        Weights of shape ``(..., N)``, in float32 or wider.

    >>> [round(q, 3) for q in dro_weights(jnp.array([0.0, 1.0, 2.0]), 1.0).tolist()]
    [0.09, 0.245, 0.665]
    """
    _warn_of_slips(losses, where)
    _, gaps, counted = _gaps_to_maximum(losses, where)
    return _weights(gaps, counted, lam)


def dro_loss(
    losses: ArrayLike,
    lam: ArrayLike,
    *,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    stop_gradient: bool = False,
    slices: ArrayLike | None = None,
    num_slices: int | None = None,
) -> Array:
    """The robust loss ``L = sum(q * losses)`` with ``q = softmax(losses / lam)``.

    Args:
        losses: Per-example losses, shape ``(..., N)``.
        lam: As in `dro_weights`. ``inf`` gives the mean and ``0`` the maximum.
        where: Booleans that broadcast to ``losses``. Examples marked false affect neither the
            value nor the gradient, even when they are NaN. With none left the loss is 0.
        weights: How much each example counts, 0 or more: ``q`` is then proportional to
            ``weights * exp(losses / lam)``, so a weight of 2 is the example given twice.
        stop_gradient: Hold ``q`` fixed, so that example n's gradient is ``q[n]``. Otherwise it is
            ``q[n] * (1 + (losses[n] - L) / lam)``, as in the DRE authors' code.
        slices: Each example's slice, as integers that broadcast to ``losses``. The softmax is then
            over the slices' mean losses, so ``inf`` weighs all slices equally and ``0`` takes the
            worst. ``weights`` count within a slice. A slice without examples is left out, and a
            number outside ``[0, num_slices)`` gives NaN unless ``where`` hides it.
        num_slices: How many there are. It must not be traced.

    Returns:
        The loss, shape ``(...)``, in float32 or wider.

    >>> round(float(dro_loss(jnp.array([0.0, 1.0, 2.0]), 1.0)), 4)
    1.5752
    >>> float(dro_loss(jnp.array([0.0, 1.0, 2.0]), jnp.inf, slices=[0, 0, 1], num_slices=3))
    1.25
    """
    _warn_of_slips(losses, where)
    if weights is not None:
        if jnp.shape(weights)[-1:] != jnp.shape(losses)[-1:]:
            raise ValueError(
                f"weights has shape {jnp.shape(weights)}, but the losses have {jnp.shape(losses)}"
            )
        weights = jnp.broadcast_to(weights, jnp.shape(losses))
        where = _counted(where, weights.shape) & (weights > 0)
    if slices is not None or num_slices is not None:
        losses, totals = slice_means(losses, slices, num_slices, where, weights)
        where = totals > 0
        weights = None
    maximum, gaps, counted = _gaps_to_maximum(losses, where)
    q = _weights(gaps, counted, lam, 1.0 if weights is None else weights)
    if stop_gradient:
        q = jax.lax.stop_gradient(q)
    # Summing gaps, not losses, keeps the gradient exact on tied losses at small λ.
    above = jnp.sum(q * jnp.broadcast_to(gaps, q.shape), axis=-1)
    return jnp.broadcast_to(maximum, above.shape) + above


def dro_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    lam: ArrayLike,
    *,
    where: ArrayLike | None = None,
    stop_gradient: bool = False,
    slices: ArrayLike | None = None,
    num_slices: int | None = None,
) -> Array:
    """`dro_loss` of the softmax cross-entropies of a batch.

    Args:
        logits: Shape ``(..., N, C)``.
        labels: Integer classes of shape ``(..., N)``, or floating-point target probabilities of
            the logits' shape. A class outside ``[0, C)`` gives NaN unless ``where`` hides it.
        lam: As in `dro_loss`.
        where: Booleans that broadcast to ``(..., N)``, as in `dro_loss`.
        stop_gradient: As in `dro_loss`.
        slices: With ``num_slices``, as in `dro_loss`.

    Returns:
        The loss, shape ``(...)``.

    >>> logits = jnp.array([[2.0, 0.0], [0.0, 1.0]])
    >>> round(float(dro_cross_entropy(logits, jnp.array([0, 0]), lam=10.0)), 4)
    0.7552
    """
    logits = _at_least_float32(logits)
    labels = jnp.asarray(labels)
    if logits.ndim < 2:
        raise ValueError(f"logits must have shape (..., examples, classes), got {logits.shape}")
    targets = _target_probabilities(labels, logits)
    counted = _counted(where, logits.shape[:-1])[..., None]
    # Hidden rows are replaced before the softmax, since 0 * NaN would poison the gradient.
    log_probs = jax.nn.log_softmax(jnp.where(counted, logits, 0.0))
    targets = jnp.where(counted, targets, 0.0)
    losses = -jnp.sum(targets * jnp.where(targets == 0, 0.0, log_probs), axis=-1)
    return dro_loss(
        losses, lam, where=where, stop_gradient=stop_gradient, slices=slices, num_slices=num_slices
    )


def slice_means(
    losses: ArrayLike,
    slices: ArrayLike | None,
    count: int | None,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """Each slice's mean loss and summed weight, shape ``(..., count)``."""
    if slices is None or not isinstance(count, numbers.Integral) or count < 1:
        raise ValueError(
            "slices needs num_slices, a plain whole number of 1 or more, and vice versa"
        )
    losses = _at_least_float32(losses)
    slices = jnp.asarray(slices)
    if jnp.issubdtype(slices.dtype, jnp.floating) or slices.shape[-1:] != losses.shape[-1:]:
        raise ValueError(
            f"slices must be integers, one for each of the losses {losses.shape}; got "
            f"{slices.dtype} of shape {slices.shape}"
        )
    counted = _counted(where, losses.shape)
    slices = jnp.broadcast_to(slices, losses.shape)
    shares = jnp.where(counted, 1.0 if weights is None else weights, 0.0)
    members = (
        jax.nn.one_hot(slices.astype(jnp.int32), count, dtype=losses.dtype) * shares[..., None]
    )
    is_stray = counted & ((slices < 0) | (slices >= count))
    losses = jnp.where(is_stray, jnp.nan, jnp.where(counted, losses, 0.0))
    totals = members.sum(axis=-2)
    means = (members * losses[..., None]).sum(axis=-2) / jnp.where(totals > 0, totals, 1.0)
    return means, totals + is_stray.any(axis=-1, keepdims=True)


def _warn_of_slips(losses: ArrayLike, where: ArrayLike | None) -> None:
    shape = jnp.asarray(losses).shape
    if len(shape) > 1 and shape[-1] == 1 < shape[-2]:
        message = (
            f"The losses have shape {shape}. Examples are weighed along the last axis, so each is "
            "alone and stays unweighted. Pass losses[..., 0]."
        )
        warnings.warn(message, DreWarning, stacklevel=3)
    if where is not None and jnp.issubdtype(jnp.asarray(where).dtype, jnp.floating):
        message = (
            "where holds floats, and all but 0 count as true. For weights, dro_loss has weights=."
        )
        warnings.warn(message, DreWarning, stacklevel=3)


def _target_probabilities(labels: Array, logits: Array) -> Array:
    rows = logits.shape[:-1]
    classes = logits.shape[-1]
    if jnp.issubdtype(labels.dtype, jnp.floating) and labels.shape == logits.shape:
        return labels
    if jnp.issubdtype(labels.dtype, jnp.integer) and labels.shape in (rows, rows[-1:]):
        labels = jnp.broadcast_to(labels, rows).astype(jnp.int32)
        known = (labels >= 0) & (labels < classes)
        one_hot = jax.nn.one_hot(labels, classes, dtype=logits.dtype)
        return jnp.where(known[..., None], one_hot, jnp.nan)
    raise ValueError(
        f"labels must be integers of shape {rows} or probabilities of shape {logits.shape}, "
        f"got {labels.dtype} of shape {labels.shape}"
    )


def _at_least_float32(values: ArrayLike) -> Array:
    array = jnp.asarray(values)
    return array if array.dtype == jnp.float64 else array.astype(jnp.float32)


def _counted(where: ArrayLike | None, shape: tuple[int, ...]) -> Array:
    mask = jnp.asarray(True if where is None else where, dtype=bool)
    try:
        return jnp.broadcast_to(mask, shape)
    except ValueError:
        raise ValueError(f"where has shape {mask.shape}, but the losses have {shape}") from None


def _gaps_to_maximum(losses: ArrayLike, where: ArrayLike | None) -> tuple[Array, Array, Array]:
    losses = _at_least_float32(losses)
    if losses.ndim == 0:
        raise ValueError("losses must hold one value an example; this is a single number")
    counted = _counted(where, losses.shape)
    maximum = jnp.max(jax.lax.stop_gradient(losses), axis=-1, where=counted, initial=-jnp.inf)
    maximum = jnp.where(counted.any(axis=-1), maximum, 0.0)
    gaps = jnp.where(counted, losses - maximum[..., None], 0.0)
    # XLA may compute a loss twice and round it two ways, and a tiny λ would blow that up.
    top = jnp.argmax(jnp.where(counted, losses, -jnp.inf), axis=-1, keepdims=True)
    is_top = jnp.arange(gaps.shape[-1]).reshape((1,) * (gaps.ndim - 1) + (-1,)) == top
    return maximum, gaps - jax.lax.stop_gradient(jnp.where(is_top | (gaps > 0), gaps, 0)), counted


def _weights(gaps: Array, counted: Array, lam: ArrayLike, prior: ArrayLike = 1.0) -> Array:
    if isinstance(lam, numbers.Real | np.ndarray) and not np.all(np.asarray(lam) >= 0):
        raise ValueError(f"lam must be 0 or more (inf gives the mean), got {lam}")
    lam = jnp.maximum(jnp.asarray(lam, dtype=gaps.dtype), _SMALLEST_LAM)
    try:
        gaps, counted, lam = jnp.broadcast_arrays(gaps, counted, lam[..., None])
    except ValueError:
        raise ValueError(
            f"lam has shape {jnp.shape(lam)}; it must be a scalar or have shape {gaps.shape[:-1]}"
        ) from None
    unnormalised = jnp.where(
        counted, jnp.broadcast_to(prior, gaps.shape) * jnp.exp(gaps / lam), 0.0
    )
    total = unnormalised.sum(axis=-1, keepdims=True)
    return unnormalised / jnp.where(total > 0, total, 1.0)
