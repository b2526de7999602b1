import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dre_jax import xla
from dre_jax.core.masks import joint_search, keep_cut
from dre_jax.cpu import selection
from dre_jax.cpu.selection import cpu_search

# Layers below, at and above a row of the joint table, keeping one, some and all.
SHAPES = [(1,), (3, 5), (1024,), (1025,), (3, 3, 16, 32), (2, 2048), (7,)]
COUNTS = [1, 1, 1024, 1024, 230, 2049, 7]


@pytest.mark.parametrize("search", [joint_search, cpu_search])
def test_every_layer_keeps_what_a_stable_sort_keeps(search):
    if search is cpu_search and not xla.on_cpu():
        pytest.skip("this search runs on a CPU")
    random = np.random.default_rng(0)
    # One member each with distinct scores, with many ties, and with nothing but ties.
    members = [
        np.float32([random.normal(size=shape), random.integers(-2, 3, shape), np.zeros(shape)])
        for shape in SHAPES
    ]

    def masks(layers):
        return list(map(keep_cut, layers, search(layers, COUNTS)))

    for layer, found, count in zip(members, jax.jit(jax.vmap(masks))(members), COUNTS, strict=True):
        for scores, mask in zip(layer, found, strict=True):
            expected = np.argsort(-np.abs(scores), axis=None, kind="stable")[:count]
            assert_array_equal(np.flatnonzero(mask), np.sort(expected))


@pytest.mark.skipif(not xla.on_cpu(), reason="this search runs on a CPU")
def test_the_cut_is_right_when_the_sample_holds_only_the_largest_scores():
    scores = np.random.default_rng(0).random(20_000, np.float32)
    scores[:: selection._SAMPLE_STEP] += 1
    (cut,) = cpu_search([scores], [2000])
    assert_array_equal(keep_cut(scores, cut), scores >= np.sort(scores)[-2000])
