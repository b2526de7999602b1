"""All of CIFAR-10 on a CPU: three 10% sub-networks of a small random ResNet.

    dre-jax train --config cifar10_small

Under 30 minutes on two cores.
"""

import dre_jax


def get_config():
    config = dre_jax.get_config()
    config.data.name = "cifar10"
    config.data.val_size = 2000
    config.augment.pad = 2
    config.augment.flip = True
    config.model.name = "resnet8"
    config.model.stem = "strided"
    config.method.density = 0.3
    config.train.epochs = 5
    config.train.batch_size = 64
    config.eval.bins = 10
    return config
