"""What the studies of the DRE paper share. Published figures are accuracy / ECE in percent."""

import dre_jax

SEEDS = (0, 1, 2)
COLUMNS = (
    ("cifar10", "resnet50"),
    ("cifar10", "resnet101"),
    ("cifar100", "resnet101"),
    ("cifar100", "resnet152"),
)

# The paper gives settings for its dense baseline only. The others' are our reading of their papers.
_WEIGHTS = {"train.weight_decay": 5e-4}
METHODS = {
    "Dense": {"method.name": "dense", "train.epochs": 100, "train.learning_rate": 0.01},
    "L1 pruning": {"method.name": "l1", **_WEIGHTS},
    "LTH": {"method.name": "lth", **_WEIGHTS},
    "DLTH": {"method.name": "dlth", **_WEIGHTS},
    "Mixup": {"method.name": "lth", "augment.mixup": 1.0, **_WEIGHTS},
    "RigL": {"method.name": "rigl", **_WEIGHTS},
    "CigL": {"method.name": "cigl", **_WEIGHTS},
    "DST ensemble": {"method.name": "dst_ensemble", **_WEIGHTS},
    "Sup-tickets": {"method.name": "sup_tickets", **_WEIGHTS},
    "AdaBoost": {"method.name": "adaboost"},
    "EP": {"method.name": "edge_popup"},
    "SNE": {"method.name": "sne"},
    "DRE": {"method.name": "dre"},
    "SNE, pool then calibrate": {
        "method.name": "sne",
        "data.val_size": 0.1,
        "eval.pooling": "prob_mean",
    },
}

# All methods get one budget here. Uniform allocation would starve so small a network.
SMALL = {
    "data.train_size": 4096,
    "data.test_size": 2000,
    "augment.pad": 2,
    "augment.resized_crop": 0,
    "model.stem": "strided",
    "method.allocation": "erk",
    "method.score_scale": 0.3,
    "train.epochs": 4,
    "train.batch_size": 64,
    "train.learning_rate": 0.1,
}


def config(small, data, model, density, method="DRE", **changes):
    """A run's config. Keywords are dotted field names."""
    values = {"model.name": model, "method.density": density} | METHODS[method]
    if (data, method) == ("cifar100", "CigL"):
        values["method.options"] = "random_drop=0.1"
    if small and method == "LTH":
        values["method.options"] = "rounds=2"
    result = dre_jax.get_config(data)
    result.update_from_flattened_dict(values | (SMALL if small else {}) | changes)
    return result


def columns(small, chosen=range(4)):
    """The number, data set and backbone of each of the paper's columns; if small, just one."""
    if small:
        return [(chosen[0], COLUMNS[chosen[0]][0], "resnet8")]
    return [(number, *COLUMNS[number]) for number in chosen]


def method_rows(small, density, published, methods=METHODS, chosen=range(4)):
    """``published`` has each method's figures for the four columns, joined by bars."""
    return [
        {
            "name": f"{data} {model}: {method}",
            "config": config(small, data, model, density, method),
            "published": figure(published, method, number),
        }
        for number, data, model in columns(small, chosen)
        for method in methods
    ]


def figure(published, name, column):
    return published[name].split("|")[column].strip() if published.get(name) else ""


def study(small, rows, **settings):
    if small:  # The paper's figures say nothing about the small version.
        rows = [row | {"published": ""} for row in rows]
    return {"rows": rows, "seeds": SEEDS[:1] if small else SEEDS, **settings}


def shift_study(small, chosen, corrupted):
    rows = method_rows(small, 0.09, {}, ("Dense", "EP", "SNE", "DRE"), chosen)
    return study(
        small, rows, shift="synthetic" if small else corrupted, open_set="svhn", open_set_share=0.2
    )
