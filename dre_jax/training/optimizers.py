"""The optimisers that a config can name. They take their rate from the step's clock."""

from typing import Any

import jax
import optax

from dre_jax.methods.interface import Clock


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
