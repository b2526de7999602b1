"""The DRE paper's Lemma 1 and Theorem 2, measured on its multi-view model. It takes seconds.

dre-jax compare --config multi_view [--small]
"""

import math


def get_config(small=False):
    return {
        "multi_view": {"lams": (math.inf, 10, 5, 2, 1, 0.5)},
        "seeds": range(2 if small else 10),
        "axes": ("1 / λ",),
    }
