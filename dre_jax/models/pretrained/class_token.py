"""Members that compute a transformer's class token alone, through its last block.

The patches stay as the trunk left them, so a member costs a hundredth of a block. Its head also
reads summaries of earlier blocks, which still hold the texture and colour that the last ones drop.
"""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from dre_jax.models.pretrained.transformer import Transformer, gelu

_SUMMARISED = (1 / 4, 2 / 4, 3 / 4)  # The depths of those blocks.
_SUMMARIES = 2 * len(_SUMMARISED)
# Adam moves all of a head's weights equally fast, and these inputs are mostly a constant.
_SUMMARY_SCALE = 1 / 16
_LEADING = 2 + _SUMMARIES  # The trunk's rows before the tokens.


class Context(Transformer):
    """The trunk. Its rows: the class token, the patches' mean, the summaries, and all tokens.

    All but the first are standardised.
    """

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        layers = [self.tokens(x)]
        for number in range(1, self.blocks):
            layers.append(self.block(number)(layers[-1], 1))
        summaries = [
            _SUMMARY_SCALE * _pooled(_standardised(layers[int(share * self.blocks)], self.epsilon))
            for share in _SUMMARISED
        ]
        tokens = _standardised(layers[-1], self.epsilon)
        return jnp.hstack([layers[-1][:, :1], _pooled(tokens)[:, 1:], *summaries, tokens])


class ClassToken(Transformer):
    """A member. Its features are the class token beside the mean of the patches."""

    @property
    def head_parts(self) -> tuple[int, ...]:
        return (2 * self.width, *[self.width] * _SUMMARIES)

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        block = _ClassBlock(self.heads, self.hidden, self.epsilon, name=f"block{self.blocks}")
        token = _standardised(block(x[:, 0], x[:, _LEADING:]), self.epsilon)
        scale, bias = _Weights("scale", (self.width,), name="norm")()
        summaries = x[:, 2:_LEADING].reshape(len(x), -1)
        return self.headed(jnp.hstack([token * scale + bias, x[:, 1] * scale + bias, summaries]))


class _Weights(nn.Module):
    """A layer's weight, and its bias as a row."""

    kind: str
    shape: tuple[int, ...]

    @nn.compact
    def __call__(self) -> tuple[Array, Array]:
        weight = self.param(self.kind, nn.initializers.ones, self.shape)
        return jnp.atleast_2d(weight), self.param("bias", nn.initializers.zeros, self.shape[-1:])[
            None
        ]


class _ClassBlock(nn.Module):
    """`Block`'s first token.

    With one query, no token needs a key or a value: the query goes back through the keys' kernel,
    and the values' kernel is applied after the tokens are mixed.
    """

    heads: int
    hidden: int
    epsilon: float

    @nn.compact
    def __call__(self, token: Array, tokens: Array) -> Array:
        batch, width = token.shape

        def gain(name: str) -> Array:
            return self.param(name, nn.initializers.ones, (width,))[None]

        scale, bias = _Weights("scale", (width,), name="attention_norm")()
        (keys, _), (values, value_bias) = (
            _Weights("kernel", (width, width), name=name)() for name in ("key", "value")
        )
        keys, values = (kernel.reshape(width, self.heads, -1) for kernel in (keys, values))
        query = nn.Dense(width, name="query")(tokens[:, 0] * scale + bias)
        query = query.reshape(batch, self.heads, -1) / math.sqrt(width // self.heads)
        # Biases add the same to each token's score, and so nothing to the softmax.
        sought = jnp.einsum("bhd,whd->bhw", query, keys) * scale[None]
        attention = jax.nn.softmax(jnp.einsum("bhw,btw->bht", sought, tokens))
        mixed = jnp.einsum("bht,btw->bhw", attention, tokens) * scale[None] + bias[None]
        y = jnp.einsum("bhw,whd->bhd", mixed, values).reshape(token.shape) + value_bias
        token += gain("attention_gain") * nn.Dense(width, name="attention_out")(y)
        y = nn.LayerNorm(self.epsilon, use_fast_variance=False, name="mlp_norm")(token)
        y = gelu(nn.Dense(self.hidden, name="mlp_in")(y))
        return token + gain("mlp_gain") * nn.Dense(width, name="mlp_out")(y)


def _standardised(x: Array, epsilon: float) -> Array:
    centred = x - x.mean(axis=-1, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.square(centred).mean(axis=-1, keepdims=True) + epsilon)


def _pooled(tokens: Array) -> Array:
    return jnp.hstack([tokens[:, :1], tokens[:, 1:].mean(axis=1, keepdims=True)])
