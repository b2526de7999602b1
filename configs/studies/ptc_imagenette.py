"""Pool-then-calibrate paper: orders [A] to [D] on 1,000 Imagenette images.

dre-jax compare --config ptc_imagenette [--small]
"""

import _ptc

PUBLISHED = {
    "one member": "78.67 / 14.45 / 0.796 / 0.332",
    "[A]": "80.91 / 18.2 / 0.753 / 0.312",
    "[D]": "80.91 / 3.5 / 0.638 / 0.273",
}


def get_config(small=False):
    return _ptc.orders(small, "imagenette", PUBLISHED)
