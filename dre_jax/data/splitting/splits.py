"""Seeded, stratified subsets and the splits that a source lacks."""

import functools
import heapq
from collections.abc import Mapping

import numpy as np

from dre_jax import terminal
from dre_jax.config.schema import DataConfig
from dre_jax.data.dataset import Dataset, Split, TrainingData
from dre_jax.data.splitting import stable
from dre_jax.data.splitting.flaws import imbalanced, mislabelled, with_shortcut
from dre_jax.errors import UserError, counted

_TEST_SHARE, _MOST_TEST = 0.2, 10_000
_VAL_SHARE, _MOST_VAL = 0.1, 5_000
_STREAMS = {"train": 0, "val": 1, "test": 2, "flaws": 3, "folds": 4}
_FEWEST_FOLDS = 5
_FEWEST_TESTED = 10  # Fewer say less than all the others do out of fold.
SPLITTING = 2  # The newest rules. docs/data.md describes both.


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
    learnt: np.ndarray | None = None,
    members: int = 1,
    old_folds: Mapping[int, int] | None = None,
) -> TrainingData:
    """The run's splits. Missing ones come out of the training split, never the test split.

    ``learnt`` has the digests of images that the members know already, and so cannot test them.
    Several ``members`` can each leave out a fold, in place of a validation split. ``old_folds``
    says which member has left out each of the learnt images so far.
    """
    classes, random = len(dataset.class_names), np.random.RandomState([seed, _STREAMS["flaws"]])
    train, val, test = (
        split and imbalanced(split, classes, config.imbalance, random)
        for split in (dataset.train, dataset.val, dataset.test)
    )
    if train is None:
        raise UserError(f"{config.name} has no training split.")
    val, test = val and _unlearnt(val, "val", learnt), test and _unlearnt(test, "test", learnt)
    is_stable = config.splitting == SPLITTING and train.groups is not None
    hold_out = functools.partial(
        _stably if is_stable else _hold_out, seed=seed, learnt=learnt, config=config
    )
    fair = int(np.sum(~train.examples["is_picked"]))
    leaves_val_open = val is None and config.val_size is None
    is_folded = config.out_of_fold and members > 1 and leaves_val_open
    is_folded &= learnt is None or is_stable
    default_size = _default_share if is_stable else _default_size
    size = config.test_size or default_size(len(train), _TEST_SHARE, _MOST_TEST)
    is_few = (
        test is None and config.test_size is None and round(_TEST_SHARE * fair) < _FEWEST_TESTED
    )
    if config.test_size == 0 or (is_few and is_folded and config.splitting == SPLITTING):
        test = train.take(slice(0))
    elif test is None:
        train, test = hold_out(train, size, "test")
    else:
        test = subset(test, config.test_size, "test", seed)

    if config.val_size == 0 or is_folded:
        val = None
    elif val is not None:
        val = subset(val, config.val_size, "val", seed)
    elif config.val_size is not None:
        train, val = hold_out(train, config.val_size, "val")
    elif len(train) > len(np.unique(train.labels)):
        size = min(
            default_size(len(train), _VAL_SHARE, _MOST_VAL),
            len(train) - len(np.unique(train.labels)),
        )
        train, val = hold_out(train, size, "val")
    train = subset(train, config.train_size, "train", seed)
    if config.label_noise:
        train = mislabelled(train, classes, config.label_noise, random)
        val = val and mislabelled(val, classes, config.label_noise, random)
    if kind := config.shortcut:
        train = with_shortcut(train, classes, kind, False, random)
        val = val and with_shortcut(val, classes, kind, False, random)
        test = test and with_shortcut(test, classes, kind, True, random)
    folds = None
    if is_folded and is_stable:
        folds = _stable_folds(train, members, seed, config, learnt, old_folds or {})
    elif is_folded:
        folds = deal_folds(train, members, seed, config)
    if not (test or val) and folds is None:
        raise UserError(
            "Without test images, a validation split or folds must judge the model, and there are "
            "none. Add images, or set data.test_size or data.val_size."
        )
    is_random = dataset.test is None and dataset.val is None
    return TrainingData(
        dataset.class_names,
        targets=dataset.targets,
        train=train,
        val=val,
        test=test,
        folds=folds,
        is_split_at_random=is_random,
    )


def _stably(
    train: Split, size: float, name: str, seed: int, learnt: np.ndarray | None, config: DataConfig
) -> tuple[Split, Split]:
    """A count cannot stay the same as images are added, and is dealt out as for a public set."""
    groups, is_learnt = (
        _groups(train, config),
        np.isin(train.digests(), [] if learnt is None else learnt),
    )
    is_barred = is_learnt | train.examples["is_picked"]
    if isinstance(size, float) and size < 1:
        draws = stable.draws(train, groups, seed, _STREAMS[name])
        # The old run was split in another way, and what it spared is all that can be held out.
        share = (
            max(size, 0.5)
            if np.sum(draws[groups][is_learnt] < size) > size * is_learnt.sum() / 2
            else size
        )
        is_held = stable.held_out(
            train.labels, groups, draws, np.bincount(groups, is_barred) == 0, share
        )
        if is_held.any():
            return train.take(~is_held), train.take(is_held)
    barred = train.digests()[is_barred] if learnt is not None or 0 < is_barred.mean() < 1 else None
    return _hold_out(train, size, name, seed, barred, config)


def _stable_folds(
    split: Split,
    members: int,
    seed: int,
    config: DataConfig,
    learnt: np.ndarray | None,
    old_folds: Mapping[int, int],
) -> np.ndarray | None:
    groups, count = _groups(split, config), max(members, _FEWEST_FOLDS)
    # Each example is free, or must stay in its old fold, or is in none.
    bound, digests = np.full(len(split), count), split.digests()
    if learnt is not None:
        is_learnt = np.isin(digests, learnt)
        bound[is_learnt] = [old_folds.get(digest, -1) for digest in digests[is_learnt].tolist()]
    if not (is_picked := split.examples["is_picked"]).all():
        bound[is_picked] = -1
    elif learnt is None:
        terminal.say("Note: every image was picked for being hard, so the figures will be too low.")
    given = np.full(groups.max() + 1, count)
    np.minimum.at(given, groups, bound)
    given[groups[(bound < count) & (bound != given[groups])]] = -1
    draws = stable.draws(split, groups, seed, _STREAMS["folds"])
    folds = stable.dealt(split.labels, groups, draws, given, count)
    return (
        np.where(folds < members, folds, -1) if np.any((folds >= 0) & (folds < members)) else None
    )


def _groups(split: Split, config: DataConfig) -> np.ndarray:
    """Numbered from 0."""
    if split.groups is None or not (_has_named_groups(config) or config.keep_copies_together):
        return np.arange(len(split))
    groups = np.unique(split.groups, return_inverse=True)[1]
    # With one picture a class there would be no folds.
    if not _has_named_groups(config) and _is_needed(split.labels, groups).all():
        return np.arange(len(split))
    return groups


def _has_named_groups(config: DataConfig) -> bool:
    return bool(config.group_by or config.group_pattern)


def _is_needed(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Whether each example's group is the only one of some class."""
    classes, owners = np.unique(np.c_[labels, groups], axis=0).T
    return np.isin(groups, owners[np.bincount(classes)[classes] == 1])


def _in_order(groups: np.ndarray) -> np.ndarray:
    """Each once, as they first appear."""
    return groups[np.sort(np.unique(groups, return_index=True)[1])]


def deal_folds(split: Split, members: int, seed: int, config: DataConfig) -> np.ndarray | None:
    """Class by class, each group joins the smallest fold. A class's only group is in none."""
    labels, groups = split.labels, _groups(split, config)
    order = stratified_order(labels, seed, _STREAMS["folds"])
    order = order[np.argsort(labels[order], kind="stable")]
    order = order[~_is_needed(labels, groups)[order]]
    sizes, folds = np.bincount(groups), np.full(groups.max() + 1, -1)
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


def _hold_out(
    train: Split, size: float, name: str, seed: int, learnt: np.ndarray | None, config: DataConfig
) -> tuple[Split, Split]:
    count = _count(size, len(train))
    is_learnt = None if learnt is None else np.isin(train.digests(), learnt)
    order = stratified_order(train.labels, seed, _STREAMS[name], is_learnt)
    # Each class keeps one example to train on.
    _, last_of_class = np.unique(train.labels[order[::-1]], return_index=True)
    candidates = np.delete(order, len(order) - 1 - last_of_class)
    if is_learnt is not None:
        candidates = candidates[~is_learnt[candidates]]
        if not len(candidates):
            raise UserError(
                f"No image is left for the {name} split that the run of train.start_from has not "
                f"learnt. Add images, or lower data.test_size."
            )
        count = min(count, len(candidates))
    if count > len(candidates):
        raise UserError(
            f"Cannot hold out {count:,} of {len(train):,} training examples as the {name} split "
            f"and still train on every class. Add images or lower data.{name}_size."
        )
    groups = _groups(train, config)
    spare = _in_order(groups[candidates])
    spare = spare[~np.isin(spare, np.delete(groups, candidates))]
    if not (len(spare) or _has_named_groups(config)):
        # No split can be honest. The verdict gives the overlap, and the run goes on.
        groups, spare = np.arange(len(train)), candidates
    if not len(spare):
        raise UserError(
            f"No {name} split can be made: each group is needed to train on some "
            "class. Give more groups, or a split of your own."
            + (" Or set data.val_size=0." if name == "val" else "")
        )
    reached = np.cumsum(np.bincount(groups)[spare])
    held = np.isin(groups, spare[: np.abs(reached - count).argmin() + 1])
    return train.take(~held), train.take(held)


def _count(size: float, available: int) -> int:
    return max(1, round(size * available)) if isinstance(size, float) else int(size)


def _default_size(available: int, share: float, most: int) -> int:
    return min(_count(share, available), most)


def _default_share(available: int, share: float, most: int) -> float:
    return min(share, most / available)
