"""The DRE paper's claim on well trained members: the preset cifar10_fast, plain and robust.

dre-jax compare --config fast_claim [--small]
"""

import _regimes

import dre_jax

_SMALL = {"train.epochs": 1, "data.train_size": 512, "data.val_size": 200, "data.test_size": 500}
# With the first plain member, these two make the paper's three.
_ROBUST = {
    "method.name": "dre",
    "method.lams": (10.0, 500.0),
    "method.lam_schedule": "cosine",
    "method.first_member": 3,
    "method.density": 2 * _regimes.MEMBER_DENSITY,
}


def get_config(small=False):
    def config(changes):
        result = dre_jax.get_config("cifar10_fast")
        result.train.epochs = 8
        result.update_from_flattened_dict(changes | (_SMALL if small else {}))
        return result

    plain, robust = config({}), config(_ROBUST)
    both = {"configs": [plain, robust], "members": _regimes.ROBUST}
    rows = [
        *_regimes.before_and_after("SNE", plain),
        {"name": "DRE", "order": "pool", **both},
        {"name": "DRE, calibrated", **both},
    ]
    return {"rows": rows, "seeds": _regimes.seeds(small), "corrupted": 5000}
