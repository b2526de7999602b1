"""What the studies of the pool-then-calibrate paper share.

Published figures are accuracy / ECE / NLL / Brier, the first two in percent.
"""

import _dre

# The batch size, the jitter's strength and all splits but CIFAR-10's 950:50 are our choices.
# 50 divides every training split: a last batch of two images would upset the members.
RECIPE = {
    "augment.pad": 4,
    "augment.flip": True,
    "augment.cutout": 12,
    "augment.color_jitter": 0.2,
    "augment.mixup": 1.0,
    "model.name": "resnet9",
    "method.name": "dense",
    "method.members": 30,
    "train.epochs": 300,
    "train.batch_size": 50,
    "train.learning_rate": 0.05,
    "train.schedule": "one_cycle",
    "train.nesterov": True,
    "train.weight_decay": 7e-4,
    "train.recompute_batch_norm": True,
    "train.checkpoint_every": 10,
    "eval.bins": 30,
    "eval.pooling": "prob_mean",
}
_PHOTOS = {
    "data.image_size": 256,
    "augment.pad": 0,
    "augment.resized_crop": 224,
    "model.name": "resnet34",
    "train.member_chunk": 3,
}
_DIGITS = {"model.name": "mnist_net", "augment.pad": 2, "augment.flip": False, "augment.cutout": 0}
# Training and validation images, and what differs from the recipe.
DATA = {
    "mnist": (450, 50, _DIGITS),
    "cifar10": (950, 50, {}),
    "cifar100": (4750, 250, {}),
    "imagenette": (950, 50, _PHOTOS),
    "imagewoof": (950, 50, _PHOTOS),
    "retinopathy_binary": (4750, 250, _PHOTOS),
}
SMALL = {
    "data.test_size": 2000,
    "data.image_size": 32,
    "augment.resized_crop": 0,
    "model.name": "resnet8",
    "method.members": 4,
    "train.epochs": 15,
}
ORDERS = {"A": "pool", "B": "calibrate_then_pool", "C": "joint", "D": "pool_then_calibrate"}
ONE_MEMBER = {"size": 1, "draws": 10, "order": "pool"}


def config(small, data, **changes):
    """A run's config. Keywords are dotted field names."""
    train, val, own = DATA[data]
    sizes = {"data.name": data, "data.train_size": train, "data.val_size": val}
    return RECIPE | sizes | own | (SMALL if small else {}) | changes


def orders(small, data, published):
    """One member and the orders [A] to [D], all from the same run."""
    views = {"one member": ONE_MEMBER} | {f"[{key}]": {"order": ORDERS[key]} for key in ORDERS}
    rows = [
        {"name": name, "config": config(small, data), "published": published.get(name, ""), **view}
        for name, view in views.items()
    ]
    return study(small, rows)


def study(small, rows, **settings):
    return _dre.study(small, rows) | {"seeds": (0,), **settings}
