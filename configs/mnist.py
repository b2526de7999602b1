"""MNIST on a CPU: three 10% sub-networks of a small random ResNet.

    dre-jax train --config mnist

A few minutes on two cores.
"""

import dre_jax


def get_config():
    config = dre_jax.get_config()
    config.data.name = "mnist"
    config.data.val_size = 2000
    config.augment.pad = 1
    config.model.name = "resnet8"
    config.model.stem = "strided"
    config.method.density = 0.3
    config.train.epochs = 2
    config.train.batch_size = 64
    return config
