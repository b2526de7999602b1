"""Pool-then-calibrate paper: the spread over 100 validation sets of 50 images.

dre-jax compare --config ptc_validation [--small]
"""

import _ptc


def get_config(small=False):
    config = _ptc.config(small, "cifar10", **{"data.val_size": 5000})
    draws = {"val_size": 50, "draws": 10 if small else 100}
    rows = [
        {"name": f"[{key}]", "config": config, "order": order, **(draws if key != "A" else {})}
        for key, order in _ptc.ORDERS.items()
    ]
    return _ptc.study(small, rows)
