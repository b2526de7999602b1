"""DRE paper: WRN-28-10 and a ViT on CIFAR-10. The density and the ViT's size are ours.

dre-jax compare --config dre_backbones [--small]
"""

import _dre

PUBLISHED = {
    ("wrn28_10", "EP"): "94.12 / 4.53",
    ("wrn28_10", "DRE"): "93.98 / 1.93",
    ("vit", "EP"): "86.16 / 10.01",
    ("vit", "DRE"): "85.53 / 4.18",
}


def get_config(small=False):
    narrow = {"model.width": 16} if small else {}
    rows = [
        {
            "name": f"{model}: {method}",
            "config": _dre.config(small, "cifar10", model, 0.15, method, **narrow),
            "published": published,
        }
        for (model, method), published in PUBLISHED.items()
    ]
    return _dre.study(small, rows)
