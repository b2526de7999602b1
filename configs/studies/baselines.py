"""DRE beside the usual ways to an ensemble, on one backbone and with one schedule.

dre-jax compare --config baselines [--small]
"""

import dre_jax

_COMMON = {
    "data.name": "cifar10",
    "data.train_size": 5000,
    "data.val_size": 2000,
    "data.test_size": 5000,
    "model.name": "whitened_net",
    "model.width": 32,
    "model.stem": "strided",
    "augment.flip": True,
    "train.epochs": 10,
    "train.validate_every": 0,
}
_SMALL = {"train.epochs": 1, "data.train_size": 512, "data.val_size": 200, "data.test_size": 500}
_METHODS = {
    "DRE": {"method.name": "dre", "method.lam_schedule": "cosine"},
    "SNE": {"method.name": "sne"},
    "One dense network": {"method.name": "dense"},
    "Deep ensemble": {"method.name": "dense", "method.members": 3},
    "BatchEnsemble": {"method.name": "batch_ensemble", "method.members": 3},
    "Masksembles": {"method.name": "masksembles", "method.members": 3},
    "MC dropout": {"method.name": "mc_dropout"},
    "Laplace": {"method.name": "laplace"},
}


def get_config(small=False):
    rows = []
    for name, fields in _METHODS.items():
        config = dre_jax.get_config("auto")
        config.update_from_flattened_dict(_COMMON | fields | (_SMALL if small else {}))
        rows.append({"name": name, "config": config})
    return {
        "rows": rows,
        "seeds": (0,) if small else (0, 1, 2),
        "corrupted": 500 if small else 2000,
        "open_set": "cifar100",
        "open_set_share": 0.4,
    }
