"""The DRE paper's TinyImageNet recipe: three 5% sub-networks of a random ResNet-50 at 224 pixels.

    python -m dre_jax.main --config configs/tiny_imagenet.py

It needs a GPU. Like the authors' code it keeps the first 50 classes; for all 200, add
--config.data.classes=None.
"""

import math

import dre_jax


def get_config():
    config = dre_jax.get_config("cifar10")
    config.data.name = "tiny_imagenet"
    config.data.classes = 50
    config.data.mean = (0.485, 0.456, 0.406)
    config.data.std = (0.229, 0.224, 0.225)
    config.augment.pad = 0
    config.augment.resized_crop = 224
    config.model.stem = "imagenet"
    config.method.lams = (math.inf, 100.0, 1e6)
    config.method.density = 0.15
    config.method.weights = "kaiming_normal"
    return config
