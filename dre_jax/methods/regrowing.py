"""Methods that stay sparse and move their masks: RigL, and those that build on it."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from dre_jax.core.allocation import kept_counts
from dre_jax.core.draws import Arrays, largest_among, random_masks
from dre_jax.methods.dense import (
    MASK,
    apply_masks,
    group,
    masked,
    under_masks,
    with_copy,
    with_group,
)
from dre_jax.methods.interface import Member, Method, Moment, Phase, Setup, each_member
from dre_jax.methods.pruning import pruning

# The papers' intervals of 100 and 1,000 steps, as shares of 200 CIFAR epochs at batch 128.
_RIGL_INTERVAL, _DST_INTERVAL = 100 / 78_200, 1000 / 78_200
# In a short run, grown weights still need some steps to show their worth.
_LEAST_INTERVAL, _LEAST_UPDATES = 20, 4
_MOVING_SHARE = 0.75
_AVERAGED_SHARE = 0.2
_CYCLES, _CYCLES_SHARE, _CYCLE_RATES, _CYCLE_DROP = 3, 0.1, (0.001, 0.005), 0.5
AVERAGE = "average"


def rigl(
    setup: Setup, interval: float = _RIGL_INTERVAL, drop: float = 0.3, steps: int | None = None
) -> Method:
    """Now and then, swap the smallest weights for those with most gradient (Evci et al. 2020)."""
    steps = steps or setup.steps
    counts, last = kept_counts(setup.shapes, setup.density, "erk"), _MOVING_SHARE * steps
    every = round((setup.config.method.update_every or interval) * steps)
    if setup.config.method.update_every is None:
        every = max(every, min(_LEAST_INTERVAL, int(last / _LEAST_UPDATES)))
    every = max(every, 1)

    def update(member: Member, gradients: Arrays, moment: Moment) -> Member:
        done = moment.clock.step + 1
        share = drop * (1 + jnp.cos(jnp.pi * done / last)) / 2
        return _regrown_if((done % every == 0) & (done < last), member, gradients, share)

    return masked(setup, lambda key: random_masks(key, setup.shapes, counts))._replace(
        update=update
    )


def dst_ensemble(setup: Setup) -> Method:
    """Independent RigL networks that swap more weights, less often (Liu et al. 2022)."""
    return rigl(setup, _DST_INTERVAL, drop=0.5)


def cigl(setup: Setup) -> Method:
    """RigL with a second, random mask at each step, and averaged weights (Lei et al. 2023)."""
    base = with_copy(rigl(setup), AVERAGE)
    first_averaged = setup.steps - max(1, round(_AVERAGED_SHARE * setup.steps))

    def weights(shared: Arrays, member: Member, moment: Moment | None) -> Arrays:
        if moment is None:
            return under_masks(member)
        keys, kept = (
            jax.random.split(moment.key, len(setup.shapes)),
            1 - setup.config.method.random_drop,
        )
        layers = zip(keys, setup.shapes.items(), strict=True)
        masks = {path: jax.random.bernoulli(key, kept, shape) for key, (path, shape) in layers}
        return apply_masks(under_masks(member), masks)

    def update(member: Member, gradients: Arrays, moment: Moment) -> Member:
        member = base.update(member, gradients, moment)
        count = jnp.asarray(moment.clock.step) + 1 - first_averaged
        return jax.lax.cond(
            count > 0, lambda: _averaged(member, weights({}, member, moment), count), lambda: member
        )

    phase = setup.phase._replace(finish=each_member(_to_average))
    return base._replace(phases=(phase,), weights=weights, update=update, averages_weights=True)


def sup_tickets(setup: Setup) -> Method:
    """RigL, then short cycles whose sub-networks are averaged and pruned (Yin et al. 2022)."""
    length = max(1, round(_CYCLES_SHARE * setup.steps / _CYCLES))
    start = max(1, setup.steps - _CYCLES * length)
    base, prune = with_copy(rigl(setup, steps=start), AVERAGE), pruning(setup, setup.density)

    def learning_rate(by_step: float, by_epoch: float) -> float:
        step, (low, high) = round(by_step * setup.steps), _CYCLE_RATES
        if step < start:
            return setup.phase.learning_rate(step / start, by_epoch * setup.steps / start)
        return high - (high - low) * abs(2 * ((step - start) % length + 0.5) / length - 1)

    def update(member: Member, gradients: Arrays, moment: Moment) -> Member:
        member = base.update(member, gradients, moment)
        cycles, rest = jnp.divmod(moment.clock.step + 1 - start, length)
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
    return base._replace(phases=(phase,), update=update, averages_weights=True)


def regrown(member: Member, gradients: Arrays, share: Array) -> Member:
    """Each layer drops ``share`` of its kept weights, and grows as many others, at 0."""
    survivors, masks = {}, {}
    for path, mask in group(member, MASK).items():
        kept = mask.sum()
        moved = jnp.minimum(
            jnp.floor(share * kept).astype(kept.dtype), math.prod(mask.shape) - kept
        )
        survivors[path] = largest_among(member.trained[path], mask, kept - moved)
        masks[path] = survivors[path] | largest_among(gradients[path], ~mask, moved)
    return with_group(member, MASK, masks)._replace(
        trained=apply_masks(member.trained, survivors),
        velocity=apply_masks(member.velocity, survivors),
    )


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
