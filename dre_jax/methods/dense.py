"""Ordinary training of all weights. With several members it is a deep ensemble."""

from jax import Array

from dre_jax.config.schema import Config
from dre_jax.methods.interface import Method, Stream, key_for, single_phase
from dre_jax.models.network import Network
from dre_jax.sparsity.tree import Arrays


def dense(config: Config, network: Network) -> Method:
    assert config.method.members is not None

    def init_member(member_id: Array, slot: Array) -> tuple[Arrays, Arrays]:
        return network.init(key_for(config.seed, Stream.MEMBER, member_id)).params, {}

    return Method(
        members=config.method.members,
        phases=single_phase(config),
        init_shared=dict,
        init_member=init_member,
        weights=lambda shared, member, moment: member.trained,
        loss=lambda losses, member, moment: (losses.mean(), {}),
    )
