"""Ordinary training of all weights, and the masked form that the pruning methods build on."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from dre_jax.core.algorithm import Member, Rule
from dre_jax.core.allocation import Shapes
from dre_jax.core.draws import Stream, fold_in, initial_scores
from dre_jax.core.leaves import Arrays, Structure
from dre_jax.core.masks import keep_largest
from dre_jax.methods.extras import group, named
from dre_jax.methods.interface import Method, Setup

MASK = "mask"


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
    scores = initial_scores(key, shapes, 1.0)
    return {path: keep_largest(scores[path], count) > 0 for path, count in counts.items()}
