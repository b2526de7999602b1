import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dre_jax.config.schema import DataConfig
from dre_jax.data.dataset import Dataset, Split
from dre_jax.data.splitting.splits import make_splits


def dataset(counts):
    labels = np.repeat(range(len(counts)), counts)
    return Dataset(("x",) * len(counts), Split.of(np.zeros((len(labels), 1, 1, 1)), labels))


@given(st.lists(st.integers(1, 60), min_size=1, max_size=5), st.integers(0, 99))
def test_made_splits_share_nothing_lose_nothing_and_train_on_every_class(counts, seed):
    counts = [50, *counts]
    data = make_splits(dataset(counts), DataConfig(), seed)
    rows = np.concatenate([data.train.rows, data.val.rows, data.test.rows])
    assert sorted(rows) == list(range(sum(counts)))
    assert len(set(data.train.labels)) == len(counts)
    assert np.all(
        abs(np.bincount(data.test.labels, minlength=len(counts)) - np.multiply(counts, 0.2)) < 2
    )


def test_sizes_are_exact_seeded_and_leave_the_test_split_alone():
    source = dataset([600, 300, 100])
    source = Dataset(source.class_names, source.train, None, dataset([5, 5, 5]).train)
    config = DataConfig(train_size=100, val_size=0.05)
    first, again, other = (make_splits(source, config, seed) for seed in (0, 0, 1))
    assert np.bincount(first.train.labels).tolist() == [60, 30, 10]
    assert np.bincount(first.val.labels).tolist() == [30, 15, 5]
    assert first.test is source.test
    assert first.train.rows.tolist() == again.train.rows.tolist() != other.train.rows.tolist()


def test_imbalance_thins_every_split_alike():
    data = make_splits(dataset([1000] * 3), DataConfig(imbalance=100), 0)
    counts = [np.bincount(split.labels).tolist() for split in (data.train, data.val, data.test)]
    assert counts == [[720, 72, 7], [80, 8, 1], [200, 20, 2]]


def test_label_noise_is_exact_and_spares_the_test_split():
    source = dataset([250] * 4)
    data = make_splits(source, DataConfig(label_noise=0.25), 0)
    splits = (data.train, data.val, data.test)
    assert [np.mean(s.labels != source.train.labels[s.rows]) for s in splits] == [0.25, 0.25, 0]
    assert set(data.train.labels) == {0, 1, 2, 3}
