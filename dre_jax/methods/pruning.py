"""Methods that train densely and then prune: L1, lottery tickets, and dual lottery tickets."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from dre_jax.core.allocation import kept_counts
from dre_jax.core.draws import Arrays, largest_overall, random_masks
from dre_jax.core.masks import kept_count
from dre_jax.errors import UserError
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

_GENTLE_RATE = 1e-3
_FINE_TUNING_SHARE = 1 / 4
_KEPT_A_ROUND = 0.8
# The dual lottery ticket paper raises its penalty for 50,000 steps and holds it for 40,000, which
# is about half as long as the training that follows.
_EXTRUSION_SHARE = 1 / 2
_RISING_SHARE = 5 / 9
REWIND = "rewind"


def l1(setup: Setup) -> Method:
    """Train, keep the largest weights of the whole network, and fine-tune."""
    first = setup.phase._replace(finish=each_member(pruning(setup, setup.density)))
    return masked(setup)._replace(phases=(first, _gentle(setup, _FINE_TUNING_SHARE)))


def lth(setup: Setup) -> Method:
    """Train, prune, rewind the surviving weights, and repeat (Frankle and Carbin 2019)."""
    settings = setup.config.method
    rounds = settings.rounds or max(1, math.ceil(math.log(setup.density, _KEPT_A_ROUND) - 1e-9))

    def pruning_round(number: int) -> Phase:
        prune = pruning(setup, setup.density ** (number / rounds))

        def finish(member: Member) -> Member:
            member = prune(member)
            return member._replace(trained=apply_masks(group(member, REWIND), group(member, MASK)))

        return setup.phase._replace(finish=each_member(finish))

    def update(member: Member, gradients: Arrays, moment: Moment) -> Member:
        is_early = moment.clock.step < round(settings.rewind * setup.steps)
        kept = jax.lax.cond(is_early, lambda: member.trained, lambda: group(member, REWIND))
        return with_group(member, REWIND, kept)

    phases = (*map(pruning_round, range(1, rounds + 1)), setup.phase)
    return with_copy(masked(setup), REWIND)._replace(phases=phases, update=update)


def dlth(setup: Setup) -> Method:
    """Squeeze the network into a random mask by a penalty, then train (Bai et al. 2022)."""
    counts = _counts_between_dense_ends(setup)
    base = masked(setup, lambda key: random_masks(key, setup.shapes, counts))

    def weights(shared: Arrays, member: Member, moment: Moment | None) -> Arrays:
        if moment is None:
            return under_masks(member)
        masks = {
            path: mask | (moment.clock.phase == 0) for path, mask in group(member, MASK).items()
        }
        return apply_masks(member.trained, masks)

    def loss(losses: Array, member: Member, moment: Moment) -> tuple[Array, Arrays]:
        value, logged = base.loss(losses, member, moment)
        strength = (moment.clock.phase == 0) * jnp.minimum(moment.clock.progress / _RISING_SHARE, 1)
        outside = (member.trained[path] * ~mask for path, mask in group(member, MASK).items())
        penalty = sum(jnp.sum(array**2) for array in outside) / 2
        return value + strength * penalty, logged | {"penalty": strength}

    first = _gentle(setup, _EXTRUSION_SHARE)._replace(finish=each_member(_restarted))
    return base._replace(phases=(first, setup.phase), weights=weights, loss=loss)


def pruning(setup: Setup, density: float) -> Callable[[Member], Member]:
    """Keeps the largest of a member's surviving weights, over all layers together."""
    count = kept_count(setup.size, density)

    def prune(member: Member) -> Member:
        masks = largest_overall(member.trained, group(member, MASK), count)
        return _restarted(with_group(member, MASK, masks))

    return prune


def _restarted(member: Member) -> Member:
    velocity = jax.tree.map(jnp.zeros_like, member.velocity)
    return member._replace(trained=under_masks(member), velocity=velocity)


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
