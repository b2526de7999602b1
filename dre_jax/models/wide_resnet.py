"""The wide residual network WRN-28-10 (Zagoruyko and Komodakis 2016), without dropout."""

import flax.linen as nn
from jax import Array

from dre_jax.models.layers import batch_norm, conv, dense

_BLOCKS_PER_STAGE = 4
_WIDENING = 10


class WideResNet(nn.Module):
    """``width`` is the first stage's channels. BatchNorm and ReLU come before each convolution."""

    classes: int
    width: int = 160
    affine: bool = False

    @nn.compact
    def __call__(self, images: Array, train: bool) -> Array:
        def activated(x: Array, name: str) -> Array:
            return nn.relu(batch_norm(train, self.affine, name=name)(x))

        x = conv(max(1, self.width // _WIDENING), 3, name="stem")(images)
        for stage in range(3):
            for index in range(_BLOCKS_PER_STAGE):
                name, features = f"stage{stage + 1}_block{index + 1}", self.width * 2**stage
                stride = 2 if stage > 0 and index == 0 else 1
                inputs = activated(x, f"{name}_norm_a")
                if index == 0:
                    x = conv(features, 1, stride, name=f"{name}_shortcut")(inputs)
                y = conv(features, 3, stride, name=f"{name}_conv_a")(inputs)
                x = conv(features, 3, name=f"{name}_conv_b")(activated(y, f"{name}_norm_b")) + x
        features = activated(x, "final_norm").mean(axis=(1, 2))
        return dense(self.classes, self.affine, name="classifier")(features)
