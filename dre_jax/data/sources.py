"""The table of named data sets."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path

from dre_jax.data.cifar import CIFAR10, CIFAR100, read_cifar
from dre_jax.data.dataset import Dataset
from dre_jax.data.digits import read_digits

SOURCES: Mapping[str, Callable[[Path], Dataset]] = {
    "digits": lambda root: read_digits(),
    "cifar10": functools.partial(read_cifar, CIFAR10),
    "cifar100": functools.partial(read_cifar, CIFAR100),
}
