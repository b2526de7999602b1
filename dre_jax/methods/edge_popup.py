"""Sub-networks of one frozen random network, found by training scores.

Edge-popup is from Ramanujan et al. 2020. With one robust loss a member it is the Distributionally
Robust Ensemble of Sapkota et al. 2023.
"""

import math

import jax.numpy as jnp
from jax import Array

from dre_jax.config.schema import Config
from dre_jax.dro import dro_loss
from dre_jax.errors import UserError
from dre_jax.methods.interface import Member, Method, Moment, Stream, key_for, single_phase
from dre_jax.methods.schedules import scheduled_lam
from dre_jax.models.network import Network
from dre_jax.sparsity.allocation import kept_counts
from dre_jax.sparsity.tree import (
    Arrays,
    frozen_weights,
    initial_scores,
    kernel_shapes,
    masked_params,
)


def robust(config: Config, network: Network) -> Method:
    lams, members = config.method.lams, config.method.members
    if members != len(lams):
        raise UserError(
            f"method.members is {members}, but method.lams has {len(lams)} values. dre takes one "
            "lam a member: give as many, or leave method.members unset."
        )
    return _edge_popup(config, network, lams)


def plain(config: Config, network: Network) -> Method:
    assert config.method.members is not None
    return _edge_popup(config, network, (math.inf,) * config.method.members)


def _edge_popup(config: Config, network: Network, lams: tuple[float, ...]) -> Method:
    settings = config.method
    shapes = kernel_shapes(network.shapes.params)
    counts = kept_counts(shapes, settings.density / len(lams), settings.allocation)

    def init_shared() -> Arrays:
        key = key_for(config.seed, Stream.SHARED)
        return network.init(key).params | frozen_weights(key, shapes, settings.weights)

    def init_member(member_id: Array, slot: Array) -> tuple[Arrays, Arrays]:
        key = key_for(config.seed, Stream.MEMBER, 0 if settings.same_scores else member_id)
        lam = jnp.array(lams, jnp.float32)[slot]
        return initial_scores(key, shapes, settings.score_scale), {"lam": lam}

    def weights(shared: Arrays, member: Member, moment: Moment | None) -> Arrays:
        return masked_params(shared, member.trained, counts)

    def loss(losses: Array, member: Member, moment: Moment) -> tuple[Array, Arrays]:
        progress = moment.clock.epoch_progress
        lam = scheduled_lam(member.extras["lam"], settings.lam_schedule, progress)
        return dro_loss(losses, lam, stop_gradient=settings.stop_gradient), {"lam": lam}

    return Method(len(lams), single_phase(config), init_shared, init_member, weights, loss)
