import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dre_jax.data.cache import RowCache
from dre_jax.errors import UserError

RECORD = 3 * 2 + 8


def fetch(cache, *keys):
    """Checks the rows, and tells which keys were computed."""
    keys, computed = np.array(keys, np.uint64), []

    def compute(places):
        computed.extend(keys[places].tolist())
        return (np.full((1, 3), key) for key in keys[places])

    store, rows = cache.rows(keys, compute)
    assert_array_equal(store[rows], np.tile(keys[:, None], 3))
    return computed


def test_only_new_keys_are_computed_also_after_a_kill(tmp_path):
    cache = RowCache(tmp_path, "a", (3,), 1e6)
    assert fetch(cache, 7, 3, 7, 5) == [7, 3, 5]
    assert fetch(cache, 5, 9, 3) == [9]
    cache.path.write_bytes(cache.path.read_bytes()[:-5])
    assert fetch(cache, 1, 9, 7) == [1, 9]
    assert fetch(RowCache(tmp_path, "b", (3,), 1e6), 7) == [7]


def test_the_budget_drops_other_networks_first_and_then_other_images(tmp_path):
    first, second = (RowCache(tmp_path, name, (3,), 5 * RECORD) for name in "ab")
    fetch(first, 1, 2), fetch(second, 1, 2, 3)
    assert first.path.exists()
    assert fetch(second, 4) == [4]
    assert not first.path.exists()
    assert fetch(second, 2, 5, 6) == [5, 6]
    assert second.path.stat().st_size == 3 * RECORD
    with pytest.raises(UserError, match="for 6 images"):
        second.check_budget(6)
