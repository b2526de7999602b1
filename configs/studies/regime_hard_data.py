"""The default recipe on few images, on imbalanced classes and on partly wrong labels.

dre-jax compare --config regime_hard_data [--small]
"""

import math

import _regimes

BASE = {
    "data.name": "fashion_mnist",
    "data.train_size": 2048,
    "data.val_size": 1000,
    "train.epochs": 6,
    # The default's three members, and one with the paper's robust loss.
    "method.name": "dre",
    "method.lams": (math.inf, math.inf, math.inf, 10.0),
    "method.lam_schedule": "cosine",
    "method.density": 4 * _regimes.MEMBER_DENSITY,
}
# Each case's fields, and how its rows read the validation split.
CASES = {
    "300 images": ({"data.train_size": 270, "train.epochs": 50}, {"val_size": 30, "draws": 30}),
    "Imbalanced": ({"data.imbalance": 20}, {}),
    "Wrong labels": ({"data.label_noise": 0.2}, {}),
}
READINGS = {
    "default, uncalibrated": {"members": (0, 1, 2), "order": "pool"},
    "default, plain temperature": {"members": (0, 1, 2), "calibrator": "ts"},
    "default": {"members": (0, 1, 2)},
    "with one robust member": {"members": (0, 2, 3)},
    "a plain member": {"member": 1},
    "the robust member": {"member": 3},
}


def get_config(small=False):
    rows = []
    for case, (fields, validation) in CASES.items():
        config = _regimes.config(small, BASE | fields, "auto")
        for name, reading in READINGS.items():
            rows.append({"name": f"{case}: {name}", "config": config, **validation, **reading})
    return {"rows": rows, "seeds": _regimes.seeds(small)}
