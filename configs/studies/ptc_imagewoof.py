"""Pool-then-calibrate paper: orders [A] to [D] on 1,000 Imagewoof images.

dre-jax compare --config ptc_imagewoof [--small]
"""

import _ptc

PUBLISHED = {}


def get_config(small=False):
    return _ptc.orders(small, "imagewoof", PUBLISHED)
