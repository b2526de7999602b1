"""AdaBoost (SAMME, Zhu et al. 2009) over edge-popup members."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from dre_jax.core.draws import Arrays
from dre_jax.errors import UserError
from dre_jax.methods.edge_popup import edge_popup
from dre_jax.methods.interface import Member, Method, Moment, PredictTrainingSet, Setup, State
from dre_jax.models.network import LOGIT_SCALE

_LEAST_ERROR = 1e-4
_LEAST_ALPHA = 1e-3  # A member that is no better than chance gets almost no say.


def adaboost(setup: Setup) -> Method:
    """Members train in turn, each on examples weighted by the mistakes of those before it."""
    if setup.config.augment.mixup:
        raise UserError("adaboost weighs single examples, and augment.mixup blends them. Drop one.")
    base = edge_popup(setup)

    def init_member(member_id: Array, slot: Array) -> tuple[Arrays, Arrays]:
        # The example weights are kept with a mean of 1.
        extras = {"example_weights": jnp.ones(setup.examples), "alpha": jnp.ones(())}
        return base.init_member(member_id, slot)[0], extras | {LOGIT_SCALE: jnp.ones(())}

    def weights(shared: Arrays, member: Member, moment: Moment | None) -> Arrays:
        scale = {LOGIT_SCALE: member.extras[LOGIT_SCALE]} if moment is None else {}
        return base.weights(shared, member, moment) | scale

    def loss(losses: Array, member: Member, moment: Moment) -> tuple[Array, Arrays]:
        return jnp.mean(member.extras["example_weights"][moment.rows] * losses), {}

    phases = tuple(
        setup.phase._replace(slots=(slot,), finish=functools.partial(_boost, slot))
        for slot in range(setup.members)
    )
    return base._replace(phases=phases, init_member=init_member, weights=weights, loss=loss)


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
