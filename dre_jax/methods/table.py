"""The table of methods. All that the rest of the package knows of a method is in its entry."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from dre_jax.config import resolved
from dre_jax.config.schema import Config
from dre_jax.methods import adapting, pruning, regrowing
from dre_jax.methods.boosting import adaboost
from dre_jax.methods.dense import dense
from dre_jax.methods.edge_popup import edge_popup
from dre_jax.methods.interface import Method, Setup

ROBUST = ("lams", "lam_schedule", "stop_gradient")
_SCORES = ("density", "allocation", "weights", "score_scale", "same_scores", "learned_affine")
_PRUNED = ("density", "robust")
_REGROWN = (*_PRUNED, "update_every")
_PRETRAINED_MEMBERS = 5  # One for each fold.


class Entry(NamedTuple):
    build: Callable[[Setup], Method]
    reads: tuple[str, ...]  # Which of the config's method fields have an effect.
    members: int | None = 1  # By default. None is one for each λ.
    pooling: str = "logit_mean"
    sets_rates: bool = False  # Some of its steps have learning rates of their own.
    allows_mixup: bool = True
    lists_mean_loss: bool = False  # Its results give each member a λ of infinity.
    adapt: Callable[[Setup], Method] | None = None  # Builds it on a pretrained network.

    @property
    def trains_weights(self) -> bool:
        """Such methods get a backbone with affine BatchNorm and biases."""
        return "score_scale" not in self.reads


METHODS: Mapping[str, Entry] = {
    "dre": Entry(edge_popup, (*_SCORES, *ROBUST), members=None, adapt=adapting.masks),
    "sne": Entry(edge_popup, _SCORES, members=3, lists_mean_loss=True, adapt=adapting.masks),
    "edge_popup": Entry(edge_popup, _SCORES, adapt=adapting.masks),
    "adaboost": Entry(adaboost, _SCORES, members=3, allows_mixup=False),
    "dense": Entry(dense, ("robust",), adapt=adapting.fine_tuning),
    "l1": Entry(pruning.l1, _PRUNED, sets_rates=True),
    "lth": Entry(pruning.lth, (*_PRUNED, "rounds", "rewind")),
    "dlth": Entry(pruning.dlth, _PRUNED, sets_rates=True),
    "rigl": Entry(regrowing.rigl, _REGROWN),
    "dst_ensemble": Entry(regrowing.dst_ensemble, _REGROWN, members=3, pooling="prob_mean"),
    "cigl": Entry(regrowing.cigl, (*_REGROWN, "random_drop")),
    "sup_tickets": Entry(regrowing.sup_tickets, _REGROWN, sets_rates=True),
}


def member_count(config: Config) -> int:
    method, usual = config.method, METHODS[config.method.name].members
    if config.model.pretrained and usual and usual > 1:
        usual = _PRETRAINED_MEMBERS
    return method.members or usual or len(method.lams)


def is_robust(settings: resolved.Method) -> bool:
    reads = METHODS[settings.name].reads
    return "lams" in reads or ("robust" in reads and settings.robust)


def member_lams(settings: resolved.Method) -> tuple[float, ...]:
    return settings.lams if is_robust(settings) else (math.inf,) * settings.members


def folded_members(config: Config) -> int:
    """How many can each leave out a fold. Some methods see all examples between their phases."""
    return member_count(config) if METHODS[config.method.name].adapt else 1
