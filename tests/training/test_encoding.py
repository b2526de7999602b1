import types

import jax.numpy as jnp
import numpy as np

from dre_jax.training.batches import trunk_outputs
from tests.helpers import noise


def test_the_trunk_is_given_each_block_before_the_last_is_handed_on():
    def encode(block):
        begun.append(len(block))
        return jnp.zeros((4, 1)).at[: len(block), 0].set(block[:, 0, 0, 0] / 7)

    begun, splits = [], [noise(6).train, noise(3).train]
    network = types.SimpleNamespace(encode=encode, batch_size=4)
    blocks, ahead = zip(
        *((block, len(begun)) for block in trunk_outputs(network, splits, np.float16)), strict=True
    )
    assert (begun, ahead) == ([4, 2, 3], (2, 3, 3))
    expected = np.concatenate([split.images()[:, 0, 0] / 7 for split in splits]).astype(np.float16)
    np.testing.assert_array_equal(np.concatenate(blocks), expected, strict=True)
