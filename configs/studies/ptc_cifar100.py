"""Pool-then-calibrate paper: orders [A] to [D] on 5,000 CIFAR-100 images.

dre-jax compare --config ptc_cifar100 [--small]
"""

import _ptc

PUBLISHED = {
    "one member": "46.8 / 5.4 / 2.180 / 0.674",
    "[A]": "55.32 / 17.8 / 1.911 / 0.623",
    "[D]": "55.32 / 2.1 / 1.787 / 0.592",
}


def get_config(small=False):
    return _ptc.orders(small, "cifar100", PUBLISHED)
