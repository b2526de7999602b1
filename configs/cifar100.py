"""The DRE paper's CIFAR-100 recipe: three 3% sub-networks of a random ResNet-101.

    python -m dre_jax.main --config configs/cifar100.py

It needs a GPU, and about twice the time of cifar10.
"""

import math

import dre_jax


def get_config():
    config = dre_jax.get_config("cifar10")
    config.data.name = "cifar100"
    config.data.mean = (0.5074, 0.4867, 0.4411)
    config.data.std = (0.2011, 0.1987, 0.2025)
    config.model.name = "resnet101"
    config.method.lams = (math.inf, 50.0, 500.0)
    config.method.weights = "kaiming_normal"
    return config
