"""CIFAR-10 from scratch, tuned for time to accuracy: three 10% masks over a small random network.

    dre-jax train --config cifar10_fast

docs/results.md has its figures. A short train.minutes gets a narrower network.
"""

import dre_jax


def get_config():
    config = dre_jax.get_config("auto")

    config.data.name = "cifar10"
    config.data.val_size = 2000
    config.augment.pad = 2
    config.augment.pad_fill = "edge"
    config.augment.flip = True

    config.model.name = "whitened_net"
    config.model.mirror = True
    config.method.density = 0.3

    config.train.epochs = 14
    config.train.batch_size = 128
    config.train.learning_rate = 0.4
    config.train.schedule = "linear_cycle"
    config.train.weight_decay = 1e-4
    config.train.validate_every = 0
    return config
