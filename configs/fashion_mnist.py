"""Fashion-MNIST on a CPU: three 10% sub-networks of a small random ResNet.

    dre-jax train --config fashion_mnist

Under ten minutes on two cores.
"""

import dre_jax


def get_config():
    config = dre_jax.get_config("mnist")
    config.data.name = "fashion_mnist"
    config.augment.pad = 0
    config.train.epochs = 3
    return config
