"""Members that compute a transformer's class token alone, through its last block.

The patches stay as the trunk left them, so a member costs a hundredth of a block. Its head also
reads summaries of earlier blocks, which still hold the texture and colour that the last ones drop.
"""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from dre_jax.models.pretrained.transformer import Transformer, standardised

_DEPTHS = (1 / 4, 2 / 4, 3 / 4)
# Adam moves all of a head's weights equally fast, and these inputs are mostly a constant.
_SUMMARY_SCALE = 1 / 16


class Context(Transformer):
    """The trunk. Its rows: the class token, the patches' mean, the summaries, and all tokens.

    The summaries are the class token and the patches' mean at each depth, and then the patches'
    spread at each depth and at the end. All rows but the first are standardised.
    """

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        layers = [self.tokens(x)]
        for number in range(1, self.blocks + self.pools):
            layers.append(self.block(number)(layers[-1], 1))
        read = [layers[int(share * self.blocks)] for share in _DEPTHS]
        tokens = [standardised(layer, self.epsilon) for layer in (*read, layers[-1])]
        patches = [each[:, 1 - self.pools :] for each in tokens]
        means = [each.mean(axis=1, keepdims=True) for each in patches]
        summaries = []
        for each, mean in zip(tokens[:-1], means, strict=False):
            summaries += [mean] if self.pools else [each[:, :1], mean]
        summaries += [each.std(axis=1, keepdims=True) for each in patches]
        scaled = _SUMMARY_SCALE * jnp.hstack(summaries)
        return jnp.hstack([layers[-1][:, :1], means[-1], scaled, tokens[-1]])


class ClassToken(Transformer):
    """A member. Its features are the class token beside the mean of the patches."""

    @property
    def head_parts(self) -> tuple[int, ...]:
        summaries = (3 - self.pools) * len(_DEPTHS) + 1
        return (2 * self.width, *[self.width] * summaries)

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        leading = 1 + len(self.head_parts)
        features = self.features(x[:, 0], x[:, 1], x[:, leading:])
        return self.headed(jnp.hstack([features, x[:, 2:leading].reshape(len(x), -1)]))
