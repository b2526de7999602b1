"""The optimisers that a config can name. They take their rate from the step's clock."""

from typing import Any

import jax
import optax

from dre_jax.methods.interface import Clock

_EPSILON = 1e-12  # Many scores on a pretrained network have gradients below Optax's 1e-8.


def named_optimizer(
    name: str, momentum: float, nesterov: bool, weight_decay: float
) -> optax.GradientTransformation:
    # The parts' names are in the checkpoint's keys.
    decay = ("decay", optax.add_decayed_weights(weight_decay))
    rate = ("rate", optax.GradientTransformationExtraArgs(optax.identity().init, _descend))  # type: ignore[arg-type]
    if name == "sgd":
        return optax.named_chain(decay, ("momentum", optax.trace(momentum, nesterov)), rate)
    adam = optax.scale_by_adam(momentum, eps=_EPSILON, nesterov=nesterov)
    return optax.named_chain(("adam", adam), decay, rate)


def _descend(updates: Any, state: Any, params: Any = None, *, clock: Clock, **_: Any) -> Any:
    return jax.tree.map(lambda update: -clock.learning_rate * update, updates), state
