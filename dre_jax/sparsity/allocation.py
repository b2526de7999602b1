"""How a member's density is shared among its layers."""

import math
from collections.abc import Callable, Mapping

from dre_jax.sparsity.masks import kept_count

Shapes = Mapping[str, tuple[int, ...]]


def uniform(shapes: Shapes, density: float) -> dict[str, float]:
    return dict.fromkeys(shapes, density)


def erk(shapes: Shapes, density: float) -> dict[str, float]:
    """Erdős-Rényi-Kernel: a layer's density goes with sum(shape) / prod(shape), up to 1."""
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    budget = density * sum(sizes.values())
    densities = dict.fromkeys(shapes, 1.0)
    sparse = list(shapes)
    while sparse:
        scale = budget / sum(sum(shapes[name]) for name in sparse)
        wanted = {name: scale * sum(shapes[name]) / sizes[name] for name in sparse}
        fullest = max(sparse, key=wanted.__getitem__)
        if wanted[fullest] <= 1:
            return densities | wanted
        sparse.remove(fullest)
        budget -= sizes[fullest]
    return densities


ALLOCATIONS: Mapping[str, Callable[[Shapes, float], dict[str, float]]] = {
    "uniform": uniform,
    "erk": erk,
}


def kept_counts(shapes: Shapes, density: float, allocation: str) -> dict[str, int]:
    """How many weights each kernel keeps."""
    densities = ALLOCATIONS[allocation](shapes, density)
    return {name: kept_count(math.prod(shapes[name]), densities[name]) for name in shapes}
