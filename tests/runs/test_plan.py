import pytest

from tests.helpers import noise, trainer


@pytest.mark.parametrize(("examples", "size"), [(64, 32), (80, 32), (65, 33), (5120, 64)])
def test_the_chosen_batch_size_leaves_a_last_batch_at_least_half_full(examples, size):
    assert trainer({"train.batch_size": None}, data=noise(examples)).config.train.batch_size == size
