"""DRE paper: all methods at 9% density on the CIFARs.

dre-jax compare --config dre_methods_9 [--small]
"""

import _dre

PUBLISHED = {
    "EP": "94.20 / 3.97 | 94.35 / 4.03 | 75.05 / 14.62 | 75.68 / 14.41",
    "DRE": "94.60 / 0.7 | 94.28 / 0.7 | 74.68 / 1.20 | 74.37 / 2.09",
}


def get_config(small=False):
    return _dre.study(small, _dre.method_rows(small, 0.09, PUBLISHED))
