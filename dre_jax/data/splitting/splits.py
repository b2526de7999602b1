"""Seeded, stratified subsets and the splits that a source lacks.

Only a class that chance leaves too few or too many places has some of its groups moved.
"""

import heapq
import math
from dataclasses import dataclass

import numpy as np

from dre_jax import terminal
from dre_jax.config.schema import DataConfig
from dre_jax.data.cache import key_of
from dre_jax.data.dataset import Dataset, Split, TrainingData
from dre_jax.data.splitting.flaws import imbalanced, mislabelled, with_shortcut
from dre_jax.data.splitting.groups import History
from dre_jax.errors import UserError, counted

_TEST_SHARE = 0.2
_MOST_TEST = 10_000
_VAL_SHARE = 0.1
_MOST_VAL = 5_000
_STREAMS = {"train": 0, "val": 1, "test": 2, "flaws": 3, "folds": 4}
_FEWEST_FOLDS = 5
_FEWEST_TESTED = 10  # Fewer say less than all the others do out of fold.


def stratified_order(
    labels: np.ndarray, seed: int, stream: int = 0, is_late: np.ndarray | None = None
) -> np.ndarray:
    """A shuffle in which every prefix has about the whole's class shares.

    The examples that ``is_late`` marks come last in their class.
    """
    # RandomState, unlike Generator, gives the same numbers in every NumPy release.
    random = np.random.RandomState([seed, stream])
    shuffled = random.permutation(len(labels))
    if is_late is not None:
        shuffled = shuffled[np.argsort(is_late[shuffled], kind="stable")]
    grouped = shuffled[np.argsort(labels[shuffled], kind="stable")]
    _, starts, counts = np.unique(labels[grouped], return_index=True, return_counts=True)
    rank = np.arange(len(labels)) - np.repeat(starts, counts)
    position = (rank + 0.5) / np.repeat(counts, counts)
    return grouped[np.lexsort((random.random_sample(len(labels)), position))]


def make_splits(
    dataset: Dataset,
    config: DataConfig,
    seed: int,
    members: int = 1,
    history: History | None = None,
) -> TrainingData:
    """The run's splits. Missing ones come out of the training split, never the test split.

    Several ``members`` can each leave out a fold, in place of a validation split.
    """
    history = history or History()
    learnt = history.learnt
    classes = len(dataset.class_names)
    random = np.random.RandomState([seed, _STREAMS["flaws"]])
    train, val, test = (
        split and imbalanced(split, classes, config.imbalance, random)
        for split in (dataset.train, dataset.val, dataset.test)
    )
    if train is None:
        raise UserError(f"{config.name} has no training split.")
    val = val and _unlearnt(val, "val", learnt)
    test = test and _unlearnt(test, "test", learnt)
    is_stable = history.splits_stay and train.groups is not None
    splitter = Splitter(seed, config.names_groups, history, is_stable)
    is_folded = config.out_of_fold and members > 1 and val is None and config.val_size is None
    is_folded &= learnt is None or is_stable
    is_few = round(_TEST_SHARE * np.sum(~train.examples["is_picked"])) < _FEWEST_TESTED

    def default_size(available: int, share: float, most: int) -> float:
        return min(share, most / available) if is_stable else min(_count(share, available), most)

    if test is not None and config.test_size != 0:
        test = subset(test, config.test_size, "test", seed)
    elif config.test_size == 0 or (
        config.test_size is None and is_few and is_folded and history.splits_stay
    ):
        test = train.take(slice(0))
    else:
        train, test = splitter.hold_out(
            train, config.test_size or default_size(len(train), _TEST_SHARE, _MOST_TEST), "test"
        )
    spare = len(train) - len(np.unique(train.labels))
    if config.val_size == 0 or is_folded:
        val = None
    elif val is not None:
        val = subset(val, config.val_size, "val", seed)
    elif config.val_size or spare:
        size = config.val_size or min(default_size(len(train), _VAL_SHARE, _MOST_VAL), spare)
        train, val = splitter.hold_out(train, size, "val")
    train = subset(train, config.train_size, "train", seed)
    if config.label_noise:
        train = mislabelled(train, classes, config.label_noise, random)
        val = val and mislabelled(val, classes, config.label_noise, random)
    folds = splitter.folds(train, members) if is_folded else None
    if not (test or val) and folds is None:
        raise UserError(
            "Without test images, a validation split or folds must judge the model, and there are "
            "none. Add images, or set data.test_size or data.val_size."
        )
    is_random = dataset.test is None and dataset.val is None
    return TrainingData(
        dataset.class_names,
        val=val,
        form=dataset.form,
        targets=dataset.targets,
        train=train,
        test=test,
        folds=folds,
        is_split_at_random=is_random,
    )


def painted(data: TrainingData, config: DataConfig, seed: int) -> TrainingData:
    """With any shortcut that the config plants."""
    random = np.random.RandomState([seed, _STREAMS["flaws"]])
    classes = len(data.class_names)
    kind = config.shortcut
    return (
        data.changed(lambda n, s: s and with_shortcut(s, classes, kind, n == "test", random))
        if kind
        else data
    )


@dataclass(frozen=True)
class Splitter:
    """Deals out groups: by their identity if ``is_stable``, and else by a stratified shuffle."""

    seed: int
    has_subjects: bool
    history: History = History()
    is_stable: bool = False

    def groups(self, split: Split) -> np.ndarray:
        """Numbered from 0."""
        if split.groups is None or not (self.has_subjects or self.history.keeps_copies):
            return np.arange(len(split))
        groups = np.unique(split.groups, return_inverse=True)[1]
        # With one picture a class there would be no folds.
        is_hopeless = not self.has_subjects and _is_needed(split.labels, groups).all()
        return np.arange(len(split)) if is_hopeless else groups

    def hold_out(self, train: Split, size: float, name: str) -> tuple[Split, Split]:
        """The rest, and what is held out. A count cannot stay the same as images are added."""
        groups = self.groups(train)
        is_learnt = self._is_learnt(train)
        is_barred = is_learnt | train.examples["is_picked"]
        is_held = np.zeros(len(train), bool)
        if self.is_stable and isinstance(size, float) and size < 1:
            draws = _draws(train, groups, self.seed, _STREAMS[name])
            # If the old run was split in another way, what it spared is all that can be held out.
            is_other = np.sum(draws[groups][is_learnt] < size) > size * is_learnt.sum() / 2
            is_free = np.bincount(groups, is_barred) == 0
            is_held = held_out(train.labels, groups, draws, is_free, max(size, 0.5 * is_other))
        if not is_held.any():
            is_barred = is_learnt if is_barred.all() else is_barred
            is_held = self._shuffled(train, groups, _count(size, len(train)), name, is_barred)
        return train.take(~is_held), train.take(is_held)

    def folds(self, split: Split, members: int) -> np.ndarray | None:
        groups = self.groups(split)
        if not self.is_stable:
            return deal_folds(split, groups, members, self.seed)
        # Each example is free, or must stay in its old fold, or is in none.
        count = max(members, _FEWEST_FOLDS)
        bound = np.full(len(split), count)
        is_learnt = self._is_learnt(split)
        bound[is_learnt] = [
            self.history.folds.get(each, -1) for each in split.digests()[is_learnt].tolist()
        ]
        if not split.examples["is_picked"].all():
            bound[split.examples["is_picked"]] = -1
        elif not is_learnt.any():
            terminal.say(
                "Note: every image was picked for being hard, so the figures will be too low."
            )
        given = np.full(groups.max() + 1, count)
        np.minimum.at(given, groups, bound)
        given[groups[(bound < count) & (bound != given[groups])]] = -1
        draws = _draws(split, groups, self.seed, _STREAMS["folds"])
        folds = dealt(split.labels, groups, draws, given, count)
        folds[folds >= members] = -1
        return folds if np.any(folds >= 0) else None

    def _is_learnt(self, split: Split) -> np.ndarray:
        learnt = self.history.learnt
        return np.zeros(len(split), bool) if learnt is None else np.isin(split.digests(), learnt)

    def _shuffled(
        self, train: Split, groups: np.ndarray, count: int, name: str, is_barred: np.ndarray
    ) -> np.ndarray:
        order = stratified_order(train.labels, self.seed, _STREAMS[name], is_barred)
        # Each class keeps one example to train on.
        last_of_class = np.unique(train.labels[order[::-1]], return_index=True)[1]
        candidates = np.delete(order, len(order) - 1 - last_of_class)
        candidates = candidates[~is_barred[candidates]]
        if is_barred.any() and not len(candidates):
            raise UserError(
                f"No image is left for the {name} split that the run of train.start_from has not "
                "learnt. Add images, or lower data.test_size."
            )
        if count > len(candidates) and not is_barred.any():
            raise UserError(
                f"Cannot hold out {count:,} of {len(train):,} training examples as the {name} "
                f"split and still train on every class. Add images or lower data.{name}_size."
            )
        spare = _in_order(groups[candidates])
        spare = spare[~np.isin(spare, np.delete(groups, candidates))]
        if not len(spare) and self.has_subjects:
            raise UserError(
                f"No {name} split can be made: each group is needed to train on some class. Give "
                "more groups, or a split of your own."
                + " Or set data.val_size=0."
                * (name == "val")
            )
        if not len(spare):  # No split can be honest. The verdict gives the overlap.
            groups = np.arange(len(train))
            spare = candidates
        reached = np.cumsum(np.bincount(groups)[spare])
        return np.isin(groups, spare[: np.abs(reached - count).argmin() + 1])


def _is_needed(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Whether each example's group is the only one of some class."""
    classes, owners = np.unique(np.c_[labels, groups], axis=0).T
    return np.isin(groups, owners[np.bincount(classes)[classes] == 1])


def _in_order(groups: np.ndarray) -> np.ndarray:
    """Each once, as they first appear."""
    return groups[np.sort(np.unique(groups, return_index=True)[1])]


def deal_folds(split: Split, groups: np.ndarray, members: int, seed: int) -> np.ndarray | None:
    """Class by class, each group joins the smallest fold. A class's only group is in none."""
    labels = split.labels
    order = stratified_order(labels, seed, _STREAMS["folds"])
    order = order[np.argsort(labels[order], kind="stable")]
    order = order[~_is_needed(labels, groups)[order]]
    sizes = np.bincount(groups)
    folds = np.full(groups.max() + 1, -1)
    filled = [(0, fold) for fold in range(max(members, _FEWEST_FOLDS))]
    for group in _in_order(groups[order]):
        size, folds[group] = filled[0]
        heapq.heapreplace(filled, (size + int(sizes[group]), filled[0][1]))
    return np.where(folds < members, folds, -1)[groups] if len(order) else None


def subset(split: Split, size: float | None, name: str, seed: int) -> Split:
    if size is None:
        return split
    count = _count(size, len(split))
    if count > len(split):
        raise UserError(
            f"data.{name}_size is {count:,}, but only {len(split):,} examples are available for "
            "that split. Lower it, or set it to None for all of them."
        )
    return split.take(np.sort(stratified_order(split.labels, seed, _STREAMS[name])[:count]))


def _unlearnt(split: Split, name: str, learnt: np.ndarray | None) -> Split:
    if learnt is None or not (is_learnt := np.isin(split.digests(), learnt)).any():
        return split
    if is_learnt.all():
        raise UserError(f"The run of train.start_from learnt every image of the {name} split.")
    images = counted(is_learnt.sum(), f"{name} image")
    terminal.say(f"Note: leaving out {images} that the old run learnt.")
    return split.take(~is_learnt)


def _count(size: float, available: int) -> int:
    return max(1, round(size * available)) if isinstance(size, float) else int(size)


def _draws(split: Split, groups: np.ndarray, seed: int, stream: int) -> np.ndarray:
    """A number in [0, 1) for each group: from its subject's name, or else from its pixels."""
    subjects = split.examples["subject"]
    keys = split.digests().copy()
    keys[subjects.astype(bool)] = [key_of(subject) for subject in subjects if subject]
    least = np.full(groups.max() + 1, np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(least, groups, keys)
    return np.array([key_of((seed, stream, key)) / 2**64 for key in least.tolist()])


def held_out(
    labels: np.ndarray, groups: np.ndarray, draws: np.ndarray, is_free: np.ndarray, share: float
) -> np.ndarray:
    """Which examples are held out. ``is_free`` marks the groups that may be."""
    is_held = is_free & (draws < share)
    classes = _groups_by_class(labels, groups)
    for own in classes:
        free = own[is_free[own]][np.argsort(draws[own[is_free[own]]])]
        fewest = max(1, math.floor(share * len(free) / 2))
        most = math.ceil(2 * share * len(free))
        is_held[free[:fewest]] = True
        is_held[free[most:]] = False
    for own in classes:  # Each class keeps a group to train on.
        if is_held[own].all():
            is_held[own[draws[own].argmax()]] = False
    return is_held[groups]


def dealt(
    labels: np.ndarray, groups: np.ndarray, draws: np.ndarray, given: np.ndarray, count: int
) -> np.ndarray:
    """Each example's fold. A group's ``given`` fold stands, and ``count`` leaves it to its draw."""
    folds = np.where(given < count, given, (draws * count).astype(int))
    for own in _groups_by_class(labels, groups):
        free = own[given[own] == count]
        if len(own) == 1:
            folds[free] = -1  # Its member would never have seen the class.
        while len(own) > 1 and len(free):
            sizes = np.bincount(folds[own][folds[own] >= 0], minlength=count)
            movable = free[sizes[folds[free]] > 1]
            if sizes.all() or not len(movable := movable[folds[movable] >= 0]):
                break
            folds[movable[np.lexsort((draws[movable], sizes[folds[movable]]))[-1]]] = sizes.argmin()
    return folds[groups]


def _groups_by_class(labels: np.ndarray, groups: np.ndarray) -> list[np.ndarray]:
    classes, owners = np.unique(np.c_[labels, groups], axis=0).T
    return np.split(owners, np.flatnonzero(np.diff(classes)) + 1)
