"""The table of methods."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from dre_jax.config.schema import MethodConfig
from dre_jax.methods import pruning, regrowing
from dre_jax.methods.boosting import adaboost
from dre_jax.methods.dense import dense
from dre_jax.methods.edge_popup import edge_popup
from dre_jax.methods.interface import Method, Setup


class Entry(NamedTuple):
    build: Callable[[Setup], Method]
    trains_weights: bool  # Such methods get a backbone with affine BatchNorm and biases.
    members: int | None = 1  # By default. None is one for each λ.
    pooling: str = "logit_mean"


METHODS: Mapping[str, Entry] = {
    "dre": Entry(partial(edge_popup, is_robust=True), trains_weights=False, members=None),
    "sne": Entry(edge_popup, trains_weights=False, members=3),
    "edge_popup": Entry(edge_popup, trains_weights=False),
    "adaboost": Entry(adaboost, trains_weights=False, members=3),
    "dense": Entry(dense, trains_weights=True),
    "l1": Entry(pruning.l1, trains_weights=True),
    "lth": Entry(pruning.lth, trains_weights=True),
    "dlth": Entry(pruning.dlth, trains_weights=True),
    "rigl": Entry(regrowing.rigl, trains_weights=True),
    "dst_ensemble": Entry(
        regrowing.dst_ensemble, trains_weights=True, members=3, pooling="prob_mean"
    ),
    "cigl": Entry(regrowing.cigl, trains_weights=True),
    "sup_tickets": Entry(regrowing.sup_tickets, trains_weights=True),
}


def used_lams(settings: MethodConfig) -> tuple[float, ...]:
    """Each member's λ, or nothing if the method has no robust form in use."""
    entry = METHODS[settings.name]
    if entry.members is None or (entry.trains_weights and settings.robust):
        return settings.lams
    return (math.inf,) * (settings.members or 0) if settings.name == "sne" else ()
