"""A Flax module with its preprocessing and any shared trunk, as functions of flat dictionaries."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from dre_jax import xla
from dre_jax.core.leaves import Arrays
from dre_jax.data.dataset import Split
from dre_jax.data.transforms.preprocess import Preprocessing
from dre_jax.errors import UserError
from dre_jax.models.adapters import SharedTrunk, built_module
from dre_jax.models.counts import kernel_shapes, multiply_adds
from dre_jax.optional import cpu_kernels
from dre_jax.threads import pool

# An optional parameter outside the module, by which boosting weighs its members.
LOGIT_SCALE = "dre_jax_logit_scale"
_CPU_BATCH_PIXELS = 64 * 32 * 32
_ACCELERATOR_BATCH_PIXELS = 1024 * 32 * 32
# A trunk scales its images down at once, and a card gets through small batches before the host.
_ACCELERATOR_TRUNK_PIXELS = 128 * 224 * 224


class Variables(NamedTuple):
    """One member as it predicts, or a trunk."""

    params: Arrays
    batch_stats: Arrays

    @classmethod
    def of(cls, collections: Mapping[str, Any]) -> "Variables":
        return cls(*(flatten_dict(collections.get(name, {}), sep="/") for name in cls._fields))

    def nested(self) -> dict[str, Any]:
        return {name: unflatten_dict(flat, sep="/") for name, flat in self._asdict().items()}


class Outputs(NamedTuple):
    logits: np.ndarray  # (members, examples, classes)
    features: np.ndarray  # (members, examples, width)


class Trunk(NamedTuple):
    module: nn.Module
    variables: Variables
    identity: str | None = None  # If set, it names the outputs, which later runs may reuse.
    # Gives the parameters in a form that only `Network.encode` reads, and faster.
    pack: Callable[[Arrays], Arrays] | None = None


@dataclass(frozen=True, eq=False)
class Network:
    """uint8 images become *inputs* by preprocessing and the trunk; ``module`` is the rest."""

    module: nn.Module
    preprocess: Preprocessing
    classes: int
    trunk: Trunk | None = None
    on_cpu: bool = field(default_factory=xla.on_cpu)
    pretrained: Variables | None = None  # Where training starts, in place of random weights.
    example: Variables | None = None  # A member, whose kernels show their shapes without a trace.
    # The widths of what the head reads, if that is more than the features, which come first.
    head_parts: tuple[int, ...] = ()

    @classmethod
    def of_own(
        cls, module: Any, preprocess: Preprocessing, classes: int, **options: Any
    ) -> "Network":
        """Refuses a module that breaks the backbone contract, before anything is compiled."""
        module = built_module(module, classes)
        if isinstance(module, SharedTrunk):
            bare = cls(module.trunk, preprocess, classes)
            bare._check_call()
            options["trunk"] = Trunk(module.trunk, jax.jit(bare.init)(jax.random.key(0)))
        top = module.top if isinstance(module, SharedTrunk) else module
        network = cls(top, preprocess, classes, **options)
        network._check_call()
        network._check_logits()
        return network

    def __getstate__(self) -> dict[str, Any]:
        """For pickle, without what is compiled."""
        return {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}

    def init(self, key: Array) -> Variables:
        return self.pretrained or Variables.of(self._init_collections(key))

    @functools.cached_property
    def shapes(self) -> Variables:
        return jax.eval_shape(lambda: self.init(jax.random.key(0)))

    @functools.cached_property
    def input_shape(self) -> tuple[int, ...]:
        return jax.eval_shape(self.inputs, self.example_images(1)).shape[1:]

    def inputs(self, batch: Array, trunk: Variables | None = None) -> Array:
        """Of uint8 images. Any other batch holds inputs already, as training keeps them."""
        if batch.dtype != jnp.uint8:
            return batch.astype(jnp.float32)
        pixels = self.preprocess(batch)
        if self.trunk is None:
            return pixels
        variables = (trunk or self.trunk.variables).nested()
        return self.trunk.module.apply(variables, pixels, train=False)  # type: ignore[return-value]

    def train_pass(self, variables: Variables, inputs: Array, key: Array) -> tuple[Array, Arrays]:
        """Logits in training mode, and the new BatchNorm statistics."""
        options: Any = {"train": True, "mutable": ["batch_stats"], "rngs": {"dropout": key}}
        with self._tuned_layers():
            logits, changed = self.module.apply(variables.nested(), inputs, **options)
        return logits.astype(jnp.float32), Variables.of(changed).batch_stats

    def logits(self, variables: Variables, inputs: Array) -> Array:
        params = dict(variables.params)
        scale = params.pop(LOGIT_SCALE, 1.0)
        nested = variables._replace(params=params).nested()
        logits: Any = self.module.apply(nested, inputs, train=False)
        return logits.astype(jnp.float32) * scale

    def outputs(self, variables: Variables, inputs: Array) -> tuple[Array, Array]:
        return self.over_views(functools.partial(self.view_outputs, variables), inputs)

    def over_views(self, outputs: Callable[[Any], Any], inputs: Any) -> Any:
        """The mean of ``outputs`` over the views of the inputs, in NumPy or JAX."""
        if self.views == 1:
            return outputs(inputs)
        return jax.tree.map(lambda a, b: (a + b) / 2, outputs(inputs), outputs(inputs[:, :, ::-1]))

    @property
    def views(self) -> int:
        return 2 if self.preprocess.mirror and self.trunk is None else 1

    def view_outputs(self, variables: Variables, inputs: Array) -> tuple[Array, Array]:
        """Logits, and features: what the module's last `nn.Dense` reads, or else the logits."""
        read = []

        def note(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            if isinstance(context.module, nn.Dense) and context.method_name == "__call__":
                read.append(args[0] if args else kwargs["inputs"])
            return call(*args, **kwargs)

        with nn.intercept_methods(note):
            logits = self.logits(variables, inputs)
        # A layer may also read something other than the examples, such as a table of classes.
        features = [logits, *(each for each in read if each.shape[:1] == inputs.shape[:1])][-1]
        return logits, features.reshape(len(inputs), -1)[:, : self.feature_width].astype(
            jnp.float32
        )

    @property
    def feature_width(self) -> int | None:
        return self.head_parts[0] if self.head_parts else None

    def encode(self, batch: np.ndarray) -> Array:
        """`inputs` of up to `batch_size` images, filled up as by `padded`."""
        batch = padded(batch)
        trunk = self.trunk and self._placed_trunk
        parts = min(len(batch), 1 << (xla.cores().bit_length() - 1))
        if parts == 1 or not self._splits_batches:
            return self.compiled_inputs(batch, trunk)
        encoded = xla.in_32_bits(lambda part: np.asarray(self.compiled_inputs(part, trunk)))
        return jnp.asarray(np.concatenate(list(pool().map(encoded, np.split(batch, parts)))))

    def member_outputs(self, members: Sequence[Variables], batch: np.ndarray) -> Outputs:
        """For up to `batch_size` images."""
        inputs = self.encode(batch)
        each = [self.compiled_outputs(member, inputs) for member in members]
        parts = zip(*jax.device_get(each), strict=True)
        return Outputs(*(np.stack(part)[:, : len(batch)] for part in parts))

    def split_outputs(self, members: Sequence[Variables], split: Split) -> Outputs:
        members = jax.device_put(list(members))
        blocks = [self.member_outputs(members, batch) for batch in split.blocks(self.batch_size)]
        return Outputs(*map(np.hstack, zip(*blocks, strict=True)))

    @functools.cached_property
    def compiled_inputs(self) -> Any:
        return self._compiled(self.inputs)

    @functools.cached_property
    def compiled_outputs(self) -> Any:
        return self._compiled(self.outputs)

    @property
    def batch_size(self) -> int:
        """For prediction: a power of two that suits the device and the image size."""
        height, width, _ = self.preprocess.image_shape
        pixels = self.preprocess.crop_size**2 or height * width
        budget = _ACCELERATOR_TRUNK_PIXELS if self.trunk else _ACCELERATOR_BATCH_PIXELS
        budget = _CPU_BATCH_PIXELS if self.on_cpu else budget
        # Attention over large images is fastest while it stays in a core's cache.
        fewest = 8 if self.has_convolutions else 2 * (xla.cores() if self._splits_batches else 1)
        if self.trunk and self.trunk.pack:  # Its loops take an image at a time.
            fewest *= 4
        return 1 << (int(np.clip(budget // pixels, fewest, 1024)).bit_length() - 1)

    @functools.cached_property
    def has_convolutions(self) -> bool:
        shared = self.trunk.variables.params if self.trunk else {}
        params = (self.example or self.shapes).params
        return any(len(shape) > 2 for shape in kernel_shapes(shared | params).values())

    @functools.cached_property
    def multiply_adds(self) -> dict[str, int]:
        """For one image: those of each of a member's kernels, if it were dense."""
        return multiply_adds(
            lambda params, stats, inputs: self.logits(Variables(params, stats), inputs),
            *self.shapes,
            self.example_inputs(1),
        )

    @functools.cached_property
    def trunk_multiply_adds(self) -> int:
        if self.trunk is None:
            return 0
        by_kernel = multiply_adds(
            lambda params, stats, images: self.inputs(images, Variables(params, stats)),
            *self.trunk.variables,
            self.example_images(1),
        )
        return sum(by_kernel.values())

    @property
    def trunk_parameters(self) -> int:
        return sum(leaf.size for leaf in self.trunk.variables.params.values()) if self.trunk else 0

    def example_images(self, count: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((count, *self.preprocess.image_shape), jnp.uint8)

    def example_inputs(self, count: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((count, *self.input_shape), jnp.float32)

    def _compiled(self, function: Callable[..., Any]) -> Any:
        @functools.wraps(function)
        def tuned(*arguments: Any) -> Any:
            with self._tuned_layers():
                return function(*arguments)

        return xla.tuned_jit(tuned, self.on_cpu and self.has_convolutions)

    def _tuned_layers(self) -> contextlib.AbstractContextManager[Any]:
        cpu = cpu_kernels() if self.on_cpu else None
        return nn.intercept_methods(cpu.prediction_layers) if cpu else contextlib.nullcontext()

    @property
    def _splits_batches(self) -> bool:
        """A transformer's operations are too small to share out, so a core takes whole images."""
        return self.on_cpu and self.trunk is not None and not self.has_convolutions

    @functools.cached_property
    def _placed_trunk(self) -> Variables:
        assert self.trunk is not None
        params, stats = self.trunk.variables
        params = self.trunk.pack(params) if self.trunk.pack else params
        return jax.device_put(Variables(params, stats))

    def _init_collections(self, key: Array) -> Mapping[str, Any]:
        inputs = jnp.zeros((1, *self.input_shape), jnp.float32)
        return self.module.init({"params": key, "dropout": key}, inputs, train=True)

    def _check_call(self) -> None:
        name = type(self.module).__name__
        if not isinstance(self.module, nn.Module):
            raise UserError(f"module must be an instance of flax.linen.Module; got {name}.")
        try:
            collections = jax.eval_shape(lambda: self._init_collections(jax.random.key(0)))
        except Exception as error:  # It is the user's code, and may raise anything.
            raise UserError(
                f"{name} cannot be called as module(images, train=...) on inputs of shape "
                f"{self.input_shape}: {error}"
            ) from error
        others = set(collections) - set(Variables._fields)
        if others:
            raise UserError(f"{name} may use only params and batch_stats, not {sorted(others)}.")

    def _check_logits(self) -> None:
        name = type(self.module).__name__
        if not kernel_shapes(self.shapes.params):
            raise UserError(f"{name} has no parameter named 'kernel', so nothing can be masked.")
        shape = jax.eval_shape(self.logits, self.shapes, self.example_inputs(2)).shape
        if shape != (2, self.classes):
            raise UserError(
                f"{name} must return one logit for each of the {self.classes} classes, but for 2 "
                f"images it returns shape {shape}."
            )


def padded(batch: np.ndarray) -> np.ndarray:
    """The batch filled up to a power of two, which leaves few batch sizes to compile."""
    missing = (1 << (len(batch) - 1).bit_length()) - len(batch)
    return np.pad(batch, [(0, missing)] + [(0, 0)] * (batch.ndim - 1)) if missing else batch
