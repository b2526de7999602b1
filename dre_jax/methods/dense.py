"""Ordinary training of all weights, and the masked form that the pruning methods build on."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from dre_jax.core.draws import Arrays
from dre_jax.methods.interface import Member, Method, Setup, Stream, key_for
from dre_jax.methods.objective import member_lams, robust_loss

MASK = "mask"


def dense(setup: Setup) -> Method:
    """With several members it is a deep ensemble."""
    settings = setup.config.method
    lam_of = member_lams(settings, settings.robust)

    def init_member(member_id: Array, slot: Array) -> tuple[Arrays, Arrays]:
        key = key_for(setup.config.seed, Stream.MEMBER, member_id)
        return setup.network.init(key).params, lam_of(slot)

    return Method(
        members=setup.members,
        phases=(setup.phase,),
        init_shared=dict,
        init_member=init_member,
        weights=lambda shared, member, moment: member.trained,
        loss=functools.partial(robust_loss, settings),
    )


def masked(setup: Setup, first_masks: Callable[[Array], Arrays] | None = None) -> Method:
    """Trained weights under masks, which ``first_masks`` draws from a key, or which start full."""
    base = dense(setup)

    def init_member(member_id: Array, slot: Array) -> tuple[Arrays, Arrays]:
        trained, extras = base.init_member(member_id, slot)
        masks = {path: jnp.ones(shape, bool) for path, shape in setup.shapes.items()}
        if first_masks:
            masks |= first_masks(key_for(setup.config.seed, Stream.MASK, member_id))
        return trained, extras | named(MASK, masks)

    return base._replace(
        init_member=init_member, weights=lambda shared, member, moment: under_masks(member)
    )


def with_copy(method: Method, name: str) -> Method:
    """The method with a copy of each member's initial weights among its extras."""

    def init_member(member_id: Array, slot: Array) -> tuple[Arrays, Arrays]:
        trained, extras = method.init_member(member_id, slot)
        return trained, extras | named(name, trained)

    return method._replace(init_member=init_member)


def under_masks(member: Member) -> Arrays:
    return apply_masks(member.trained, group(member, MASK))


def apply_masks(arrays: Arrays, masks: Arrays) -> Arrays:
    return arrays | {path: arrays[path] * mask for path, mask in masks.items()}


def named(name: str, arrays: Arrays) -> Arrays:
    """A tree of arrays as entries of a member's extras."""
    return {f"{name}/{path}": array for path, array in arrays.items()}


def group(member: Member, name: str) -> Arrays:
    """The inverse of `named`."""
    entries = (key.partition("/") for key in member.extras)
    return {
        path: member.extras[f"{own}/{path}"] for own, _, path in entries if own == name and path
    }


def with_group(member: Member, name: str, arrays: Arrays) -> Member:
    return member._replace(extras=member.extras | named(name, arrays))
