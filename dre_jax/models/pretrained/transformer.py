"""DINOv2 (Oquab et al. 2024) and ViT (Dosovitskiy et al. 2021), as `transformers` saves them."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array
from PIL import Image

from dre_jax import xla
from dre_jax.models.layers import attention
from dre_jax.models.pretrained.family import Family, Pixels, Span, Tensors, channels_last
from dre_jax.optional import cpu_kernels

# Our name for each layer of a block, and DINOv2's and ViT's.
_LAYERS = {
    "attention_norm": ("norm1", "layernorm_before"),
    **{name: (f"attention.attention.{name}",) for name in ("query", "key", "value")},
    "attention_out": ("attention.output.dense",),
    "mlp_norm": ("norm2", "layernorm_after"),
    "mlp_in": ("mlp.fc1", "intermediate.dense"),
    "mlp_out": ("mlp.fc2", "output.dense"),
}
_PACKED = "packed"
_GAINS = {"attention_gain": "layer_scale1.lambda1", "mlp_gain": "layer_scale2.lambda1"}


def gelu(x: Array) -> Array:
    return x * (1 + jax.lax.erf(x / math.sqrt(2))) / 2  # nn.gelu's erfc is slower.


class Block(nn.Module):
    heads: int
    hidden: int
    epsilon: float

    @nn.compact
    def __call__(self, x: Array, patch_weight: float) -> Array:
        """Each patch stands for ``patch_weight`` of them."""
        if self.has_variable("params", _PACKED):
            packed: Any = self.get_variable("params", _PACKED)
            return cpu_kernels().packed_block(packed, x, self.heads, self.epsilon)
        # Tokens are the rows of one matrix, since plain products are the fastest on a CPU.
        (batch, tokens, width) = x.shape
        rows = x.reshape(-1, x.shape[-1])

        def normed(name: str, rows: Array) -> Array:
            return nn.LayerNorm(self.epsilon, use_fast_variance=False, name=name)(rows)

        def gain(name: str) -> Array:
            return self.param(name, nn.initializers.ones, (width,))[None]

        def by_head(name: str, rows: Array) -> Array:
            return nn.Dense(width, name=name)(rows).reshape(batch, tokens, self.heads, -1)

        y = normed("attention_norm", rows)
        query, key, value = (by_head(name, y) for name in ("query", "key", "value"))
        bias = None
        if patch_weight != 1:
            bias = -math.log(patch_weight) * jnp.eye(1, tokens, dtype=x.dtype)
        y = attention(query, key, value, bias).reshape(rows.shape)
        rows += gain("attention_gain") * nn.Dense(width, name="attention_out")(y)
        y = gelu(nn.Dense(self.hidden, name="mlp_in")(normed("mlp_norm", rows)))
        rows += gain("mlp_gain") * nn.Dense(width, name="mlp_out")(y)
        return rows.reshape(x.shape)


class Transformer(Span):
    """Its features are the class token beside the mean of the patch tokens."""

    blocks: int
    width: int
    heads: int
    hidden: int
    patch: int
    epsilon: float

    @property
    def side_step(self) -> int:
        return self.patch

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(side // self.patch for side in self.size)

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        for part in self.parts:
            if part == 0:
                x = self.tokens(x)
            elif part <= self.blocks:
                # Training sees a sample of the patches, beside which the class token would loom.
                patch_weight = math.prod(self.grid) / (x.shape[1] - 1)
                x = self.block(part)(x, patch_weight)
            else:
                x = nn.LayerNorm(self.epsilon, use_fast_variance=False, name="norm")(x)
                x = jnp.concatenate([x[:, 0], x[:, 1:].mean(axis=1)], axis=-1)
        return self.headed(x)

    @nn.nowrap
    def block(self, number: int) -> Block:
        return Block(self.heads, self.hidden, self.epsilon, name=f"block{number}")

    def tokens(self, images: Array) -> Array:
        batch = len(images)
        (rows, columns) = self.grid
        patches = images.reshape(batch, rows, self.patch, columns, -1).transpose(0, 1, 3, 2, 4)
        x = nn.Dense(self.width, name="patches")(patches.reshape(batch * rows * columns, -1))
        x = jnp.pad(x.reshape(batch, rows * columns, -1), ((0, 0), (1, 0), (0, 0)))
        # The first position holds the class token too.
        return x + self.param("positions", nn.initializers.zeros, x.shape[1:])[None]


def packing(module: Transformer) -> Callable[[Any], Any] | None:
    """What turns the blocks among some parameters into integers, if this machine has the loops."""

    cpu = cpu_kernels() if xla.on_cpu() else None
    pack_block: Any = cpu and cpu.block_packing(module.width, module.heads, module.hidden)

    def pack(params: Mapping[str, Any]) -> dict[str, Any]:
        nested = unflatten_dict(params, sep="/")
        for name in [name for name in nested if name.startswith("block")]:
            block = flatten_dict(nested[name], sep="/")
            nested[name] = {_PACKED: pack_block(block)}
        return flatten_dict(nested, sep="/")

    return pack if pack_block else None


def _layout(config: Mapping[str, Any]) -> dict[str, Any] | None:
    is_plain = config.get("hidden_act", "gelu") == "gelu" and not config.get("use_swiglu_ffn")
    if config.get("model_type") not in ("dinov2", "vit") or not is_plain:
        return None
    width = config["hidden_size"]
    is_dino = config["model_type"] == "dinov2"
    return {
        "blocks": config["num_hidden_layers"],
        "width": width,
        "heads": config["num_attention_heads"],
        "hidden": int(width * config["mlp_ratio"]) if is_dino else config["intermediate_size"],
        "patch": config["patch_size"],
        "epsilon": config["layer_norm_eps"],
    }


def _pixels(read: Callable[[str], Any]) -> Pixels:
    settings = read("preprocessor_config.json")
    size = settings["crop_size" if settings.get("do_center_crop") else "size"]
    # The makers read (pixels * factor - mean) / std, and we (pixels / 255 - mean) / std.
    factor = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    levels = (
        (settings["image_mean"], settings["image_std"])
        if settings.get("do_normalize", True)
        else (0, 1)
    )
    mean, std = (tuple((np.resize(each, 3) / round(255 * factor, 9)).tolist()) for each in levels)
    resample = Image.Resampling(settings.get("resample", 2)).name.lower()
    return Pixels(size if isinstance(size, int) else min(size.values()), mean, std, resample)


def _parameters(tensors: Tensors, module: Transformer) -> dict[str, np.ndarray]:
    # A network saved with a classifier has its family's name before each of these.
    tensors = {k.removeprefix("vit.").removeprefix("dinov2."): v for k, v in tensors.items()}
    layers = {"patches": "embeddings.patch_embeddings.projection", "norm": "layernorm"}
    arrays = {"positions": _positions(tensors, module.grid)}
    for block in range(module.blocks):
        ours = f"block{block + 1}/"
        theirs = f"encoder.layer.{block}."
        for name, names in _LAYERS.items():
            is_first = f"{theirs}{names[0]}.weight" in tensors
            layers[ours + name] = theirs + names[0 if is_first else -1]
        for name, key in _GAINS.items():
            arrays[ours + name] = tensors.get(theirs + key, np.ones(module.width))
    for ours, theirs in layers.items():
        weight = tensors[f"{theirs}.weight"]
        arrays[f"{ours}/bias"] = tensors.get(f"{theirs}.bias", np.zeros(len(weight)))
        if weight.ndim == 1:
            arrays[f"{ours}/scale"] = weight
        else:
            arrays[f"{ours}/kernel"] = channels_last(weight).reshape(-1, len(weight))
    return arrays


def _positions(tensors: Tensors, grid: tuple[int, ...]) -> np.ndarray:
    (positions,) = tensors["embeddings.position_embeddings"]
    old = math.isqrt(len(positions) - 1)
    mixes = [_bicubic(old, new) for new in grid]
    square = positions[1:].reshape(old, old, -1)
    patches = np.einsum("ia,jb,abw->ijw", *mixes, square, optimize=True).reshape(
        math.prod(grid), -1
    )
    return np.vstack([positions[:1] + tensors["embeddings.cls_token"][0], patches])


def _bicubic(old: int, new: int, a: float = -0.75) -> np.ndarray:
    """Weights (new, old) as PyTorch interpolates. JAX's own cubic has a = -0.5."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    far = np.abs(centres[:, None] - taps)
    weights = np.where(
        far <= 1, (a + 2) * far**3 - (a + 3) * far**2 + 1, a * (far - 1) * (far - 2) ** 2
    )
    return np.einsum("nt,nto->no", weights, np.eye(old)[np.clip(taps, 0, old - 1).astype(int)])


TRANSFORMER = Family(Transformer, _layout, _pixels, _parameters)
