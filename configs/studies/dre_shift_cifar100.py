"""DRE paper: CIFAR-100-C, and SVHN as unknown classes. The small version generates its shift.

dre-jax compare --config dre_shift_cifar100 [--small]
"""

import _dre


def get_config(small=False):
    return _dre.shift_study(small, (2, 3), "cifar100_c")
