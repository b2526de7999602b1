"""What the studies of the pool-then-calibrate paper share: the recipes of the authors' code.

Published figures are accuracy / ECE / NLL / Brier, the first two in percent.
"""

import _dre

RECIPE = {
    # Each draw calibrates on a few of these images.
    "data.val_size": 2000,
    "augment.pad": 0,
    "augment.mixup": 1.0,
    "method.name": "dense",
    "method.members": 30,
    "train.epochs": 300,
    "train.learning_rate": 0.05,
    "train.schedule": "linear_cycle",
    "train.nesterov": True,
    "train.weight_decay": 7e-4,
    "train.validate_every": 0,
    "eval.bins": 30,
    "eval.pooling": "prob_mean",
}
_DIGITS = {"model.name": "lenet", "train.batch_size": 200}
# The supplement says ResNet-18. For that, add --config.model.name=resnet18.
_CIFAR = {
    "augment.pad": 5,
    "augment.pad_fill": "edge",
    "augment.flip": True,
    "augment.cutout": 12,
    "augment.tone_jitter": True,
    "model.name": "fast_resnet",
    "train.batch_size": 500,
}
# The authors give no batch size for the larger images.
_LARGE = {"train.batch_size": 50, "train.member_chunk": 3}
_PHOTOS = _LARGE | {
    "data.image_size": 256,
    "augment.resized_crop": 224,
    "augment.flip": True,
    "model.name": "resnet34",
    "model.stem": "imagenet",
}
_EYES = _LARGE | {
    "data.val_size": 1000,
    "data.image_size": 512,
    "augment.color_jitter": 0.3,
    "model.name": "retinopathy_net",
}
# Training images, validation images of one draw, and the rest of the recipe.
DATA = {
    "mnist": (500, 50, _DIGITS),
    "cifar10": (1000, 50, _CIFAR),
    "cifar100": (5000, 250, _CIFAR),
    "imagenette": (1000, 50, _PHOTOS),
    "imagewoof": (1000, 50, _PHOTOS),
    "retinopathy_referable": (5000, 250, _EYES),
}
SMALL = {
    "data.val_size": 500,
    "data.test_size": 2000,
    "data.image_size": 32,
    "augment.resized_crop": 0,
    "model.name": "resnet8",
    "model.stem": "strided",
    "method.members": 4,
    "train.epochs": 15,
    "train.batch_size": 50,
}
ORDERS = {"A": "pool", "B": "calibrate_then_pool", "C": "joint", "D": "pool_then_calibrate"}
ONE_MEMBER = {"each_member": True, "order": "pool"}


def config(small, data, **changes):
    """A run's config. Keywords are dotted field names."""
    train, _, own = DATA[data]
    chosen = RECIPE | {"data.name": data, "data.train_size": train} | own
    return chosen | (SMALL if small else {}) | changes


def view(small, data, key, draws=100):
    """An order, fitted on each of many draws of the paper's few validation images."""
    fitted = {"val_size": DATA[data][1], "draws": min(draws, 5) if small else draws}
    return {"order": ORDERS[key]} | (fitted if key != "A" else {})


def orders(small, data, published):
    """One member and the orders [A] to [D], all from the same run."""
    views = {"one member": ONE_MEMBER} | {f"[{key}]": view(small, data, key) for key in ORDERS}
    views["[D], on all validation images"] = {"order": ORDERS["D"]}
    rows = [
        {"name": name, "config": config(small, data), "published": published.get(name, ""), **own}
        for name, own in views.items()
    ]
    return study(small, rows)


def study(small, rows, **settings):
    return _dre.study(small, rows) | {"seeds": (0,), **settings}
