"""The default recipe and its rivals where members are over-confident: few images, memorised.

dre-jax compare --config regime_overconfident [--small]
"""

import _regimes

REGIME = {"data.name": "cifar10", "data.train_size": 1024, "augment.pad": 0, "train.epochs": 24}


def get_config(small=False):
    return _regimes.study(small, REGIME, open_set="cifar100")
