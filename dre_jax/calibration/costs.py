"""The answer with the least expected cost."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dre_jax.calibration.query import Cost


def expected_costs(probs: Any, costs: Sequence[Cost]) -> Any:
    """Of each answer, shape (examples, classes). A mistake that is not listed costs 1."""
    classes = probs.shape[1]
    of_miss = np.ones(classes)
    for truth, answer, cost in costs:
        if answer is None:
            of_miss[truth] = cost
    weighed = probs * of_miss[None]
    expected = weighed.sum(axis=1, keepdims=True) - weighed
    for truth, answer, cost in costs:
        if answer is not None:
            extra = (cost - of_miss[truth]) * np.eye(1, classes, answer)
            expected = expected + probs[:, truth : truth + 1] * extra
    return expected
