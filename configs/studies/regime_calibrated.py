"""The default recipe and its rivals where members are already calibrated: augmented CIFAR-10.

dre-jax compare --config regime_calibrated [--small]
"""

import _regimes

REGIME = {"data.name": "cifar10", "data.train_size": 2048, "augment.flip": True, "train.epochs": 14}


def get_config(small=False):
    return _regimes.study(small, REGIME, open_set="cifar100")
