"""The table of methods. All that the rest of the package knows of a method is in its entry."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from dre_jax.config.own_code import imported, is_code
from dre_jax.config.schema import Config, MethodConfig, ResolvedMethod
from dre_jax.errors import unknown_name
from dre_jax.methods import baselines, pruning, regrowing
from dre_jax.methods import masks as adapting
from dre_jax.methods.interface import Method, Setup
from dre_jax.methods.masks import adaboost, edge_popup
from dre_jax.methods.pruning import dense

ROBUST = ("lams", "lam_schedule", "stop_gradient")
_SCORES = ("density", "allocation", "weights", "score_scale", "same_scores", "learned_affine")
_PRUNED = ("density", "robust")
_REGROWN = ("update_every",)
_PRETRAINED_MEMBERS = 5  # One for each fold.


class Entry(NamedTuple):
    build: Callable[[Setup], Method]
    reads: tuple[str, ...]  # Which of the config's method fields have an effect.
    members: int | None = 1  # By default. None is one for each λ.
    pooling: str = "logit_mean"
    sets_rates: bool = False  # Some of its steps have learning rates of their own.
    weighs_examples: bool = False
    options: tuple[str, ...] | None = ()  # The names that method.options may have.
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
    "adaboost": Entry(adaboost, _SCORES, members=3, weighs_examples=True),
    "dense": Entry(dense, ("robust",), adapt=adapting.fine_tuning),
    "l1": Entry(pruning.l1, _PRUNED, sets_rates=True),
    "lth": Entry(pruning.lth, _PRUNED, options=("rounds", "rewind")),
    "dlth": Entry(pruning.dlth, _PRUNED, sets_rates=True),
    "rigl": Entry(regrowing.rigl, _PRUNED, options=_REGROWN),
    "dst_ensemble": Entry(
        regrowing.dst_ensemble, _PRUNED, options=_REGROWN, members=3, pooling="prob_mean"
    ),
    "cigl": Entry(regrowing.cigl, _PRUNED, options=(*_REGROWN, "random_drop")),
    "sup_tickets": Entry(regrowing.sup_tickets, _PRUNED, options=_REGROWN, sets_rates=True),
    "batch_ensemble": Entry(baselines.batch_ensemble, (), 4, "prob_mean"),
    "masksembles": Entry(baselines.masksembles, (), 4, "prob_mean", options=("scale",)),
    "mc_dropout": Entry(baselines.mc_dropout, (), 10, "prob_mean", options=("rate",)),
    "laplace": Entry(baselines.laplace, (), 10, "prob_mean"),
}


def method_entry(settings: MethodConfig) -> Entry:
    if is_code(settings.name):
        found = imported(settings.name)
        return (
            found
            if isinstance(found, Entry)
            else Entry(found, (*_SCORES, "robust"), 3, options=None)
        )
    if settings.name not in METHODS:
        raise unknown_name("method.name", settings.name, METHODS)
    return METHODS[settings.name]


def member_count(config: Config) -> int:
    method = config.method
    usual = method_entry(config.method).members
    if config.model.pretrained and usual and usual > 1:
        usual = _PRETRAINED_MEMBERS
    return method.members or usual or len(method.lams)


def is_robust(settings: MethodConfig) -> bool:
    reads = method_entry(settings).reads
    return "lams" in reads or ("robust" in reads and settings.robust)


def member_lams(settings: ResolvedMethod) -> tuple[float, ...]:
    return settings.lams if is_robust(settings) else (math.inf,) * settings.members


def folded_members(config: Config) -> int:
    """How many can each leave out a fold. Some methods see all examples between their phases."""
    return member_count(config) if method_entry(config.method).adapt else 1
