"""The DRE paper's claim where it applies: sparse members that memorise their training images.

dre-jax compare --config memorised_claim [--small]
"""

import _regimes

import dre_jax

_MEMORISING = {
    "data.train_size": 5000,
    "augment.pad": 0,
    "augment.pad_fill": "black",
    "augment.flip": False,
    "model.width": 32,
    "model.stem": "strided",
    "model.mirror": False,
    "train.epochs": 50,
}
_SMALL = {"train.epochs": 1, "data.train_size": 512, "data.val_size": 200, "data.test_size": 500}


def get_config(small=False):
    config = dre_jax.get_config("cifar10_fast")
    config.update_from_flattened_dict(_MEMORISING | _regimes.bank(10.0) | (_SMALL if small else {}))
    rows = [
        *_regimes.before_and_after("One member", config, member=0),
        *_regimes.before_and_after("SNE", config, members=_regimes.PLAIN),
        *_regimes.before_and_after("DRE", config, members=_regimes.ROBUST),
    ]
    return {"rows": rows, "seeds": (0,) if small else (0, 1, 2, 3, 4), "corrupted": 5000}
