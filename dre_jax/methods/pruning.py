"""Methods that train densely and then prune: L1, lottery tickets, and dual lottery tickets."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from dre_jax.core.algorithm import Context, Losses, Member
from dre_jax.core.allocation import kept_counts
from dre_jax.core.leaves import Arrays
from dre_jax.core.masks import kept_count
from dre_jax.errors import UserError
from dre_jax.methods.dense import (
    MASK,
    apply_masks,
    largest_overall,
    masked,
    under_masks,
    with_copy,
)
from dre_jax.methods.extras import group, with_group
from dre_jax.methods.interface import (
    Method,
    Phase,
    Setup,
    clock_of,
    each_member,
)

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
    return Method(masked(setup), (first, _gentle(setup, _FINE_TUNING_SHARE)))


def lth(setup: Setup) -> Method:
    """Train, prune, rewind the surviving weights, and repeat (Frankle and Carbin 2019)."""
    settings = setup.settings
    rounds = settings.rounds or max(1, math.ceil(math.log(setup.density, _KEPT_A_ROUND) - 1e-9))

    def pruning_round(number: int) -> Phase:
        prune = pruning(setup, setup.density ** (number / rounds))

        def finish(member: Member) -> Member:
            member = prune(member)
            return member._replace(trained=apply_masks(group(member, REWIND), group(member, MASK)))

        return setup.phase._replace(finish=each_member(finish))

    def update(member: Member, gradients: Arrays, context: Context) -> Member:
        is_early = context.step < round(settings.rewind * setup.steps)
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
