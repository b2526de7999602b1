"""The loss of a member with its own λ."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from dre_jax.config.schema import MethodConfig
from dre_jax.core.draws import Arrays
from dre_jax.core.robust_loss import dro_loss
from dre_jax.errors import UserError
from dre_jax.methods.interface import Member, Moment
from dre_jax.methods.schedules import scheduled_lam


def member_lams(settings: MethodConfig, is_robust: bool) -> Callable[[Array], Arrays]:
    """Gives the extras that `robust_loss` needs, for a member's slot."""
    assert settings.members is not None
    lams = settings.lams if is_robust else (math.inf,) * settings.members
    if len(lams) != settings.members:
        raise UserError(
            f"method.members is {settings.members}, but method.lams has {len(lams)} values. The "
            "robust loss takes one lam a member."
        )
    return lambda slot: {"lam": jnp.array(lams, jnp.float32)[slot]}


def robust_loss(
    settings: MethodConfig, losses: Array, member: Member, moment: Moment
) -> tuple[Array, Arrays]:
    lam = scheduled_lam(member.extras["lam"], settings.lam_schedule, moment.clock.epoch_progress)
    return dro_loss(losses, lam, stop_gradient=settings.stop_gradient), {"lam": lam}
