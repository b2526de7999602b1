"""The default network's features of a folder with train and test folders, kept on disk."""

from typing import NamedTuple

import numpy as np

from dre_jax.data.dataset import Split
from dre_jax.data.splitting.flaws import mislabelled
from dre_jax.data.splitting.splits import stratified_order
from dre_jax.runs.planning.plan import make_plan
from dre_jax.runs.planning.resolve import requested_config
from dre_jax.training.heads import pretrained_features


class Features(NamedTuple):
    train: np.ndarray
    train_labels: np.ndarray
    test: np.ndarray
    test_labels: np.ndarray


def features_of(folder, out):
    if not (path := out / f"{folder.name}_features.npz").exists():
        fields = {"data.name": folder, "data.dir": out / folder.name}
        trainer = make_plan(requested_config(fields)).trainer
        splits = (trainer.inputs.train, trainer.inputs.test)
        np.savez(
            path, *(a for s in splits for a in (pretrained_features(trainer.network, s), s.labels))
        )
    return Features(*np.load(path).values())


def folds_of(labels, seed=0):
    return np.argsort(stratified_order(labels, seed)) % 5


def with_wrong_labels(labels, seed):
    """A fifth of them changed at random."""
    changed = mislabelled(
        Split.of(labels, labels), labels.max() + 1, 0.2, np.random.RandomState(seed)
    )
    return changed.labels
