"""DINOv2 (Oquab et al. 2024), ViT (Dosovitskiy et al. 2021) and SigLIP (Tschannen et al. 2025).

SigLIP has no class token. After its blocks, one query pools the patches in the same way.
"""

import math
import re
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

# Our name for each layer of a block, and those that `transformers` has given it.
_LAYERS = {
    "attention_norm": "norm1|layernorm_before|layer_norm1",
    **{name: rf"\w+\.(attention\.{name}|{name[0]}_proj)" for name in ("query", "key", "value")},
    "attention_out": r"\w+\.(output\.dense|o_proj|out_proj)",
    "mlp_norm": "norm2|layernorm_after|layer_norm2|layernorm",
    "mlp_in": r"mlp\.fc1|intermediate\.dense",
    "mlp_out": r"mlp\.fc2|output\.dense",
}
_SIGLIP = {
    **{"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12},
    **{"num_attention_heads": 12, "patch_size": 16, "layer_norm_eps": 1e-6},
    "hidden_act": "gelu_pytorch_tanh",
}
_PACKED = "packed"
_GAINS = {"attention_gain": "layer_scale1.lambda1", "mlp_gain": "layer_scale2.lambda1"}


def gelu(x: Array, by_tanh: bool) -> Array:
    if by_tanh:
        return nn.gelu(x)
    return x * (1 + jax.lax.erf(x / math.sqrt(2))) / 2  # nn.gelu's erfc is slower.


class Block(nn.Module):
    heads: int
    hidden: int
    epsilon: float
    by_tanh: bool

    @nn.compact
    def __call__(self, x: Array, patch_weight: float) -> Array:
        """Each patch stands for ``patch_weight`` of them."""
        if self.has_variable("params", _PACKED):
            packed: Any = self.get_variable("params", _PACKED)
            return cpu_kernels().packed_block(packed, x, self.heads, self.epsilon)
        # Tokens are the rows of one matrix, since plain products are the fastest on a CPU.
        batch, tokens, width = x.shape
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
        y = gelu(nn.Dense(self.hidden, name="mlp_in")(normed("mlp_norm", rows)), self.by_tanh)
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
    pools: bool = False  # Whether it has a pooling block in place of a class token.
    by_tanh: bool = False  # Whether its GELU is that approximation.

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
                patch_weight = 1 if self.pools else math.prod(self.grid) / (x.shape[1] - 1)
                x = self.block(part)(x, patch_weight)
            elif self.pools:
                tokens = standardised(x, self.epsilon)
                x = self.features(x[:, 0], tokens.mean(axis=1), tokens)
            else:
                x = nn.LayerNorm(self.epsilon, use_fast_variance=False, name="norm")(x)
                x = jnp.concatenate([x[:, 0], x[:, 1:].mean(axis=1)], axis=-1)
        return self.headed(x)

    @nn.nowrap
    def block(self, number: int) -> Block:
        return Block(self.heads, self.hidden, self.epsilon, self.by_tanh, name=f"block{number}")

    def features(self, token: Array, mean: Array, tokens: Array) -> Array:
        """From the class token before the last block, and the standardised mean and tokens."""
        name = "pool" if self.pools else f"block{self.blocks}"
        token = ClassBlock(
            self.heads, self.hidden, self.epsilon, self.by_tanh, self.pools, name=name
        )(token, tokens)
        scale, bias = Weights("scale", (self.width,), name="norm")()
        token = token if self.pools else standardised(token, self.epsilon) * scale + bias
        return jnp.hstack([token, mean * scale + bias])

    def tokens(self, images: Array) -> Array:
        batch = len(images)
        rows, columns = self.grid
        patches = images.reshape(batch, rows, self.patch, columns, -1).transpose(0, 1, 3, 2, 4)
        x = nn.Dense(self.width, name="patches")(patches.reshape(batch * rows * columns, -1))
        x = jnp.pad(x.reshape(batch, rows * columns, -1), ((0, 0), (1 - self.pools, 0), (0, 0)))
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
    pools = config.get("model_type") in ("siglip", "siglip_vision_model")
    config = _SIGLIP | config.get("vision_config", config) if pools else config
    activation = config.get("hidden_act", "gelu")
    is_plain = activation in ("gelu", _SIGLIP["hidden_act"]) and not config.get("use_swiglu_ffn")
    if not (is_plain and (pools or config.get("model_type") in ("dinov2", "vit"))):
        return None
    width = config["hidden_size"]
    is_dino = config.get("model_type") == "dinov2"
    return {
        "blocks": config["num_hidden_layers"],
        "width": width,
        "heads": config["num_attention_heads"],
        "hidden": int(width * config["mlp_ratio"]) if is_dino else config["intermediate_size"],
        "patch": config["patch_size"],
        "epsilon": config["layer_norm_eps"],
        "pools": pools,
        "by_tanh": activation != "gelu",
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
    # A network that is saved with a classifier or a text tower has a name before each of these.
    tensors = {
        re.sub(r"^(vit|dinov2|vision_model)\.", "", name): each for name, each in tensors.items()
    }
    names = " ".join([*tensors, "key.weight value.weight"])
    layers = {"patches": r"embeddings\.patch_\S+", "norm": "(post_)?layernorm"}
    arrays = {"positions": _positions(tensors, module)}
    for block in range(module.blocks):
        theirs = rf"(encoder\.)?layers?\.{block}\."
        layers |= {
            f"block{block + 1}/{name}": f"{theirs}({each})" for name, each in _LAYERS.items()
        }
        for name, key in _GAINS.items():
            gain = re.search(rf"(?<!\S){theirs}{key}", names)
            arrays[f"block{block + 1}/{name}"] = tensors[gain[0]] if gain else np.ones(module.width)
    if module.pools:
        parts = (np.split(tensors[f"head.attention.in_proj_{p}"], 3) for p in ("weight", "bias"))
        for name, weight, bias in zip(("query", "key", "value"), *parts, strict=True):
            tensors |= {f"{name}.weight": weight, f"{name}.bias": bias}
        arrays["pool/query"] = (
            tensors["query.weight"] @ tensors["head.probe"].ravel() + tensors["query.bias"]
        )
        arrays |= {f"pool/{name}": np.ones(module.width) for name in _GAINS}
        layers |= {f"pool/{name}": rf"head\.({_LAYERS[name]})" for name in [*_LAYERS][4:]}
        layers |= {"pool/key": "key", "pool/value": "value", "pool/attention_norm": layers["norm"]}
    for ours, pattern in layers.items():
        match = re.search(rf"(?<!\S)({pattern})\.weight", names)
        if not match:
            raise KeyError(ours)
        theirs = match[1]
        weight = tensors[f"{theirs}.weight"]
        arrays[f"{ours}/bias"] = tensors.get(f"{theirs}.bias", np.zeros(len(weight)))
        if weight.ndim == 1:
            arrays[f"{ours}/scale"] = weight
        else:
            arrays[f"{ours}/kernel"] = channels_last(weight).reshape(-1, len(weight))
    return arrays


def _positions(tensors: Tensors, module: Transformer) -> np.ndarray:
    name = "embeddings.position_embedding" + (".weight" if module.pools else "s")
    first, square = np.split(tensors[name].reshape(-1, module.width), [1 - module.pools])
    old = math.isqrt(len(square))
    mixes = [_bicubic(old, new) for new in module.grid]
    patches = np.einsum("ia,jb,abw->ijw", *mixes, square.reshape(old, old, -1), optimize=True)
    first = first + np.ravel(tensors.get("embeddings.cls_token", 0))
    return np.vstack([first, patches.reshape(-1, module.width)])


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


class Weights(nn.Module):
    """A layer's weight, and its bias as a row."""

    kind: str
    shape: tuple[int, ...]

    @nn.compact
    def __call__(self) -> tuple[Array, Array]:
        weight = self.param(self.kind, nn.initializers.ones, self.shape)
        bias = self.param("bias", nn.initializers.zeros, self.shape[-1:])
        return jnp.atleast_2d(weight), bias[None]


class ClassBlock(nn.Module):
    """`Block`'s first token.

    With one query, no token needs a key or a value: the query goes back through the keys' kernel,
    and the values' kernel is applied after the tokens are mixed.
    """

    heads: int
    hidden: int
    epsilon: float
    by_tanh: bool
    has_own_query: bool

    @nn.compact
    def __call__(self, token: Array, tokens: Array) -> Array:
        batch, width = token.shape

        def gain(name: str) -> Array:
            return self.param(name, nn.initializers.ones, (width,))[None]

        scale, bias = Weights("scale", (width,), name="attention_norm")()
        (keys, _), (values, value_bias) = (
            Weights("kernel", (width, width), name=name)() for name in ("key", "value")
        )
        keys, values = (kernel.reshape(width, self.heads, -1) for kernel in (keys, values))
        if self.has_own_query:
            token = jnp.zeros_like(token)
            query = token + gain("query")
        else:
            query = nn.Dense(width, name="query")(tokens[:, 0] * scale + bias)
        query = query.reshape(batch, self.heads, -1) / math.sqrt(width // self.heads)
        # Biases add the same to each token's score, and so nothing to the softmax.
        sought = jnp.einsum("bhd,whd->bhw", query, keys) * scale[None]
        attention = jax.nn.softmax(jnp.einsum("bhw,btw->bht", sought, tokens))
        mixed = jnp.einsum("bht,btw->bhw", attention, tokens) * scale[None] + bias[None]
        y = jnp.einsum("bhw,whd->bhd", mixed, values).reshape(token.shape) + value_bias
        token += gain("attention_gain") * nn.Dense(width, name="attention_out")(y)
        y = nn.LayerNorm(self.epsilon, use_fast_variance=False, name="mlp_norm")(token)
        y = gelu(nn.Dense(self.hidden, name="mlp_in")(y), self.by_tanh)
        return token + gain("mlp_gain") * nn.Dense(width, name="mlp_out")(y)


def standardised(x: Array, epsilon: float) -> Array:
    centred = x - x.mean(axis=-1, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.square(centred).mean(axis=-1, keepdims=True) + epsilon)
