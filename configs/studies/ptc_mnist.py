"""Pool-then-calibrate paper: orders [A] to [D] on 500 MNIST images.

dre-jax compare --config ptc_mnist [--small]
"""

import _ptc

PUBLISHED = {
    "one member": "89.3 / 6.4 / 0.375 / 0.163",
    "[A]": "90.53 / 8.4 / 0.351 / 0.151",
    "[D]": "90.53 / 2.1 / 0.306 / 0.139",
}


def get_config(small=False):
    return _ptc.orders(small, "mnist", PUBLISHED)
