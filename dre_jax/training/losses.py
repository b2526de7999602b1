"""The loss of a model whose targets are several, or ordered."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from dre_jax.data.targets import Spec, columns


def ordinal_loss(logits: Array, targets: Array) -> Array:
    """The cross-entropy of "is the grade above k?", summed over k. A far miss fails more of them.

    Like the plain cross-entropy, it is least at the true probabilities.
    """
    is_above = np.tri(logits.shape[1], logits.shape[1] - 1, -1, bool)  # (grades, questions)
    log_probs = jax.nn.log_softmax(logits)[:, :, None]
    sides = (
        (targets @ side.astype(np.float32)) * jax.nn.logsumexp(log_probs, axis=1, where=side[None])
        for side in (is_above, ~is_above)
    )
    return -sum(sides, jnp.zeros(())).sum(axis=1)


def parts(specs: Sequence[Spec], *arrays: Array) -> list[tuple[Array, ...]]:
    """Each target's columns of arrays that are laid out like the logits."""
    return [tuple(array[:, each] for array in arrays) for each in columns(specs)]


def targets_loss(specs: Sequence[Spec], logits: Array, targets: Array) -> Array:
    """The mean over the targets. One that is unknown has only zeros, and adds nothing."""
    each = (ordinal_loss if s.kind == "grade" else optax.softmax_cross_entropy for s in specs)
    losses = [loss(*part) for loss, part in zip(each, parts(specs, logits, targets), strict=True)]
    return jnp.stack(losses).mean(axis=0)


def smoothed(specs: Sequence[Spec], targets: Array, share: float) -> Array:
    each = (part for (part,) in parts(specs, targets))
    return jnp.hstack([(1 - share) * t + share * t.mean(axis=1, keepdims=True) for t in each])


def batch_sums(specs: Sequence[Spec], logits: Array, targets: Array) -> dict[str, Array]:
    """The cross-entropy and the right answers, as means over each example's known targets."""
    pairs = parts(specs, logits, targets)
    is_known = jnp.stack([t.any(axis=1) for _, t in pairs])
    values = {
        "cross_entropy": [optax.softmax_cross_entropy(*pair) for pair in pairs],
        "correct": [z.argmax(axis=1) == t.argmax(axis=1) for z, t in pairs],
    }
    shares = is_known / jnp.maximum(is_known.sum(axis=0, keepdims=True), 1)
    return {name: jnp.sum(shares * jnp.stack(each)) for name, each in values.items()}
