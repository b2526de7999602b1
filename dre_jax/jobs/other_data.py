"""Which images a finished run may be judged on. They are known by content, not by their path."""

import dataclasses
from typing import Any

import numpy as np

from dre_jax import terminal
from dre_jax.config.schema import Config, DataConfig
from dre_jax.data.dataset import Dataset, Split, TrainingData
from dre_jax.data.locating import name_of
from dre_jax.data.named.catalogue import is_named
from dre_jax.data.reading import read_dataset
from dre_jax.data.request import Request
from dre_jax.data.splitting.groups import grouped
from dre_jax.data.splitting.learnt import with_copies
from dre_jax.data.targets import Spec
from dre_jax.errors import UserError, abbreviated, counted
from dre_jax.runs.folder import RunFolder
from dre_jax.runs.own_data import own_sketches, own_splits

_PIXEL_FIELDS = ("dir", "resample", "pixel_range", "stretch", "decoding", "skip_unreadable")
_LAYOUT_FIELDS = (
    "layout",
    "label_pattern",
    "images",
    "image_column",
    "label_column",
    "ordered",
    "tag_separator",
    "split_column",
)
_NAMING_FIELDS = ("group_by", "group_pattern", "slice_by", "slice_pattern")


def request_for(config: Config, shape: tuple[int, ...], **layout: Any) -> Request:
    """To read other data as the run read its own."""
    pixels = {name: getattr(config.data, name) for name in _PIXEL_FIELDS}
    return Request(DataConfig(**pixels, **layout), config.seed, shape)


def labelled_split(
    folder: RunFolder, config: Config, source: Any, shape: tuple[int, ...], spec: Spec
) -> tuple[Split, int]:
    """The images of ``source`` that the run never saw, and how many others were left out."""
    dataset, split = read_labelled(config, source, shape, spec)
    seen = seen_digests(folder, config)
    may_be_own = dataset.test is None and (seen is None or np.isin(split.digests(), seen).any())
    if may_be_own and (splits := _if_own(folder, config, source)) and splits.test:
        name = name_of(source)
        terminal.say(f"Note: the run was trained on {name}; using the images it held out.")
        return splits.test, 0
    seen = None if seen is None else with_copies(seen, own_sketches(folder), split)
    split, left_out = unseen(split, seen, name_of(source))
    is_public = isinstance(source, str) and is_named(source)
    return split if is_public else grouped(Dataset(spec.class_names, split))[0].whole, left_out


def seen_digests(folder: RunFolder, config: Config) -> np.ndarray | None:
    """Of the images that trained or calibrated the run, if they can still be known."""
    if (recorded := folder.learnt.read_seen()) is not None:
        return recorded
    if (splits := _if_own(RunFolder(folder.path), config, None)) is None:
        return None
    return np.concatenate([split.digests() for split in (splits.train, splits.val) if split])


def unseen(split: Split, seen: np.ndarray | None, name: str) -> tuple[Split, int]:
    if seen is None:
        terminal.say(
            "Warning: this run has no record of its training images, and its data is gone or has "
            f"changed. If {name} holds some of them, the metrics will be too good."
        )
        return split, 0
    if (is_seen := np.isin(split.digests(), seen)).all():
        raise UserError(f"The run was trained or calibrated on every image of {name}. Give others.")
    if count := int(is_seen.sum()):
        terminal.say(
            f"Note: leaving out {counted(count, 'image')} of {name} that the run was trained or "
            f"calibrated on, or copies of those. {len(split) - count:,} remain."
        )
    return split.take(~is_seen), count


def read_labelled(
    config: Config,
    source: Any,
    shape: tuple[int, ...],
    spec: Spec,
    spares_test: bool = False,
) -> tuple[Dataset, Split]:
    """In the first layout that gives the model's classes: the run's own, or else a plain one."""
    runs_layout = {name: getattr(config.data, name) for name in _LAYOUT_FIELDS}
    named = runs_layout | {n: v for n in _NAMING_FIELDS if (v := getattr(config.data, n))}
    layouts = [
        named,
        runs_layout,
        *({"layout": name} for name in ("auto", "folders", "file_names")),
    ]
    requests = dict.fromkeys(request_for(config, shape, **layout) for layout in layouts)
    errors: list[UserError] = []
    for request in list(requests)[: None if isinstance(source, str) else 2]:
        try:
            with terminal.silenced(bool(errors)):
                dataset = read_dataset(
                    source, dataclasses.replace(request, spares_test=spares_test)
                )
            return dataset, _matched_by_name(dataset, spec, name_of(source))
        except UserError as error:
            errors.append(error)
    raise errors[named != runs_layout]  # The other data need not name groups or slices.


def _matched_by_name(dataset: Dataset, spec: Spec, source: str) -> Split:
    """The data set's one split, with its labels renumbered to the model's classes."""
    if len(names := [each.name for each in dataset.targets]) > 1:
        if spec.name not in names:
            raise UserError(f"{source} has several targets, and none is the model's {spec.name!r}.")
        dataset = dataset.of_target(names.index(spec.name))
    class_names = spec.class_names
    split, number = dataset.whole, {name: i for i, name in enumerate(class_names)}
    if not split:
        raise UserError(f"{spec.name} is unknown for every image of {source}.")
    used = [dataset.class_names[label] for label in np.unique(split.labels)]
    if unknown := [repr(name) for name in used if name not in number]:
        raise UserError(
            f"{source} has classes that the model does not know: {abbreviated(unknown)}. It knows "
            f"{abbreviated(map(repr, class_names))}. Rename them, or use --open-set."
        )
    renumbered = np.array([number.get(name, -1) for name in dataset.class_names], np.int32)
    return dataclasses.replace(split, labels=renumbered[split.labels], weights=None)


def _if_own(folder: RunFolder, config: Config, source: Any) -> TrainingData | None:
    try:
        with terminal.silenced():
            return own_splits(folder, config, source)
    except UserError:
        return None
