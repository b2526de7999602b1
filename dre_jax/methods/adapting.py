"""The members of a pretrained network: masks over its top, or its top fine-tuned."""

import math

import jax.numpy as jnp
from jax import Array

from dre_jax.core.algorithm import Context, Member, Rule
from dre_jax.core.leaves import Arrays, Structure
from dre_jax.core.masking import masking_rule
from dre_jax.methods.interface import Method, Setup
from dre_jax.models.counts import is_kernel
from dre_jax.models.pretrained.class_token import ClassToken
from dre_jax.models.pretrained.family import HEAD

# Adam walks a score about as far as the root of the steps. Scores that start that much higher lose
# about a percent of the weights in a run of any length.
_SCORE_SCALE_PER_ROOT_STEP = 0.0012
_FEWEST_STEPS = 100  # In fewer, all steps point one way, and would drop too many at once.
_BOLDEST = 3  # Several targets gain from dropping more, so their scores start that much lower.
_CLASS_TOKEN_BOLDNESS = 6  # One token's way must change more, by about a tenth of its weights.
_FINE_TUNING_RATE = 0.2  # As a share of the heads'.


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
