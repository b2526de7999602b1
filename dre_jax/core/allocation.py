"""How a member's density is shared among its layers."""

import math
from collections.abc import Callable, Mapping

from dre_jax.core.masks import kept_count

Shapes = Mapping[str, tuple[int, ...]]


def uniform(shapes: Shapes, density: float) -> dict[str, float]:
    return dict.fromkeys(shapes, density)


def erk(shapes: Shapes, density: float, cap: float = 1.0) -> dict[str, float]:
    """Erdős-Rényi-Kernel: a layer's density goes with sum(shape) / prod(shape), up to ``cap``."""
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    budget = density * sum(sizes.values())
    densities = dict.fromkeys(shapes, cap)
    sparse = list(shapes)
    while sparse:
        scale = budget / sum(sum(shapes[name]) for name in sparse)
        wanted = {name: scale * sum(shapes[name]) / sizes[name] for name in sparse}
        fullest = max(sparse, key=wanted.__getitem__)
        if wanted[fullest] <= cap:
            return densities | wanted
        sparse.remove(fullest)
        budget -= cap * sizes[fullest]
    return densities


def capped_erk(shapes: Shapes, density: float) -> dict[str, float]:
    """ERK up to a half, where a layer has the most masks to choose from. A full one has one."""
    return erk(shapes, density, cap=max(0.5, density))


ALLOCATIONS: Mapping[str, Callable[[Shapes, float], dict[str, float]]] = {
    "uniform": uniform,
    "erk": erk,
    "capped_erk": capped_erk,
}


def kept_counts(shapes: Shapes, density: float, allocation: str) -> dict[str, int]:
    """How many weights each kernel keeps."""
    densities = ALLOCATIONS[allocation](shapes, density)
    return {name: kept_count(math.prod(shapes[name]), densities[name]) for name in shapes}
