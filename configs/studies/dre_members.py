"""DRE paper: the three 3% members alone, on CIFAR-100.

dre-jax compare --config dre_members [--small]
"""

import _dre

PUBLISHED = {
    "member 0": "| | 68.22 / 14.35 | 69.65 / 13.31",
    "member 1": "| | 69.03 / 1.39 | 70.00 / 3.39",
    "member 2": "| | 72.86 / 11.96 | 70.24 / 14.78",
    "ensemble": "| | 74.68 / 1.20 | 74.37 / 2.09",
}


def get_config(small=False):
    views = {f"member {slot}": {"member": slot} for slot in range(3)} | {"ensemble": {}}
    rows = [
        {
            "name": f"{model}: {name}",
            "config": _dre.config(small, data, model, 0.09),
            "published": _dre.figure(PUBLISHED, name, number),
            **view,
        }
        for number, data, model in _dre.columns(small, (2, 3))
        for name, view in views.items()
    ]
    return _dre.study(small, rows)
