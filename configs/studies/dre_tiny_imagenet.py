"""DRE paper: TinyImageNet at 15% density.

dre-jax compare --config dre_tiny_imagenet [--small]
"""

import _dre

PUBLISHED = {
    ("resnet50", "DRE"): "71.57 / 1.51",
    ("resnet50", "DST ensemble"): "72.00 / 2.94",
    ("resnet50", "Sup-tickets"): "68.68 / 10.96",
}


def get_config(small=False):
    rows = [
        {
            "name": f"{model}: {method}",
            "config": _dre.config(small, "tiny_imagenet", model, 0.15, method),
            "published": PUBLISHED.get((model, method), ""),
        }
        for model in (["resnet8"] if small else ["resnet50", "resnet101", "wide_resnet101_2"])
        for method in ("Dense", "DST ensemble", "Sup-tickets", "EP", "SNE", "DRE")
    ]
    return _dre.study(small, rows)
