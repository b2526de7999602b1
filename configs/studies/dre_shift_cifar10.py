"""DRE paper: CIFAR-10-C, and SVHN as unknown classes. The small version generates its shift.

dre-jax compare --config dre_shift_cifar10 [--small]
"""

import _dre


def get_config(small=False):
    return _dre.shift_study(small, (0, 1), "cifar10_c")
