import math

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from dre_jax.core.draws import fan_ins_of, frozen_weights, initial_scores
from dre_jax.core.masks import capped_erk, erk, kept_counts

SHAPES = {"conv/kernel": (3, 3, 8, 64), "dense/kernel": (50, 100)}
KEY = jax.random.key(0)


def test_erk_by_hand():
    # A layer's count goes with the sum of its dimensions: 20 to 60.
    assert kept_counts({"a": (10, 10), "b": (30, 30)}, 0.2, "erk") == {"a": 50, "b": 150}
    # Here the first would get 150 of its 100, so it is dense and the second takes the rest.
    assert kept_counts({"a": (10, 10), "b": (30, 30)}, 0.6, "erk") == {"a": 100, "b": 500}
    assert kept_counts({"a": (10, 10), "b": (30, 30)}, 0.2, "uniform") == {"a": 20, "b": 180}


def test_capped_erk_by_hand():
    shapes = {"a": (10, 10), "b": (30, 30)}
    assert kept_counts(shapes, 0.1, "capped_erk") == {"a": 25, "b": 75}
    assert kept_counts(shapes, 0.4, "capped_erk") == {"a": 50, "b": 350}
    assert kept_counts(shapes, 0.6, "capped_erk") == {"a": 60, "b": 540}


@pytest.mark.parametrize("allocate", [erk, capped_erk])
@pytest.mark.parametrize("density", [0.001, 0.3, 0.49, 0.5, 0.99, 1])
def test_erk_spends_its_budget(allocate, density):
    spent = sum(own * math.prod(SHAPES[name]) for name, own in allocate(SHAPES, density).items())
    assert spent == pytest.approx(density * (4608 + 5000))


@pytest.mark.parametrize(("path", "fan_in"), [("conv/kernel", 72), ("dense/kernel", 50)])
def test_distributions(path, fan_in):
    fan_ins = fan_ins_of({name: np.zeros(shape) for name, shape in SHAPES.items()}, None)
    signed = frozen_weights(KEY, SHAPES, "signed_constant", fan_ins)[path]
    assert_allclose(abs(signed), math.sqrt(2 / fan_in), rtol=1e-6)
    assert (signed > 0).mean() == pytest.approx(0.5, abs=0.03)
    normal = frozen_weights(KEY, SHAPES, "kaiming_normal", fan_ins)[path]
    assert normal.std() == pytest.approx(math.sqrt(2 / fan_in), rel=0.04)
    scores = initial_scores(KEY, SHAPES, 0.3, fan_ins)[path] * math.sqrt(fan_in) / 0.3
    assert_allclose(np.quantile(scores, [0, 0.25, 1]), [-1, -0.5, 1], atol=0.04)
