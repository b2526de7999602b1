"""DRE paper: calibration techniques on one 9% edge-popup network.

dre-jax compare --config dre_calibrators [--small]
"""

import _dre

PUBLISHED = {
    "TS": "93.42 / 0.96 | 93.42 / 1.37 | 73.06 / 1.72 | 73.40 / 2.45",
    "ETS": "93.42 / 0.97 | 93.42 / 1.37 | 73.06 / 1.76 | 73.40 / 2.40",
    "IROvA-TS": "89.90 / 1.45 | 88.69 / 0.89 | 60.87 / 1.56 | 60.77 / 2.86",
    "Label smoothing": "94.06 / 7.56 | 94.21 / 7.41 | 75.96 / 9.36 | 76.40 / 7.71",
    "EP, no validation": "94.20 / 3.97 | 94.35 / 4.03 | 75.05 / 14.62 | 75.68 / 14.41",
    "EP, validation": "93.42 / 4.46 | 93.42 / 4.83 | 73.06 / 15.56 | 73.40 / 15.88",
    "DRE": "94.60 / 0.7 | 94.28 / 0.7 | 74.68 / 1.20 | 74.37 / 2.09",
}
HELD_OUT = {"data.val_size": 0.2}
# The method, what changes in training, and how the logits are read.
ROWS = {
    "TS": ("EP", HELD_OUT, {"calibrator": "ts"}),
    "ETS": ("EP", HELD_OUT, {"calibrator": "ets"}),
    "IROvA-TS": ("EP", HELD_OUT, {"calibrator": "irova_ts"}),
    "Label smoothing": ("EP", {"train.label_smoothing": 0.1}, {}),
    "EP, no validation": ("EP", {}, {}),
    "EP, validation": ("EP", HELD_OUT, {"order": "pool"}),
    "DRE": ("DRE", {}, {}),
}


def get_config(small=False):
    rows = [
        {
            "name": f"{data} {model}: {name}",
            "config": _dre.config(small, data, model, 0.09, method, **changes),
            "published": _dre.figure(PUBLISHED, name, number),
            **view,
        }
        for number, data, model in _dre.columns(small)
        for name, (method, changes, view) in ROWS.items()
    ]
    return _dre.study(small, rows)
