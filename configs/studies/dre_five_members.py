"""DRE paper: three members against five, on CIFAR-10. The five λ are ours.

dre-jax compare --config dre_five_members [--small]
"""

import math

import _dre

# The paper heads these columns ResNet-101 and -152, but they repeat its ResNet-50 and -101 figures.
PUBLISHED = {3: "94.87 / 1.71 | 94.74 / 1.34", 5: "94.79 / 0.84 | 94.69 / 0.62"}
LAMS = {3: (math.inf, 10, 500), 5: (math.inf, 10, 30, 100, 500)}


def get_config(small=False):
    rows = [
        {
            "name": f"{model}: {members} members",
            "config": _dre.config(small, data, model, 0.15, **{"method.lams": lams}),
            "published": _dre.figure(PUBLISHED, members, number),
        }
        for number, data, model in _dre.columns(small, (0, 1))
        for members, lams in LAMS.items()
    ]
    return _dre.study(small, rows)
