"""AdaBoost (SAMME, Zhu et al. 2009) over edge-popup members."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from dre_jax.core.algorithm import Context, Losses, Member, State
from dre_jax.core.leaves import Arrays
from dre_jax.core.robust_loss import dro_loss
from dre_jax.methods.dense import (
    with_extras,
)
from dre_jax.methods.edge_popup import edge_popup
from dre_jax.methods.interface import (
    Method,
    PredictTrainingSet,
    Setup,
)
from dre_jax.models.network import LOGIT_SCALE

_LEAST_ERROR = 1e-4
_LEAST_ALPHA = 1e-3  # A member that is no better than chance gets almost no say.


def adaboost(setup: Setup) -> Method:
    """Members train in turn, each on examples weighted by the mistakes of those before it."""
    # The example weights are kept with a mean of 1.
    shapes = {"example_weights": (setup.examples,), "alpha": (), LOGIT_SCALE: ()}
    base = with_extras(
        edge_popup(setup).rule, lambda *_: {name: jnp.ones(shapes[name]) for name in shapes}
    )

    def weights(frozen: Arrays, member: Member, context: Context | None) -> Arrays:
        scale = {LOGIT_SCALE: member.extras[LOGIT_SCALE]} if context is None else {}
        return base.weights(frozen, member, context) | scale

    def objective(batch_losses: Losses, member: Member, context: Context) -> tuple[Array, Arrays]:
        boosted = member.extras["example_weights"][context.batch.rows] * batch_losses.losses
        return dro_loss(boosted, math.inf, weights=batch_losses.weights), {}

    phases = tuple(
        setup.phase._replace(slots=(slot,), finish=functools.partial(_boost, slot))
        for slot in range(setup.settings.members)
    )
    return Method(base._replace(weights=weights, objective=objective), phases)


def _boost(slot: int, state: State, predict: PredictTrainingSet) -> State:
    logits, labels = predict(state)
    extras: dict[str, Any] = {name: np.array(array) for name, array in state.members.extras.items()}
    wrong, weights = logits[slot].argmax(axis=-1) != labels, extras["example_weights"][slot]
    error = np.clip(np.average(wrong, weights=weights), _LEAST_ERROR, 1 - _LEAST_ERROR)
    alpha = max(math.log((1 - error) / error) + math.log(logits.shape[-1] - 1), _LEAST_ALPHA)
    extras["alpha"][slot] = alpha
    boosted = weights * np.exp(alpha * wrong)
    extras["example_weights"][slot + 1 :] = boosted / boosted.mean()
    if slot + 1 == len(logits):
        # The mean of logits scaled like this is their mean weighted by α.
        extras[LOGIT_SCALE] = extras["alpha"] / extras["alpha"].mean()
    return state._replace(members=state.members._replace(extras=extras))
