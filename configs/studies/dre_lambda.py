"""DRE paper: the heat map over the second and third members' λ, on CIFAR-100.

dre-jax compare --config dre_lambda [--small]
"""

import math

import _dre


def get_config(small=False):
    ((_, data, model),) = _dre.columns(small, (2,))
    grid = (1, 10, 500) if small else (1, 5, 10, 15, 20, 25, 30, 50, 500)

    # Members are independent, so each λ is trained once for each slot.
    def member(slot, lam):
        changes = {"method.lams": (lam,), "method.first_member": slot}
        return _dre.config(small, data, model, 0.03, **changes)

    rows = [
        {
            "name": f"lam inf, {second}, {third}",
            "configs": [member(0, math.inf), member(1, second), member(2, third)],
            "cell": (second, third),
        }
        for second in grid
        for third in grid
    ]
    return _dre.study(small, rows, seeds=(0,), axes=("λ of member 1", "λ of member 2"))
