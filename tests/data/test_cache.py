import numpy as np
from numpy.testing import assert_array_equal

from dre_jax.data.cache import Cache

ROW = np.dtype((np.float16, (3,)))
RECORD = 3 * 2 + 8 + 4


def fetch(cache, *keys):
    """Checks the rows, and tells which keys were computed."""
    keys, computed = np.array(keys, np.uint64), []

    def compute(places):
        computed.extend(keys[places].tolist())
        return (([place], np.full((1, 3), keys[place])) for place in places)

    store, rows = cache.rows(keys, compute)
    assert_array_equal(store[rows], np.tile(keys[:, None], 3))
    return computed


def test_only_new_keys_are_computed_also_after_a_kill(tmp_path):
    cache = Cache(tmp_path, "a", ROW, 1e6)
    assert fetch(cache, 7, 3, 7, 5) == [7, 3, 5]
    assert fetch(cache, 5, 9, 3) == [9]
    cache.path.write_bytes(cache.path.read_bytes()[:-5])
    assert fetch(cache, 1, 9, 7) == [1, 9]
    assert fetch(Cache(tmp_path, "b", ROW, 1e6), 7) == [7]


def test_damage_to_any_byte_is_noticed_and_mended_once(tmp_path):
    cache = Cache(tmp_path, "a", ROW, 1e6)
    fetch(cache, 1, 2, 3)
    sound = cache.path.read_bytes()
    for place in range(RECORD, 2 * RECORD):
        cache.path.write_bytes(sound[:place] + bytes([sound[place] ^ 1]) + sound[place + 1 :])
        assert (fetch(cache, 1, 2, 3), fetch(cache, 1, 2, 3)) == ([2], [])


def test_the_budget_drops_other_files_first_and_then_other_rows(tmp_path):
    first, second = (Cache(tmp_path, name, ROW, 5 * RECORD) for name in "ab")
    fetch(first, 1, 2), fetch(second, 1, 2, 3)
    assert first.path.exists()
    assert fetch(second, 4) == [4]
    assert not first.path.exists()
    assert fetch(second, 2, 5, 6) == [5, 6]
    assert second.path.stat().st_size == 3 * RECORD
