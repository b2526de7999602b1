"""Ways to train against a shortcut, on MNIST with a colour that gives the digit away.

    dre-jax compare --config shortcuts [--small]

For your own slices, add such flags as --config.data.name=cells.csv --config.data.slice_by=type
--config.data.shortcut=None.
"""

import dre_jax

DATA = {"data.name": "mnist", "data.channels": 3, "data.shortcut": "colour", "data.classes": 3}
RUN = {"model.name": "resnet8", "model.width": 16, "augment.pad": 1, "train.validate_every": 0}
PAPER = {"method.name": "dre", "method.lams": (1.0, 10.0, 500.0)}
SLICES = {"method.robust_over": "slices"}
METHODS = {
    "The mean loss": {},
    "The paper's loss": PAPER,
    "Offsets by slice": SLICES,
    "With the softmax over slices": SLICES | PAPER | {"method.lams": (0.1, 1.0, 10.0)},
    "Offsets by cluster": {"method.robust_over": "clusters"},
}


def get_config(small=False):
    size = {"data.train_size": 3000, "train.epochs": 3} if small else {"train.epochs": 5}
    rows = []
    for name, fields in METHODS.items():
        config = dre_jax.get_config("auto")
        config.update_from_flattened_dict(DATA | RUN | size | {"data.val_size": 1000} | fields)
        rows.append({"name": name, "config": config})
    return {"rows": rows, "seeds": (0,) if small else (0, 1, 2)}
