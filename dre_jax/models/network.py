"""A Flax module with its preprocessing, as functions of flat dictionaries."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from dre_jax import xla
from dre_jax.core.draws import Arrays, kernel_shapes
from dre_jax.data.dataset import Split
from dre_jax.data.preprocess import Preprocessing
from dre_jax.errors import UserError
from dre_jax.models.counts import multiply_adds

# An optional parameter outside the module, by which boosting weighs its members.
LOGIT_SCALE = "dre_jax_logit_scale"
_CPU_BATCH_PIXELS = 64 * 32 * 32
_ACCELERATOR_BATCH_PIXELS = 1024 * 32 * 32


class Variables(NamedTuple):
    """One member as it predicts."""

    params: Arrays
    batch_stats: Arrays


@dataclass(frozen=True, eq=False)
class Network:
    module: nn.Module
    preprocess: Preprocessing
    classes: int

    def init(self, key: Array) -> Variables:
        variables = self._init_collections(key)
        return Variables(
            *(flatten_dict(variables.get(name, {}), sep="/") for name in Variables._fields)
        )

    @functools.cached_property
    def shapes(self) -> Variables:
        return jax.eval_shape(lambda: self.init(jax.random.key(0)))

    def train_pass(self, variables: Variables, inputs: Array, key: Array) -> tuple[Array, Arrays]:
        """Logits of preprocessed inputs in training mode, and the new BatchNorm statistics."""
        logits, changed = self.module.apply(
            _nested(variables), inputs, train=True, mutable=["batch_stats"], rngs={"dropout": key}
        )
        return logits.astype(jnp.float32), flatten_dict(changed.get("batch_stats", {}), sep="/")

    def forward(self, variables: Variables, images: Array) -> Array:
        """Logits of uint8 images."""
        return self.logits(variables, self.preprocess(images))

    def logits(self, variables: Variables, inputs: Array) -> Array:
        params = dict(variables.params)
        scale = params.pop(LOGIT_SCALE, 1.0)
        logits: Any = self.module.apply(
            _nested(variables._replace(params=params)), inputs, train=False
        )
        return logits.astype(jnp.float32) * scale

    def member_logits(self, members: Sequence[Variables], batch: np.ndarray) -> np.ndarray:
        """Logits (members, examples, classes) of up to `batch_size` images."""
        images = jnp.asarray(padded(batch))
        logits = [self._compiled_forward(member, images) for member in members]
        return np.stack(jax.device_get(logits))[:, : len(batch)]

    def split_logits(self, members: Sequence[Variables], split: Split) -> np.ndarray:
        members, batches = jax.device_put(list(members)), split.blocks(self.batch_size)
        return np.concatenate([self.member_logits(members, batch) for batch in batches], axis=1)

    @property
    def batch_size(self) -> int:
        """For prediction: a power of two that suits the device and the image size."""
        height, width, _ = self.preprocess.image_shape
        pixels = self.preprocess.crop_size**2 or height * width
        budget = _CPU_BATCH_PIXELS if xla.on_cpu() else _ACCELERATOR_BATCH_PIXELS
        return 1 << (int(np.clip(budget // pixels, 8, 1024)).bit_length() - 1)

    @functools.cached_property
    def multiply_adds(self) -> dict[str, int]:
        """Each dense kernel's multiply-adds for one image."""
        return multiply_adds(
            lambda params, stats, images: self.forward(Variables(params, stats), images),
            *self.shapes,
            self.example_images(1),
        )

    def check(self) -> None:
        """Refuse a module that breaks the backbone contract, before anything is compiled."""
        name = type(self.module).__name__
        if not isinstance(self.module, nn.Module):
            raise UserError(f"module must be an instance of flax.linen.Module; got {name}.")
        try:
            collections = jax.eval_shape(lambda: self._init_collections(jax.random.key(0)))
        except Exception as error:  # It is the user's code, and may raise anything.
            raise UserError(
                f"{name} cannot be called as module(images, train=...) on images of shape "
                f"{self.preprocess.image_shape}: {error}"
            ) from error
        if others := set(collections) - set(Variables._fields):
            raise UserError(f"{name} may use only params and batch_stats, not {sorted(others)}.")
        if not kernel_shapes(self.shapes.params):
            raise UserError(f"{name} has no parameter named 'kernel', so nothing can be masked.")
        shape = jax.eval_shape(self.forward, self.shapes, self.example_images(2)).shape
        if shape != (2, self.classes):
            raise UserError(
                f"{name} must return one logit for each of the {self.classes} classes, but for 2 "
                f"images it returns shape {shape}."
            )

    def example_images(self, count: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((count, *self.preprocess.image_shape), jnp.uint8)

    def _init_collections(self, key: Array) -> Mapping[str, Any]:
        inputs = self.preprocess(jnp.zeros((1, *self.preprocess.image_shape), jnp.uint8))
        return self.module.init({"params": key, "dropout": key}, inputs, train=True)

    @functools.cached_property
    def _compiled_forward(self) -> Any:
        return xla.tuned_jit(self.forward)


def padded(batch: np.ndarray) -> np.ndarray:
    """The batch filled up to a power of two, which leaves few batch sizes to compile."""
    missing = (1 << (len(batch) - 1).bit_length()) - len(batch)
    return np.pad(batch, ((0, missing), (0, 0), (0, 0), (0, 0))) if missing else batch


def _nested(variables: Variables) -> dict[str, Any]:
    return {name: unflatten_dict(flat, sep="/") for name, flat in variables._asdict().items()}
