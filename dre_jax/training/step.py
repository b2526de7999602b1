"""An image classifier's losses for the core's step, and that step compiled for the devices."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from dre_jax import xla
from dre_jax.config.schema import AugmentConfig
from dre_jax.core.algorithm import Algorithm, Losses, Member, State
from dre_jax.core.leaves import Arrays, Structure
from dre_jax.data.targets import Spec
from dre_jax.data.transforms.augment import augment, mixup, some_patches
from dre_jax.methods.extras import group, with_group
from dre_jax.methods.interface import Clock
from dre_jax.models.network import Network, Variables
from dre_jax.training.losses import batch_sums, smoothed, targets_loss
from dre_jax.training.mesh import DeviceMesh

TOTALS = "totals"  # The group of a member's extras that holds these sums over the epoch:
TOTAL_NAMES = ("examples", "loss", "cross_entropy", "correct")


class Batch(NamedTuple):
    images: Array  # uint8, or a shared trunk's outputs.
    labels: Array  # Classes; or probabilities, in distillation and for several targets.
    rows: Array  # Indices into the training split.
    weights: Array | None = None


# (logits, target probabilities), both (examples, classes) -> (examples,)
ExampleLoss = Callable[[Array, Array], Array]


def classifier_losses(
    network: Network,
    specs: Sequence[Spec],
    loss: ExampleLoss | None,
    changes: AugmentConfig,
    label_smoothing: float,
    dtype: Any,
    interceptor: Callable[..., Any] | None,
    mesh: DeviceMesh,
    offsets: Callable[[Batch], Array] | None = None,
) -> Callable[..., Losses]:
    """The backbone computes in ``dtype``; the state, the masks and the loss stay in float32.

    The loss sees the logits with any ``offsets`` added.
    """

    def losses(params: Arrays, batch: Batch, state: Arrays, key: Array) -> Losses:
        augment_key, mixup_key, dropout_key, _ = jax.random.split(key, 4)
        inputs, targets, weights = mesh.over_data(batch.images), batch.labels, batch.weights
        if network.trunk is None:
            inputs = augment(augment_key, inputs, changes, network.preprocess)
        elif inputs.ndim == 3 and changes.patch_share < 1 and not network.head_parts:
            inputs = some_patches(augment_key, inputs, changes.patch_share)
        if targets.ndim == 1:
            targets = jax.nn.one_hot(targets, network.classes, dtype=jnp.float32)
        targets = smoothed(specs, targets, label_smoothing)
        if changes.mixup:
            inputs, (targets, weights) = mixup(mixup_key, inputs, (targets, weights), changes.mixup)
        inputs = mesh.over_data(inputs.astype(dtype))
        # Flax computes in the widest type that it is given, so biases and scales are cast too.
        variables = Variables({path: _cast(array, dtype) for path, array in params.items()}, state)
        with nn.intercept_methods(interceptor) if interceptor else contextlib.nullcontext():
            logits, state = network.train_pass(variables, inputs, dropout_key)
        sums = batch_sums(specs, logits, targets)
        logits = logits + offsets(batch) if offsets else logits
        values = loss(logits, targets) if loss else targets_loss(specs, logits, targets)
        return Losses(values, state, weights, sums)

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
        return chunk, {name: values[-1] for name, values in logged.items()}

    options = {"donate_argnums": 1, "out_shardings": mesh.member_sharding}
    return xla.tuned_jit(mesh.over_members(member_steps), is_tuned, **options)
