"""From what the user named or passed to the splits of a run or of an evaluation."""

import dataclasses
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dre_jax.config.fields import updated
from dre_jax.config.schema import Config
from dre_jax.data.corrections import corrected
from dre_jax.data.dataset import Dataset, Split, TrainingData
from dre_jax.data.labels import check_classes
from dre_jax.data.named.catalogue import SOURCES, is_named
from dre_jax.data.reading import read_dataset
from dre_jax.data.request import Request
from dre_jax.data.splitting.groups import grouped
from dre_jax.data.splitting.splits import make_splits
from dre_jax.data.transforms.shifts import BENCHMARKS, SYNTHETIC
from dre_jax.errors import UserError, abbreviated, unknown_name
from dre_jax.methods.table import METHODS, member_count

ARRAYS = "(arrays)"  # What data.name records for data that came from memory.


def resolve(source: Any, names: Collection[str] = SOURCES) -> Any:
    """A known name as it is, a path made absolute, and arrays untouched."""
    if not isinstance(source, str | os.PathLike):
        return source
    if isinstance(source, str) and (source in names or (names is SOURCES and is_named(source))):
        return source
    path = Path(source).expanduser()
    if os.fspath(source) and path.exists():
        return os.path.abspath(path)  # noqa: PTH100 (a link keeps its own name)
    if source in BENCHMARKS:
        raise UserError(f"{source} is for testing only: dre-jax evaluate RUN --shift {source}.")
    if isinstance(source, str) and source.replace("-", "_").isidentifier():
        raise UserError(f"{unknown_name('data set', source, names)} No such path exists either.")
    raise UserError(f"There is no file or folder {source}.")


def resolve_shift(source: Any) -> str:
    return resolve(source, (SYNTHETIC, *BENCHMARKS))


def name_of(source: Any) -> str:
    return source if isinstance(source, str) else ARRAYS


def load_training_data(
    config: Config,
    data: Any = None,
    learnt: np.ndarray | None = None,
    near_copies: np.ndarray | None = None,
) -> tuple[Config, TrainingData]:
    """The run's splits, and the config with ``data.name`` saying where they came from."""
    config, dataset = load_dataset(config, data)
    # Public sets keep the splits that others compare on.
    if not (isinstance(data, Dataset) or is_named(config.data.name)):
        dataset, near_copies = grouped(dataset, near_copies)
    # The other methods look at the whole training set between their phases.
    members = member_count(config) if METHODS[config.method.name].adapt else 1
    splits = make_splits(dataset, config.data, config.seed, learnt, members)
    return config, dataclasses.replace(splits, near_copies=near_copies)


def load_dataset(config: Config, data: Any = None) -> tuple[Config, Dataset]:
    if data is None and config.data.name == ARRAYS:
        raise UserError(
            "This run was trained on arrays in memory, so the data must be given again."
        )
    source = resolve(config.data.name if data is None else data)
    config = updated(config, {"data.name": name_of(source)})
    _check_groups(config, source)
    if isinstance(levels := config.data.pixel_range, tuple) and not (
        len(levels) == 2 and levels[0] < levels[1]
    ):
        raise UserError("data.pixel_range must be the values for black and white, such as 0,4095.")
    dataset = read_dataset(source, Request(config.data, config.seed))
    found = {"layout": config.data.layout or "auto", "pixel_range": dataset.pixel_range or "full"}
    config = updated(config, {f"data.{name}": value for name, value in found.items()})
    if config.data.corrections:
        dataset = corrected(dataset, Path(config.data.corrections))
    if dataset.train is not None:
        if config.data.example_weights and dataset.train.weights is None:
            raise UserError(
                "data.example_weights names a column of a CSV, or an array of an .npz file or "
                f"dictionary, and {config.data.name} is none of these."
            )
        check_classes(dataset.class_names, {n: s.labels for n, s in dataset.splits().items()})
    return config, dataset


def _check_groups(config: Config, source: Any) -> None:
    data = config.data
    if data.group_by and data.group_pattern:
        raise UserError("data.group_by and data.group_pattern each name the groups. Drop one.")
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


def only_split(dataset: Dataset) -> Split:
    (split,) = dataset.splits().values()
    return split


def matched_by_name(dataset: Dataset, class_names: Sequence[str], source: str) -> Split:
    """The data set's one split, with its labels renumbered to the model's classes."""
    split, number = only_split(dataset), {name: i for i, name in enumerate(class_names)}
    used = [dataset.class_names[label] for label in np.unique(split.labels)]
    if unknown := [repr(name) for name in used if name not in number]:
        raise UserError(
            f"{source} has classes that the model does not know: {abbreviated(unknown)}. It knows "
            f"{abbreviated(map(repr, class_names))}. Rename them, or use --open-set."
        )
    renumbered = np.array([number.get(name, -1) for name in dataset.class_names], np.int32)
    return Split(split.store, split.rows, renumbered[split.labels])
