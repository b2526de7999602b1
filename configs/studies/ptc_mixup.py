"""Pool-then-calibrate paper: metrics against mixup's α. The values of α are ours.

dre-jax compare --config ptc_mixup [--small]
"""

import _ptc


def get_config(small=False):
    rows = [
        {
            "name": f"[{key}], alpha {alpha}",
            "config": _ptc.config(small, "cifar10", **{"augment.mixup": alpha}),
            "order": _ptc.ORDERS[key],
            "point": (f"[{key}]", alpha),
        }
        for key in "AD"
        for alpha in ((0, 1) if small else (0, 0.2, 0.5, 0.8, 1))
    ]
    return _ptc.study(small, rows, axes=("Mixup's α",))
