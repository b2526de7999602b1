"""Pool-then-calibrate paper: orders [A] to [D] on 1,000 CIFAR-10 images.

dre-jax compare --config ptc_cifar10 [--small]
"""

import _ptc

PUBLISHED = {
    "one member": "66.48 / 7.31 / 1.037 / 0.464",
    "[A]": "70.71 / 13.9 / 0.961 / 0.431",
    "[D]": "70.71 / 4.9 / 0.916 / 0.417",
}


def get_config(small=False):
    return _ptc.orders(small, "cifar10", PUBLISHED)
