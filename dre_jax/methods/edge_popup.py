"""Sub-networks of one frozen random network, found by training scores.

Edge-popup is from Ramanujan et al. 2020. With one robust loss a member it is the Distributionally
Robust Ensemble of Sapkota et al. 2023.
"""

import functools

from jax import Array

from dre_jax.core.allocation import kept_counts
from dre_jax.core.draws import Arrays, frozen_weights, initial_scores, masked_params
from dre_jax.core.search import joint_search
from dre_jax.kernels import ffi
from dre_jax.kernels.selection import cpu_search
from dre_jax.methods.interface import Member, Method, Moment, Setup, Stream, key_for
from dre_jax.methods.objective import member_lams, robust_loss


def edge_popup(setup: Setup, is_robust: bool = False) -> Method:
    seed, settings, shapes = setup.config.seed, setup.config.method, setup.shapes
    counts = kept_counts(shapes, setup.density, settings.allocation)
    lam_of = member_lams(settings, is_robust)
    search = cpu_search if setup.config.train.cpu_kernels and ffi.is_available() else joint_search

    def init_shared() -> Arrays:
        key = key_for(seed, Stream.SHARED)
        return setup.network.init(key).params | frozen_weights(key, shapes, settings.weights)

    def init_member(member_id: Array, slot: Array) -> tuple[Arrays, Arrays]:
        key = key_for(seed, Stream.MEMBER, 0 if settings.same_scores else member_id)
        affine = setup.network.init(key).params if settings.learned_affine else {}
        return affine | initial_scores(key, shapes, settings.score_scale), lam_of(slot)

    def weights(shared: Arrays, member: Member, moment: Moment | None) -> Arrays:
        affine = {path: array for path, array in member.trained.items() if path not in counts}
        return masked_params(shared | affine, member.trained, counts, search)

    loss = functools.partial(robust_loss, settings)
    return Method(setup.members, (setup.phase,), init_shared, init_member, weights, loss)
