"""All of CIFAR-10 on a CPU, with masks over DINOv2. The papers use no pretraining.

    dre-jax train --config cifar10_pretrained

docs/photos.md has its results and its time.
"""

import dre_jax


def get_config():
    config = dre_jax.get_config("photos")
    config.data.name = "cifar10"
    config.data.image_size = 140
    config.model.tokens = "all"
    config.train.epochs = 1
    config.train.epoch_steps = 400
    config.eval.bins = 10
    return config
