"""Methods whose members are masks over a frozen network, random or pretrained."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from dre_jax.core.algorithm import Context, Losses, Member, Rule, State
from dre_jax.core.leaves import Arrays, Structure
from dre_jax.core.masking import masking_rule
from dre_jax.core.robust_loss import dro_loss
from dre_jax.methods.interface import (
    Method,
    PredictTrainingSet,
    Setup,
)
from dre_jax.methods.pruning import with_extras
from dre_jax.models.counts import is_kernel
from dre_jax.models.network import LOGIT_SCALE
from dre_jax.models.pretrained.class_token import ClassToken
from dre_jax.models.pretrained.family import HEAD

# Adam walks a score about as far as the root of the steps. Scores that start that much higher lose
# about a percent of the weights in a run of any length.
_SCORE_SCALE_PER_ROOT_STEP = 0.0012
_FEWEST_STEPS = 100  # In fewer, all steps point one way, and would drop too many at once.
_BOLDEST = 3  # Several targets gain from dropping more, so their scores start that much lower.
_CLASS_TOKEN_BOLDNESS = 6  # One token's way must change more, by about a tenth of its weights.
_FINE_TUNING_RATE = 0.2  # As a share of the heads'.
_LEAST_ERROR = 1e-4
_LEAST_ALPHA = 1e-3  # A member that is no better than chance gets almost no say.


def edge_popup(setup: Setup) -> Method:
    settings = setup.settings
    rule = masking_rule(
        setup.objective,
        setup.density,
        masked=lambda path, leaf: is_kernel(path),
        trained=settings.learned_affine,
        allocation=settings.allocation,
        distribution=settings.weights,
        score_scale=settings.score_scale,
        same_scores=settings.same_scores,
        search=setup.search,
        fresh_params=lambda key: setup.network.init(key).params,
    )
    return Method(rule, (setup.phase,))


def masks(setup: Setup) -> Method:
    scale = _SCORE_SCALE_PER_ROOT_STEP * math.sqrt(max(setup.steps, _FEWEST_STEPS))
    is_one_token = isinstance(setup.network.module, ClassToken)
    boldness = _CLASS_TOKEN_BOLDNESS if is_one_token else min(setup.targets, _BOLDEST)
    rule = masking_rule(
        setup.objective,
        None,
        masked=lambda path, leaf: is_kernel(path) and not path.startswith(HEAD),
        trained=lambda path, leaf: path.startswith(HEAD),
        score_scale=scale / boldness,
        same_scores=setup.settings.same_scores,
    )
    return Method(rule, (setup.phase,))


def fine_tuning(setup: Setup) -> Method:
    """A member trains its head, and a change to each other weight."""

    def init_frozen(key: Array, structure: Structure, arrays: Arrays) -> Arrays:
        return {path: array for path, array in arrays.items() if not path.startswith(HEAD)}

    def init_member(key: Array, _: Structure, arrays: Arrays, __: Array) -> tuple[Arrays, Arrays]:
        return {path: jnp.zeros_like(array) for path, array in arrays.items()}, {}

    def weights(frozen: Arrays, member: Member, context: Context | None) -> Arrays:
        trained = member.trained
        return trained | {
            path: start + _FINE_TUNING_RATE * trained[path] for path, start in frozen.items()
        }

    return Method(Rule(init_frozen, init_member, weights, setup.objective), (setup.phase,))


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
    logits, _, labels = predict(state, slot)
    extras: dict[str, Any] = {name: np.array(array) for name, array in state.members.extras.items()}
    wrong = logits.argmax(axis=-1) != labels
    weights = extras["example_weights"][slot]
    error = np.clip(np.average(wrong, weights=weights), _LEAST_ERROR, 1 - _LEAST_ERROR)
    alpha = max(math.log((1 - error) / error) + math.log(logits.shape[-1] - 1), _LEAST_ALPHA)
    extras["alpha"][slot] = alpha
    boosted = weights * np.exp(alpha * wrong)
    extras["example_weights"][slot + 1 :] = boosted / boosted.mean()
    if slot + 1 == len(state.members.id):
        # The mean of logits scaled like this is their mean weighted by α.
        extras[LOGIT_SCALE] = extras["alpha"] / extras["alpha"].mean()
    return state._replace(members=state.members._replace(extras=extras))
