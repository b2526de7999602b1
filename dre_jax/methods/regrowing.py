"""Methods that stay sparse and move their masks: RigL, and those that build on it."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from dre_jax.core.algorithm import Context, Member
from dre_jax.core.leaves import Arrays
from dre_jax.core.masks import kept_counts
from dre_jax.methods.interface import (
    Method,
    Phase,
    Setup,
    each_member,
    group,
    with_group,
)
from dre_jax.methods.pruning import (
    MASK,
    apply_masks,
    largest_among,
    masked,
    pruning,
    under_masks,
    with_copy,
)

# The papers' intervals of 100 and 1,000 steps, as shares of 200 CIFAR epochs at batch 128.
_RIGL_INTERVAL = 100 / 78_200
_DST_INTERVAL = 1000 / 78_200
# In a short run, grown weights still need some steps to show their worth.
_LEAST_INTERVAL = 20
_LEAST_UPDATES = 4
_MOVING_SHARE = 0.75
_AVERAGED_SHARE = 0.2
_CYCLES = 3
_CYCLES_SHARE = 0.1
_CYCLE_RATES = (0.001, 0.005)
_CYCLE_DROP = 0.5
AVERAGE = "average"


def rigl(
    setup: Setup, interval: float = _RIGL_INTERVAL, drop: float = 0.3, steps: int | None = None
) -> Method:
    """Now and then, swap the smallest weights for those with most gradient (Evci et al. 2020)."""
    steps = steps or setup.steps
    counts = kept_counts(setup.shapes, setup.density, "erk")
    last = _MOVING_SHARE * steps
    every = round((setup.option("update_every", 0) or interval) * steps)
    if not setup.option("update_every", 0):
        every = max(every, min(_LEAST_INTERVAL, int(last / _LEAST_UPDATES)))
    every = max(every, 1)

    def update(member: Member, gradients: Arrays, context: Context) -> Member:
        done = context.step + 1
        share = drop * (1 + jnp.cos(jnp.pi * done / last)) / 2
        return _regrown_if((done % every == 0) & (done < last), member, gradients, share)

    return Method(masked(setup, counts)._replace(update=update), (setup.phase,))


def dst_ensemble(setup: Setup) -> Method:
    """Independent RigL networks that swap more weights, less often (Liu et al. 2022)."""
    return rigl(setup, _DST_INTERVAL, drop=0.5)


def cigl(setup: Setup) -> Method:
    """RigL with a second, random mask at each step, and averaged weights (Lei et al. 2023)."""
    base = with_copy(rigl(setup).rule, AVERAGE)
    first_averaged = setup.steps - max(1, round(_AVERAGED_SHARE * setup.steps))

    def weights(frozen: Arrays, member: Member, context: Context | None) -> Arrays:
        if context is None:
            return under_masks(member)
        # The loss has used the first three of these keys.
        keys = jax.random.split(jax.random.split(context.key, 4)[3], len(setup.shapes))
        kept = 1 - setup.option("random_drop", 0.01)
        layers = zip(keys, setup.shapes.items(), strict=True)
        masks = {path: jax.random.bernoulli(key, kept, shape) for key, (path, shape) in layers}
        return apply_masks(under_masks(member), masks)

    def update(member: Member, gradients: Arrays, context: Context) -> Member:
        member = base.update(member, gradients, context)
        count = jnp.asarray(context.step) + 1 - first_averaged
        return jax.lax.cond(
            count > 0,
            lambda: _averaged(member, weights({}, member, context), count),
            lambda: member,
        )

    phase = setup.phase._replace(finish=each_member(_to_average))
    return Method(base._replace(weights=weights, update=update), (phase,), averages_weights=True)


def sup_tickets(setup: Setup) -> Method:
    """RigL, then short cycles whose sub-networks are averaged and pruned (Yin et al. 2022)."""
    length = max(1, round(_CYCLES_SHARE * setup.steps / _CYCLES))
    start = max(1, setup.steps - _CYCLES * length)
    base = with_copy(rigl(setup, steps=start).rule, AVERAGE)
    prune = pruning(setup, setup.density)

    def learning_rate(by_step: float, by_epoch: float) -> float:
        step = round(by_step * setup.steps)
        low, high = _CYCLE_RATES
        if step < start:
            return setup.phase.learning_rate(step / start, by_epoch * setup.steps / start)
        return high - (high - low) * abs(2 * ((step - start) % length + 0.5) / length - 1)

    def update(member: Member, gradients: Arrays, context: Context) -> Member:
        member = base.update(member, gradients, context)
        cycles, rest = jnp.divmod(context.step + 1 - start, length)
        member = jax.lax.cond(
            (rest == 0) & (cycles > 0),
            lambda: _averaged(member, under_masks(member), cycles),
            lambda: member,
        )
        begins_cycle = (rest == 0) & (cycles >= 0) & (cycles < _CYCLES)
        return _regrown_if(begins_cycle, member, gradients, jnp.float32(_CYCLE_DROP))

    def finish(member: Member) -> Member:
        everywhere = jax.tree.map(jnp.ones_like, group(member, MASK))
        return prune(with_group(_to_average(member), MASK, everywhere))

    phase = Phase(setup.phase.epochs, learning_rate, finish=each_member(finish))
    return Method(base._replace(update=update), (phase,), averages_weights=True)


def regrown(member: Member, gradients: Arrays, share: Array) -> Member:
    """Each layer drops ``share`` of its kept weights, and grows as many others, at 0."""
    survivors = {}
    masks = {}
    for path, mask in group(member, MASK).items():
        kept = mask.sum()
        moved = jnp.minimum(
            jnp.floor(share * kept).astype(kept.dtype), math.prod(mask.shape) - kept
        )
        survivors[path] = largest_among(member.trained[path], mask, kept - moved)
        masks[path] = survivors[path] | largest_among(gradients[path], ~mask, moved)
    return with_group(member, MASK, masks)._replace(
        trained=apply_masks(member.trained, survivors),
        optimizer_state=_forgetting(member.optimizer_state, survivors),
    )


def _forgetting(optimizer_state: Any, masks: Arrays) -> Any:
    """The state with 0 outside the masks, in whatever it holds for each weight."""

    def forget(path: Any, leaf: Array) -> Array:
        mask = masks.get(getattr(path[-1], "key", "")) if path else None
        return leaf * mask if mask is not None and mask.shape == leaf.shape else leaf

    return jax.tree.map_with_path(forget, optimizer_state)


def _regrown_if(is_due: Array, member: Member, gradients: Arrays, share: Array) -> Member:
    return jax.lax.cond(is_due, lambda: regrown(member, gradients, share), lambda: member)


def _averaged(member: Member, weights: Arrays, count: Array) -> Member:
    """The member with ``weights`` as the ``count``-th term of its running mean."""
    means = group(member, AVERAGE)
    return with_group(
        member,
        AVERAGE,
        {path: (means[path] * (count - 1) + weights[path]) / count for path in means},
    )


def _to_average(member: Member) -> Member:
    return member._replace(trained=group(member, AVERAGE))
