"""Recomputing BatchNorm statistics on plain training images, as mixup and averaging call for."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dre_jax import xla
from dre_jax.core.leaves import Arrays
from dre_jax.data.dataset import Split
from dre_jax.models.network import Network, Variables
from dre_jax.training.batches import epoch_order

_MOST_BATCHES = 200


def recomputed(
    network: Network, members: Sequence[Variables], split: Split, batch_size: int, seed: int
) -> list[Variables]:
    """The members, with each statistic the mean of its value over shuffled whole batches."""

    def batch_statistics(member: Variables, images: Array) -> Arrays:
        def running_update(stats: Arrays) -> Arrays:
            variables = Variables(member.params, stats)
            return network.train_pass(variables, network.inputs(images), jax.random.key(seed))[1]

        # The update is momentum * old + (1 - momentum) * batch. Its slope tells the momentum,
        # whatever the module chose.
        zeros = jax.tree.map(jnp.zeros_like, member.batch_stats)
        ones = jax.tree.map(jnp.ones_like, member.batch_stats)
        updated, momentum = jax.jvp(running_update, (zeros,), (ones,))
        return {
            path: jnp.where(momentum[path] < 1, updated[path] / (1 - momentum[path]), old)
            for path, old in member.batch_stats.items()
        }

    compiled = xla.tuned_jit(batch_statistics, network.on_cpu)
    size = min(batch_size, len(split))
    count = min(len(split) // size, _MOST_BATCHES)
    batches = epoch_order(seed, 0, 0, len(split))[: count * size].reshape(count, size)

    def renewed(member: Variables) -> Variables:
        on_device = jax.device_put(member)
        by_batch = [jax.device_get(compiled(on_device, split.images(rows))) for rows in batches]
        return member._replace(batch_stats=jax.tree.map(lambda *x: np.mean(x, axis=0), *by_batch))

    return [renewed(member) for member in members]
