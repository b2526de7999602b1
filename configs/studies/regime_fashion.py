"""The default recipe and its rivals on easy data: Fashion-MNIST.

dre-jax compare --config regime_fashion [--small]
"""

import _regimes

REGIME = {"data.name": "fashion_mnist", "data.train_size": 8192, "train.epochs": 3}


def get_config(small=False):
    return _regimes.study(small, REGIME, open_set="mnist")
