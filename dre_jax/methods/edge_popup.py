"""Sub-networks of one frozen random network: the core's masked ensemble, as a config sets it."""

from dre_jax.core.masking import masking_rule
from dre_jax.methods.interface import Method, Setup
from dre_jax.models.counts import is_kernel


def edge_popup(setup: Setup) -> Method:
    settings = setup.settings
    rule = masking_rule(
        setup.objective,
        setup.density,
        masked=lambda path, leaf: is_kernel(path),
        trained=settings.learned_affine,
        allocation=settings.allocation,
        distribution=settings.weights,
        score_scale=settings.score_scale,
        same_scores=settings.same_scores,
        search=setup.search,
        fresh_params=lambda key: setup.network.init(key).params,
    )
    return Method(rule, (setup.phase,))
