"""Methods that train the weights: densely, and with pruning."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from dre_jax.core.algorithm import Context, Losses, Member, Rule
from dre_jax.core.draws import Stream, fold_in, initial_scores
from dre_jax.core.leaves import Arrays, Structure
from dre_jax.core.masks import Shapes, keep_largest, kept_count, kept_counts
from dre_jax.errors import UserError
from dre_jax.methods.interface import (
    Method,
    Phase,
    Setup,
    clock_of,
    each_member,
    group,
    named,
    with_group,
)

MASK = "mask"
_GENTLE_RATE = 1e-3
_FINE_TUNING_SHARE = 1 / 4
_KEPT_A_ROUND = 0.8
# The dual lottery ticket paper raises its penalty for 50,000 steps and holds it for 40,000, which
# is about half as long as the training that follows.
_EXTRUSION_SHARE = 1 / 2
_RISING_SHARE = 5 / 9
REWIND = "rewind"


def dense(setup: Setup) -> Method:
    """With several members it is a deep ensemble."""

    def init_member(key: Array, _: Structure, __: Arrays, member: Array) -> tuple[Arrays, Arrays]:
        return setup.network.init(fold_in(key, Stream.MEMBER, member)).params, {}

    rule = Rule(
        init_frozen=lambda key, structure, arrays: {},
        init_member=init_member,
        weights=lambda frozen, member, context: member.trained,
        objective=setup.objective,
    )
    return Method(rule, (setup.phase,))


def masked(setup: Setup, counts: dict[str, int] | None = None) -> Rule:
    """Trained weights under masks, which keep ``counts`` weights at random, or start full."""

    def first_masks(key: Array, member_id: Array, trained: Arrays) -> Arrays:
        masks = {path: jnp.ones(shape, bool) for path, shape in setup.shapes.items()}
        if counts:
            masks |= _random_masks(fold_in(key, Stream.MASK, member_id), setup.shapes, counts)
        return named(MASK, masks)

    rule = with_extras(dense(setup).rule, first_masks)
    return rule._replace(weights=lambda frozen, member, context: under_masks(member))


def with_extras(rule: Rule, first: Callable[[Array, Array, Arrays], Arrays]) -> Rule:
    """The rule with more extras, which start as ``first(key, member id, trained)``."""

    def init_member(
        key: Array, structure: Structure, arrays: Arrays, member_id: Array
    ) -> tuple[Arrays, Arrays]:
        trained, extras = rule.init_member(key, structure, arrays, member_id)
        return trained, extras | first(key, member_id, trained)

    return rule._replace(init_member=init_member)


def with_copy(rule: Rule, name: str) -> Rule:
    """The rule with a copy of each member's initial weights among its extras."""
    return with_extras(rule, lambda key, member_id, trained: named(name, trained))


def under_masks(member: Member) -> Arrays:
    return apply_masks(member.trained, group(member, MASK))


def apply_masks(arrays: Arrays, masks: Arrays) -> Arrays:
    return arrays | {path: arrays[path] * mask for path, mask in masks.items()}


def largest_among(values: Array, candidates: Array, count: int | Array) -> Array:
    """Booleans: the ``count`` largest ``|values|`` where ``candidates`` is true."""
    # A candidate of 0 must still beat those that are none.
    sizes = jnp.where(candidates, jnp.maximum(abs(values), jnp.finfo(values.dtype).tiny), 0)
    return keep_largest(sizes, count) > 0


def largest_overall(values: Arrays, candidates: Arrays, count: int) -> Arrays:
    """`largest_among` for the arrays of ``candidates`` as one."""
    flat, unravel = ravel_pytree(candidates)
    return unravel(largest_among(ravel_pytree({p: values[p] for p in candidates})[0], flat, count))


def _random_masks(key: Array, shapes: Shapes, counts: dict[str, int]) -> Arrays:
    scores = initial_scores(key, shapes, 1.0, dict.fromkeys(shapes, 1))
    return {path: keep_largest(scores[path], count) > 0 for path, count in counts.items()}


def l1(setup: Setup) -> Method:
    """Train, keep the largest weights of the whole network, and fine-tune."""
    first = setup.phase._replace(finish=each_member(pruning(setup, setup.density)))
    return Method(masked(setup), (first, _gentle(setup, _FINE_TUNING_SHARE)))


def lth(setup: Setup) -> Method:
    """Train, prune, rewind the surviving weights, and repeat (Frankle and Carbin 2019)."""
    rounds = int(setup.option("rounds", 0, 1000)) or max(
        1, math.ceil(math.log(setup.density, _KEPT_A_ROUND) - 1e-9)
    )

    def pruning_round(number: int) -> Phase:
        prune = pruning(setup, setup.density ** (number / rounds))

        def finish(member: Member) -> Member:
            member = prune(member)
            return member._replace(trained=apply_masks(group(member, REWIND), group(member, MASK)))

        return setup.phase._replace(finish=each_member(finish))

    def update(member: Member, gradients: Arrays, context: Context) -> Member:
        is_early = context.step < round(setup.option("rewind", 0) * setup.steps)
        kept = jax.lax.cond(is_early, lambda: member.trained, lambda: group(member, REWIND))
        return with_group(member, REWIND, kept)

    phases = (*map(pruning_round, range(1, rounds + 1)), setup.phase)
    return Method(with_copy(masked(setup), REWIND)._replace(update=update), phases)


def dlth(setup: Setup) -> Method:
    """Squeeze the network into a random mask by a penalty, then train (Bai et al. 2022)."""
    base = masked(setup, _counts_between_dense_ends(setup))

    def weights(frozen: Arrays, member: Member, context: Context | None) -> Arrays:
        if context is None:
            return under_masks(member)
        masks = {
            path: mask | (clock_of(context).phase == 0)
            for path, mask in group(member, MASK).items()
        }
        return apply_masks(member.trained, masks)

    def objective(batch_losses: Losses, member: Member, context: Context) -> tuple[Array, Arrays]:
        value, logged = base.objective(batch_losses, member, context)
        clock = clock_of(context)
        strength = (clock.phase == 0) * jnp.minimum(clock.progress / _RISING_SHARE, 1)
        outside = (member.trained[path] * ~mask for path, mask in group(member, MASK).items())
        penalty = sum(jnp.sum(array**2) for array in outside) / 2
        return value + strength * penalty, logged | {"penalty": strength}

    first = _gentle(setup, _EXTRUSION_SHARE)._replace(finish=each_member(_masks_applied))
    return Method(base._replace(weights=weights, objective=objective), (first, setup.phase))


def pruning(setup: Setup, density: float) -> Callable[[Member], Member]:
    """Keeps the largest of a member's surviving weights, over all layers together."""
    count = kept_count(setup.size, density)

    def prune(member: Member) -> Member:
        masks = largest_overall(member.trained, group(member, MASK), count)
        return _masks_applied(with_group(member, MASK, masks))

    return prune


def _masks_applied(member: Member) -> Member:
    return member._replace(trained=under_masks(member))


def _gentle(setup: Setup, share: float) -> Phase:
    return Phase(max(1, round(share * setup.phase.epochs)), lambda by_step, by_epoch: _GENTLE_RATE)


def _counts_between_dense_ends(setup: Setup) -> dict[str, int]:
    inner = {path: setup.shapes[path] for path in list(setup.network.multiply_adds)[1:-1]}
    inner_size = sum(map(math.prod, inner.values()))
    budget = setup.density * setup.size - (setup.size - inner_size)
    if budget <= 0 or not inner:
        raise UserError(
            "dlth keeps the first and last layers dense, and they are "
            f"{1 - inner_size / setup.size:.1%} of this network. Raise method.density above that."
        )
    return kept_counts(inner, min(1, budget / inner_size), "uniform")
