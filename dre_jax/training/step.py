"""One member's training step, vmapped over a chunk of members."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

from dre_jax import xla
from dre_jax.config.schema import Config, TrainConfig
from dre_jax.core.draws import Arrays
from dre_jax.data.augment import augment, mixup
from dre_jax.methods.interface import Clock, Member, Method, Moment, Stream, key_for
from dre_jax.models.network import Network, Variables
from dre_jax.training import hardware
from dre_jax.training.mesh import Layout

TOTALS = ("examples", "loss", "cross_entropy", "correct")


class Batch(NamedTuple):
    images: Array  # uint8
    labels: Array  # Classes, or probabilities in distillation.
    rows: Array  # Indices into the training split.


Step = Callable[[Arrays, Member, Batch, Clock], tuple[Member, Arrays]]


def make_step(config: Config, network: Network, method: Method, layout: Layout) -> Step:
    """The compiled step: (shared, chunk, its batches, clock) -> chunk, diagnostics.

    The chunk's buffers are donated. The backbone computes in the config's precision; the state,
    the masks and the loss stay in float32. If the clock has an axis of several steps, the batches
    have it after the member axis, and all those steps are taken.
    """
    dtype = hardware.compute_dtype(config.train.precision)
    # The compiler could not split the CPU's kernels along the data axis.
    interceptor = hardware.layer_interceptor(config.train.cpu_kernels and layout.data_devices == 1)

    def member_step(
        shared: Arrays, member: Member, batch: Batch, clock: Clock
    ) -> tuple[Member, Arrays]:
        key = key_for(config.seed, Stream.STEP, member.id, clock.step)
        augment_key, mixup_key, dropout_key, method_key = jax.random.split(key, 4)
        moment = Moment(clock, method_key, batch.rows)
        images = layout.over_data(batch.images)
        inputs = augment(augment_key, images, config.augment, network.preprocess)
        targets = batch.labels
        if targets.ndim == 1:
            targets = jax.nn.one_hot(targets, network.classes, dtype=jnp.float32)
        targets = optax.smooth_labels(targets, config.train.label_smoothing)
        if config.augment.mixup:
            inputs, targets = mixup(mixup_key, inputs, targets, config.augment.mixup)
        inputs = layout.over_data(inputs.astype(dtype))

        def objective(weights: Arrays, trained: Arrays) -> tuple[Array, Any]:
            variables = Variables(_cast(weights, dtype), member.batch_stats)
            with nn.intercept_methods(interceptor) if interceptor else contextlib.nullcontext():
                logits, batch_stats = network.train_pass(variables, inputs, dropout_key)
            losses = optax.softmax_cross_entropy(logits, targets)
            loss, logged = method.loss(losses, member._replace(trained=trained), moment)
            return loss, (logits, losses, batch_stats, logged)

        weights, to_trained = jax.vjp(
            lambda trained: method.weights(shared, member._replace(trained=trained), moment),
            member.trained,
        )
        # The two gradients are kept apart because methods that regrow weights need the dense one.
        differentiate = jax.value_and_grad(objective, argnums=(0, 1), has_aux=True)
        (loss, outputs), (dense_gradients, penalty_gradients) = differentiate(
            weights, member.trained
        )
        logits, losses, batch_stats, logged = outputs
        gradients = jax.tree.map(jnp.add, to_trained(dense_gradients)[0], penalty_gradients)
        trained, velocity = _sgd(config.train, member, gradients, clock)

        added = {
            "examples": len(losses),
            "loss": loss * len(losses),
            "cross_entropy": losses.sum(),
            "correct": jnp.sum(logits.argmax(axis=-1) == targets.argmax(axis=-1)),
        }
        totals = {name: member.totals[name] + added[name] for name in TOTALS}
        member = member._replace(
            trained=trained, velocity=velocity, batch_stats=batch_stats, totals=totals
        )
        return method.update(member, dense_gradients, moment), {"loss": loss, **logged}

    def member_steps(
        shared: Arrays, member: Member, batch: Batch, clock: Clock
    ) -> tuple[Member, Arrays]:
        if jnp.ndim(clock.step) == 0:
            return member_step(shared, member, batch, clock)
        member, logged = jax.lax.scan(
            lambda own, each: member_step(shared, own, *each), member, (batch, clock)
        )
        return member, {name: values[-1] for name, values in logged.items()}

    step = layout.over_members(jax.vmap(member_steps, in_axes=(None, 0, 0, None)))
    return xla.tuned_jit(step, donate_argnums=1, out_shardings=layout.member_sharding)


def _cast(weights: Arrays, dtype: Any) -> Arrays:
    # Flax computes in the widest type that it is given, so biases and scales are cast too.
    return {path: array.astype(dtype) for path, array in weights.items()}


def _sgd(
    config: TrainConfig, member: Member, gradients: Arrays, clock: Clock
) -> tuple[Arrays, Arrays]:
    gradients = {
        path: gradient + config.weight_decay * member.trained[path]
        for path, gradient in gradients.items()
    }
    # The velocity is stored bare, so that checkpoints do not depend on Optax's classes.
    direction, state = optax.trace(config.momentum, config.nesterov).update(
        gradients, optax.TraceState(member.velocity)
    )
    updates = jax.tree.map(lambda array: -clock.learning_rate * array, direction)
    return optax.apply_updates(member.trained, updates), state.trace
