"""A first run, on scikit-learn's 8 x 8 digits. It needs no download.

    dre-jax train --config digits

Under 90 seconds on two cores.
"""

import dre_jax


def get_config():
    config = dre_jax.get_config()
    config.data.name = "digits"
    config.data.val_size = 200
    config.model.name = "resnet8"
    config.model.width = 24
    config.method.density = 0.45
    config.train.epochs = 8
    config.train.batch_size = 32
    config.eval.bins = 10
    return config
