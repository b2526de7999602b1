"""The default network's features of a folder with train and test folders, kept on disk."""

from typing import NamedTuple

import numpy as np

from dre_jax.data.dataset import Dataset, Split
from dre_jax.data.findings import find
from dre_jax.data.splitting.flaws import mislabelled
from dre_jax.data.splitting.splits import stratified_order
from dre_jax.runs.planning.plan import make_plan
from dre_jax.runs.planning.resolve import requested_config
from dre_jax.runs.scoring import out_of_fold
from dre_jax.training.heads import fold_probes, pretrained_features


class Features(NamedTuple):
    train: np.ndarray
    train_labels: np.ndarray
    test: np.ndarray
    test_labels: np.ndarray


def features_of(folder, out):
    if not (path := out / f"{folder.name}_features.npz").exists():
        fields = {"data.name": folder, "data.dir": out / f"{folder.name}_cache"}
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


def audited_labels(features, labels, folds):
    """Out-of-fold logits, and the audit's findings from them."""
    split, names = Split.of(features, labels), tuple(map(str, range(labels.max() + 1)))
    clusters, logits = fold_probes(features, split, folds, len(names))
    held = out_of_fold(clusters, logits, features, split, folds)
    return logits, find(Dataset(names, split), held, np.flatnonzero(folds >= 0))
