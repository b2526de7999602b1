"""From a config to its data: locate, read, correct, group and split."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dre_jax.config.fields import FIELDS, updated, values_of
from dre_jax.config.schema import Config
from dre_jax.data.corrections import corrected
from dre_jax.data.dataset import Dataset, TrainingData
from dre_jax.data.labels import check_classes
from dre_jax.data.locating import ARRAYS, locate, name_of
from dre_jax.data.named.catalogue import is_named
from dre_jax.data.reading import read_dataset
from dre_jax.data.request import Request
from dre_jax.data.splitting.groups import grouped
from dre_jax.data.splitting.learnt import Past, with_copies
from dre_jax.data.splitting.splits import make_splits
from dre_jax.data.targets import check_targets, grades
from dre_jax.errors import UserError

_OF_ONE_TARGET = (
    *("data.classes", "data.imbalance", "data.label_noise", "data.shortcut"),
    *("train.class_weights", "method.robust_over", "eval.soften_unfamiliar"),
)


def load_training_data(
    config: Config,
    data: Any = None,
    past: Past = Past(),  # noqa: B008
    members: int = 1,
) -> tuple[Config, TrainingData, Past]:
    """The config with ``data.name`` saying where the data came from, the splits, and their past."""
    config, dataset = load_dataset(config, data)
    # Public sets keep the splits that others compare on.
    if not (isinstance(data, Dataset) or is_named(config.data.name)):
        learnt = past.learnt
        dataset, look_alikes = grouped(dataset, past.look_alikes)
        if learnt is not None and past.look_alikes is None:
            for split in dataset.splits().values():
                learnt = with_copies(learnt, past.sketches, split)
        past = past._replace(learnt=learnt, look_alikes=look_alikes)
    return (
        config,
        make_splits(dataset, config.data, config.seed, past.learnt, members, past.folds),
        past,
    )


def load_dataset(config: Config, data: Any = None) -> tuple[Config, Dataset]:
    if data is None and config.data.name == ARRAYS:
        raise UserError(
            "This run was trained on arrays in memory, so the data must be given again."
        )
    source = locate(config.data.name if data is None else data)
    config = updated(config, {"data.name": name_of(source)})
    _check_groups(config, source)
    if isinstance(levels := config.data.pixel_range, tuple) and not (
        len(levels) == 2 and levels[0] < levels[1]
    ):
        raise UserError("data.pixel_range must be the values for black and white, such as 0,4095.")
    dataset = read_dataset(source, Request(config.data, config.seed))
    layout = {"layout": config.data.layout or "auto", "pixel_range": dataset.pixel_range or "full"}
    config = updated(config, {f"data.{name}": value for name, value in layout.items()})
    dataset = _with_kinds(dataset, config)
    if config.data.corrections:
        dataset = corrected(dataset, config.data.corrections)
    if (config.data.slice_by or config.data.slice_pattern) and not all(dataset.examples["slice"]):
        raise UserError(
            f"Not every image of {config.data.name} has a slice. data.slice_by needs a CSV, or "
            "arrays without splits of their own, and data.slice_pattern image files."
        )
    if dataset.train is not None:
        if config.data.example_weights and dataset.train.weights is None:
            raise UserError(
                "data.example_weights names a column of a CSV, or an array of an .npz file or "
                f"dictionary, and {config.data.name} is none of these."
            )
        if dataset.train.targets is None:
            check_classes(dataset.class_names, {n: s.labels for n, s in dataset.splits().items()})
        else:
            check_targets(dataset.targets, dataset.train.targets)
    return config, dataset


def _with_kinds(dataset: Dataset, config: Config) -> Dataset:
    """With a single target's grades in their order, and no setting that needs a single one."""
    if len(dataset.targets) > 1:
        values = values_of(config)
        if given := [name for name in _OF_ONE_TARGET if values[name] != FIELDS[name].default]:
            raise UserError(f"{', '.join(given)} cannot be used with several targets.")
        return dataset
    if not config.data.ordered:
        return dataset
    spec = grades(config.data.ordered, dataset.class_names)
    places = np.array([spec.class_names.index(name) for name in dataset.class_names], np.int32)
    dataset = dataset.changed(lambda _, split: replace(split, labels=places[split.labels]))
    return replace(dataset, class_names=spec.class_names, targets=(spec,))


def _check_groups(config: Config, source: Any) -> None:
    data = config.data
    for kind in ("group", "slice"):
        if getattr(data, f"{kind}_by") and getattr(data, f"{kind}_pattern"):
            raise UserError(
                f"data.{kind}_by and data.{kind}_pattern each name the {kind}s. Drop one."
            )
    if isinstance(source, Dataset):
        return
    is_path = isinstance(source, str) and not is_named(source)
    if data.group_by and not (isinstance(source, Mapping) or (is_path and Path(source).is_file())):
        raise UserError(
            "data.group_by names a column of a CSV, or an array of an .npz file or dictionary, and "
            f"{data.name} is none of these. For a folder, use data.group_pattern."
        )
    if data.group_pattern and (not is_path or source.lower().endswith(".npz")):
        raise UserError(f"data.group_pattern reads the paths of files, and {data.name} has none.")
