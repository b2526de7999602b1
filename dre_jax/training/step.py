"""An image classifier's losses for the core's step, and that step compiled for the devices."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from dre_jax import xla
from dre_jax.config.schema import AugmentConfig
from dre_jax.core.algorithm import Algorithm, Losses, Member, State
from dre_jax.core.leaves import Arrays, Structure
from dre_jax.data.targets import Target, columns, one_hot
from dre_jax.data.transforms.augment import augment, mixup, some_patches
from dre_jax.methods.interface import Clock, group, with_group
from dre_jax.models.network import Network, Variables
from dre_jax.training.mesh import TOTALS, DeviceMesh

_PATCH_SHARE = 0.25  # Of a pretrained transformer's, that a step of whole blocks sees.


class Batch(NamedTuple):
    images: Array  # uint8, or a shared trunk's outputs.
    labels: Array  # Each target's class; or in distillation, probabilities like the logits.
    rows: Array  # Indices into the training split.
    weights: Array | None = None


# (logits, target probabilities), both (examples, classes) -> (examples,)
ExampleLoss = Callable[[Array, Array], Array]


def classifier_losses(
    network: Network,
    targets: Sequence[Target],
    loss: ExampleLoss | None,
    changes: AugmentConfig,
    label_smoothing: float,
    dtype: Any,
    interceptors: Sequence[Callable[..., Any] | None],
    mesh: DeviceMesh,
    offsets: Callable[[Batch], Array] | None = None,
) -> Callable[..., Losses]:
    """The backbone computes in ``dtype``; the state, the masks and the loss stay in float32.

    The loss sees the logits with any ``offsets`` added.
    """

    def losses(params: Arrays, batch: Batch, state: Arrays, key: Array) -> Losses:
        augment_key, mixup_key, dropout_key, _ = jax.random.split(key, 4)
        inputs = mesh.over_data(batch.images)
        wanted = batch.labels
        weights = batch.weights
        if network.trunk is None:
            inputs = augment(augment_key, inputs, changes, network.preprocess)
        elif inputs.ndim == 3 and network.pretrained and not network.head_parts:
            inputs = some_patches(augment_key, inputs, _PATCH_SHARE)
        if jnp.issubdtype(wanted.dtype, jnp.integer):
            wanted = one_hot(targets, wanted.reshape(len(wanted), -1))
        wanted = smoothed(targets, wanted, label_smoothing)
        if changes.mixup:
            inputs, (wanted, weights) = mixup(mixup_key, inputs, (wanted, weights), changes.mixup)
        inputs = mesh.over_data(inputs.astype(dtype))
        # Flax computes in the widest type that it is given, so biases and scales are cast too.
        variables = Variables({path: _cast(array, dtype) for path, array in params.items()}, state)
        with contextlib.ExitStack() as stack:
            for interceptor in filter(None, interceptors):
                stack.enter_context(nn.intercept_methods(interceptor))
            logits, state = network.train_pass(variables, inputs, dropout_key)
        sums = batch_sums(targets, logits, wanted)
        logits = logits + offsets(batch) if offsets else logits
        values = targets_loss(targets, logits, wanted, loss)
        return Losses(values, state, weights, sums | {"logits": logits, "targets": wanted})

    return losses


def _cast(weights: Array, dtype: Any) -> Array:
    # Passed on flat, or XLA would transpose the scores and momentum too into cuDNN's layout.
    return jax.lax.optimization_barrier(weights.astype(dtype).ravel()).reshape(weights.shape)


def compiled_step(
    algorithm: Algorithm, structure: Structure, key: Any, mesh: DeviceMesh, is_tuned: bool
) -> Any:
    """(frozen, a chunk of members, their batches, clock) -> the chunk, and metrics to log.

    The chunk's buffers are donated. If the clock has an axis of several steps, the batches have it
    after the member axis, and all those steps are taken. ``key`` gives the random key.
    """

    def one_step(
        frozen: Arrays, chunk: Member, batch: Batch, clock: Clock
    ) -> tuple[Member, Arrays]:
        state = State(jnp.asarray(clock.step), structure, frozen, chunk)
        state, info = algorithm.step(key(), state, batch, clock=clock)
        examples = batch.rows.shape[-1]
        added = info.aux | {"examples": examples, "loss": info.loss * examples}
        totals = {name: total + added[name] for name, total in group(chunk, TOTALS).items()}
        return with_group(state.members, TOTALS, totals), {"loss": info.loss, **info.figures}

    def member_steps(
        frozen: Arrays, chunk: Member, batch: Batch, clock: Clock
    ) -> tuple[Member, Arrays]:
        if jnp.ndim(clock.step) == 0:
            return one_step(frozen, chunk, batch, clock)
        by_step = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), batch), clock
        chunk, logged = jax.lax.scan(
            lambda carry, each: one_step(frozen, carry, *each), chunk, by_step
        )
        return chunk, {name: values.mean(axis=0) for name, values in logged.items()}

    options = {"donate_argnums": 1, "out_shardings": mesh.member_sharding}
    return xla.tuned_jit(mesh.over_members(member_steps), is_tuned, **options)


def ordinal_loss(logits: Array, wanted: Array) -> Array:
    """The cross-entropy of "is the grade above k?", summed over k. A far miss fails more of them.

    Like the plain cross-entropy, it is least at the true probabilities.
    """
    is_above = np.tri(logits.shape[1], logits.shape[1] - 1, -1, bool)  # (grades, questions)
    log_probs = jax.nn.log_softmax(logits)[:, :, None]
    sides = (
        (wanted @ side.astype(np.float32)) * jax.nn.logsumexp(log_probs, axis=1, where=side[None])
        for side in (is_above, ~is_above)
    )
    return -sum(sides, jnp.zeros(())).sum(axis=1)


def parts(targets: Sequence[Target], *arrays: Array) -> list[tuple[Array, ...]]:
    """Each target's columns of arrays that are laid out like the logits."""
    return [tuple(array[:, each] for array in arrays) for each in columns(targets)]


def targets_loss(
    targets: Sequence[Target], logits: Array, wanted: Array, own: ExampleLoss | None = None
) -> Array:
    """The mean over the targets. One that is unknown has only zeros, and adds nothing."""
    losses = []
    for target, (scores, own_part) in zip(targets, parts(targets, logits, wanted), strict=True):
        loss = own or (ordinal_loss if target.kind == "grade" else optax.softmax_cross_entropy)
        losses.append(jnp.where(own_part.any(axis=1), loss(scores, own_part), 0))
    return jnp.stack(losses).mean(axis=0)


def smoothed(targets: Sequence[Target], wanted: Array, share: float) -> Array:
    each = (part for (part,) in parts(targets, wanted))
    return jnp.hstack([(1 - share) * t + share * t.mean(axis=1, keepdims=True) for t in each])


def batch_sums(targets: Sequence[Target], logits: Array, wanted: Array) -> dict[str, Array]:
    """The cross-entropy and the right answers, as means over each example's known targets."""
    pairs = parts(targets, logits, wanted)
    is_known = jnp.stack([t.any(axis=1) for _, t in pairs])
    values = {
        "cross_entropy": [optax.softmax_cross_entropy(*pair) for pair in pairs],
        "correct": [z.argmax(axis=1) == t.argmax(axis=1) for z, t in pairs],
    }
    shares = is_known / jnp.maximum(is_known.sum(axis=0, keepdims=True), 1)
    return {name: jnp.sum(shares * jnp.stack(each)) for name, each in values.items()}


def named_optimizer(
    name: str, momentum: float, nesterov: bool, weight_decay: float, is_pretrained: bool
) -> optax.GradientTransformation:
    # The parts' names are in the checkpoint's keys.
    decay = ("decay", optax.add_decayed_weights(weight_decay))
    rate = ("rate", optax.GradientTransformationExtraArgs(optax.identity().init, _descend))  # type: ignore[arg-type]
    if name == "sgd":
        return optax.named_chain(decay, ("momentum", optax.trace(momentum, nesterov)), rate)
    # Many scores on a pretrained network have gradients below the usual epsilon.
    adam = optax.scale_by_adam(momentum, eps=1e-12 if is_pretrained else 1e-8, nesterov=nesterov)
    return optax.named_chain(("adam", adam), decay, rate)


def _descend(updates: Any, state: Any, params: Any = None, *, clock: Clock, **_: Any) -> Any:
    return jax.tree.map(lambda update: -clock.learning_rate * update, updates), state
