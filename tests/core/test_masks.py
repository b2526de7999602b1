import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from dre_jax import topk_mask


def test_equal_scores_keep_the_same_three_everywhere():
    scores, expected = jnp.ones(10), [1] * 3 + [0] * 7
    assert_array_equal(topk_mask(scores, 0.3), expected)
    assert_array_equal(jax.jit(topk_mask)(scores, 0.3), expected)
    assert_array_equal(jax.vmap(lambda s: topk_mask(s, 0.3))(jnp.ones((2, 10))), [expected] * 2)


@pytest.mark.parametrize(("density", "kept"), [(0.29, 29), (0.9, 90), (1, 100), (1e-9, 1)])
def test_counts(density, kept):
    scores = jax.random.normal(jax.random.key(0), (10, 10))
    assert topk_mask(scores, density).sum() == jax.jit(topk_mask)(scores, density).sum() == kept


def test_ranks_magnitudes_and_passes_the_gradient_straight_through():
    scores = jnp.array([-3, 1, 2, 0.5])
    assert_array_equal(topk_mask(scores, 0.5), [1, 0, 1, 0])
    for density in (0.5, 1):
        gradient = jax.grad(lambda s, d=density: topk_mask(s, d).sum())(scores)
        assert_array_equal(gradient, [-1, 1, 1, 1])


@given(
    st.lists(
        st.floats(width=32, allow_nan=False, allow_subnormal=False) | st.sampled_from([0, 1, -1]),
        min_size=16,
        max_size=16,
    ),
    st.integers(1, 16),
    st.sampled_from([jnp.float32, jnp.bfloat16]),
)
def test_matches_a_stable_sort(values, kept, dtype):
    scores = jnp.array(values, jnp.float32).astype(dtype)
    expected = np.zeros(16)
    expected[np.argsort(-np.abs(np.float64(scores)), kind="stable")[:kept]] = 1
    mask = topk_mask(scores, kept / 16)
    assert mask.dtype == dtype
    assert_array_equal(np.float32(mask), expected)


def test_uses_no_sort():
    program = jax.jit(lambda s: topk_mask(s, 0.1)).lower(jnp.ones(100)).as_text()
    assert "stablehlo.while" in program
    assert not re.search(r"hlo\.(sort|top_k)", program)


@pytest.mark.parametrize("density", [0, -0.1, 1.5, float("nan")])
def test_bad_density(density):
    with pytest.raises(ValueError, match="density"):
        topk_mask(jnp.ones(4), density)
