"""The default recipe and its rivals on many classes: 100 CIFAR-100 images of each.

dre-jax compare --config regime_cifar100 [--small]
"""

import _regimes

REGIME = {
    "data.name": "cifar100",
    "data.train_size": 9000,
    "data.val_size": 1000,
    "augment.flip": True,
    "train.epochs": 4,
}


def get_config(small=False):
    return _regimes.study(small, REGIME, open_set="cifar10", lam=50.0)
