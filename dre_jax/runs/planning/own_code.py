"""Checking a user's own code. A run cannot store it, and so stores fingerprints."""

import hashlib
import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dre_jax import terminal
from dre_jax.config.own_code import imported, is_code
from dre_jax.errors import UserError
from dre_jax.methods.table import method_entry
from dre_jax.models.behaviour import ends_in_softmax, module_outputs
from dre_jax.models.network import Network
from dre_jax.training.step import ExampleLoss
from dre_jax.training.trainer import Trainer

_PROBE_EXAMPLES = _PROBE_STEPS = 4


def check_own_code(trainer: Trainer) -> None:
    code = trainer.code
    name = trainer.config.method.name
    if code.module is not None and ends_in_softmax(trainer.network):
        terminal.warn(
            "module ends in a softmax, and the loss applies another, so it will learn badly and "
            "never be confident. Return the values from before the softmax."
        )
    if code.optimizer is not None and method_entry(trainer.config.method).sets_rates:
        raise UserError(f"{name} sets its own learning rates, so use train.optimizer with it.")
    if code.optimizer is not None:
        try:
            jax.eval_shape(lambda: _optimizer_probe(trainer))
        except Exception as error:  # It is the user's code, and may raise anything.
            raise UserError(
                "optimizer must be an Optax optimiser, such as optax.adam(1e-3), or a function "
                f"from the number of steps to one. This one failed: {error}"
            ) from error
    if code.loss is not None:
        advice = (
            "loss(logits, targets) gets two arrays of shape (examples, classes), the second of "
            "probabilities, and must return one loss an example."
        )
        try:
            shape = _loss_probe(code.loss, len(trainer.data.targets[0].class_names)).shape
        except Exception as error:
            raise UserError(f"{advice} This one failed: {error}") from error
        if shape != (_PROBE_EXAMPLES,):
            raise UserError(f"{advice} For {_PROBE_EXAMPLES} examples it returns shape {shape}.")


def code_fingerprints(trainer: Trainer) -> dict[str, Any]:
    """Functions have no stable text, so they are known by what they give for fixed inputs."""
    code = trainer.code
    return {
        "module": None if code.module is None else _module_fingerprint(trainer.network),
        "method": _source_digest(trainer.config.method.name),
        "module_outputs": code.module and module_outputs(trainer.network),
        "optimizer": code.optimizer and jax.jit(lambda: _optimizer_probe(trainer))().tolist(),
        "loss": code.loss
        and _loss_probe(code.loss, len(trainer.data.targets[0].class_names)).tolist(),
    }


def _source_digest(name: str) -> str | None:
    """Of a method's own function. A change in what that calls is not seen."""
    if not is_code(name):
        return None
    source = inspect.getsource(getattr(imported(name), "build", imported(name)))
    return hashlib.sha256(source.encode()).hexdigest()


def _module_fingerprint(network: Network) -> str:
    shapes = jax.tree.map(lambda leaf: str(leaf.shape), network.shapes)
    plain = {
        name: value
        for name, value in sorted(vars(network.module).items())
        if isinstance(value, bool | int | float | str) and not name.startswith("_")
    }
    digest = hashlib.sha256(ascii((tuple(shapes), plain)).encode())
    for leaf in jax.tree.leaves(network.trunk and network.trunk.variables):
        digest.update(np.asarray(leaf, np.float16).tobytes())
    return digest.hexdigest()


def _loss_probe(loss: ExampleLoss, classes: int) -> jax.Array:
    logits = 3 * jnp.sin(jnp.arange(_PROBE_EXAMPLES * classes)).reshape(-1, classes)
    return jnp.asarray(loss(logits, jax.nn.one_hot(jnp.arange(len(logits)) % classes, classes)))


def _optimizer_probe(trainer: Trainer) -> jax.Array:
    """The sizes of the first updates to a tree with the model's paths and tiny arrays."""
    state = trainer.state_shapes
    optimizer = trainer.optimizer
    tiny = {
        path: jnp.ones((2,) * (value.ndim - 1)) for path, value in state.members.trained.items()
    }
    params = state.structure.part(tiny)

    def squares(tree: Any) -> jax.Array:
        return jnp.stack([jnp.sum(leaf**2) for leaf in jax.tree.leaves(tree)]).sum()

    def update(value: Any, scale: jax.Array) -> tuple[Any, jax.Array]:
        gradients = jax.tree.map(lambda leaf: scale * leaf, params)
        extra = {"value": squares(params), "grad": gradients, "value_fn": squares}
        updates, value = optax.with_extra_args_support(optimizer).update(
            gradients, value, params, **extra
        )
        return value, squares(updates) ** 0.5

    return jax.lax.scan(update, optimizer.init(params), 0.3 ** jnp.arange(_PROBE_STEPS))[1]
