"""Images and labels as arrays: from an .npz file, a dictionary or a pair."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dre_jax import terminal
from dre_jax.arrays import to_numpy
from dre_jax.config.schema import DataConfig
from dre_jax.data.dataset import Dataset, Split, array_table
from dre_jax.data.decoding import inputs as given
from dre_jax.data.targets import (
    SPLIT_NAMES,
    UNKNOWN,
    Target,
    names_in,
    numbered,
    read_targets,
    tidy,
)
from dre_jax.errors import UserError, abbreviated, unknown_name
from dre_jax.files import texts

_KEYS = "x_train and y_train, and optionally x_val, y_val, x_test, y_test and class_names"


def read_arrays(arrays: Mapping[str, Any], config: DataConfig) -> Dataset:
    """The images stay as they were given, in any size or form."""
    pairs = _pairs(arrays)
    fields = {"subject": "group_by", "slice": "slice_by"}
    used = {config.example_weights, config.group_by, config.slice_by, "class_names", "target_names"}
    unused = [key for key in arrays if key not in used.union(*pairs.values())]
    if unused:
        terminal.say(
            f"Note: not used, and so without effect: {abbreviated(unused)}. To weigh or group "
            "the training images by an array, name it in data.example_weights or data.group_by."
        )
    splits = {}
    for name, (x, y) in pairs.items():
        images = _images(arrays[x], x, isinstance(config.pixel_range, tuple))
        if not len(images):
            raise UserError(f"{x} is empty. Leave the split out instead.")
        if len(_columns(arrays[y], y)) != len(images):
            raise UserError(f"{y} needs one label for each of the {len(images):,} images of {x}.")

        def of_training(field: str, name: str = name, count: int = len(images)) -> Any:
            return _named(arrays, field, getattr(config, field), count) if name == "train" else None

        named = {column: of_training(field) for column, field in fields.items()}
        table = array_table(
            x, len(images), **{c: texts(v) for c, v in named.items() if v is not None}
        )
        if images.dtype == object:
            is_path = [isinstance(image, str) for image in images]
            table["input"][is_path] = images[is_path]
        weights = _checked_weights(of_training("example_weights"), config.example_weights)
        splits[name] = Split(images, np.arange(len(images)), np.zeros(len(images)), table, weights)
    return Dataset.labelled(splits, *_targets(arrays, [y for _, y in pairs.values()], config))


def _columns(labels: Any, key: str) -> np.ndarray:
    """Shape (examples, targets), from an array, or a dictionary or frame of columns."""
    if hasattr(labels, "items") and np.ndim(labels) != 1:
        return np.array([[*to_numpy(column)] for _, column in labels.items()], object).T
    array = _array(labels, key)
    if array.ndim not in (1, 2):
        raise UserError(f"{key} has shape {array.shape}; it needs one label for each image.")
    return array.reshape(len(array), -1) if array.size else array


def _targets(
    arrays: Mapping[str, Any], keys: list[str], config: DataConfig
) -> tuple[Sequence[Target], np.ndarray]:
    """One for each column. Unnamed one-hot rows are one class."""
    parts = [_columns(arrays[key], key) for key in keys]
    is_named = hasattr(arrays[keys[0]], "items") or "target_names" in arrays or config.ordered
    if not is_named and parts[0].shape[1] > 1 and all(map(_is_one_hot, parts)):
        parts = [part.argmax(axis=1)[:, None] for part in parts]
    if all(part.shape[1] == 1 for part in parts):
        return _one_class(
            arrays,
            np.concatenate([_label_column(p[:, 0], k) for p, k in zip(parts, keys, strict=True)]),
            config,
        )
    names = arrays.get("target_names", arrays.get("class_names", range(parts[0].shape[1])))
    names = texts(np.ravel([*arrays[keys[0]]] if hasattr(arrays[keys[0]], "items") else names))
    if len(set(names)) != len(names) or any(part.shape[1] != len(names) for part in parts):
        raise UserError(f"{abbreviated(keys)} need a column for each of {abbreviated(names)}.")
    columns = zip(names, np.vstack(parts).T.tolist(), strict=True)
    cells = {name: [_cell(value, keys[0]) for value in column] for name, column in columns}
    targets, table = read_targets(cells, names_in(config.ordered))
    if (table == UNKNOWN).all(axis=1).any():
        raise UserError(
            f"{abbreviated(keys)} has rows in which every target is unknown. Leave them out."
        )
    return targets, table


def _one_class(
    arrays: Mapping[str, Any], labels: np.ndarray, config: DataConfig
) -> tuple[Sequence[Target], np.ndarray]:
    cells = [*map(tidy, texts(labels))]
    names = tuple(map(tidy, texts(np.ravel(arrays.get("class_names", [])))))
    if len(set(names)) != len(names):
        raise UserError("class_names has the same name twice.")
    if names and labels.dtype.kind in "biu":
        used, places = np.unique(labels, return_inverse=True)
        is_from_zero = used[0] >= 0 and used[-1] < len(names)
        if not is_from_zero and len(used) != len(names):  # Such as 1 to 10 are in the names' order.
            raise UserError(
                f"The labels run from {used[0]} to {used[-1]}, which does not fit the "
                f"{len(names)} class_names. Number them from 0."
            )
        cells = [names[place] for place in (labels if is_from_zero else places).tolist()]
    if names and (unknown := sorted(set(cells) - set(names))):
        raise UserError(f"These labels are not in class_names: {abbreviated(unknown)}.")
    if names and not config.ordered:
        return [Target("", names)], numbered(cells, names)[:, None]
    return read_targets({"": cells}, names_in(config.ordered))


def _cell(value: Any, name: str) -> str | None:
    if isinstance(value, str):
        return tidy(value) or None
    if value is None or np.isnan(value) or value == UNKNOWN:
        return None
    if not float(value).is_integer():
        raise UserError(
            f"{name} has fractions; labels are whole numbers or text, and NaN if unknown."
        )
    return str(int(value))


def _images(value: Any, name: str, has_range: bool) -> np.ndarray:
    """An array (N, H, W, C), or one with an object for each image."""
    items = given.separate(value)
    if items is None:
        return given.as_batch(value, name, has_range)
    images = (given.one_image(item, f"{name}[{at}]", has_range) for at, item in enumerate(items))
    return np.fromiter(images, object)


def _array(value: Any, name: str) -> np.ndarray:
    try:
        return to_numpy(value)
    except ValueError:
        raise UserError(f"{name} holds rows of several lengths; an image has one label.") from None


def _named(
    arrays: Mapping[str, Any], field: str, name: str | None, examples: int
) -> np.ndarray | None:
    if name is None:
        return None
    if name not in arrays:
        raise unknown_name(f"array for data.{field}", name, arrays)
    if np.size(arrays[name]) != examples:
        raise UserError(f"{name} needs a value for each of the {examples:,} training images.")
    return _array(arrays[name], name).ravel()


def _checked_weights(column: np.ndarray | None, name: str | None) -> np.ndarray | None:
    if column is None:
        return None
    if column.dtype.kind not in "biuf" or not np.all(np.isfinite(column) & (column >= 0)):
        raise UserError(f"{name} needs a number, 0 or more, for each of {len(column):,} images.")
    return column.astype(np.float64)


def _pairs(arrays: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    keys: dict[str, dict[str, str]] = {}
    for key in arrays:
        side, _, split = str(key).lower().partition("_")
        if side in ("x", "y"):
            if split not in SPLIT_NAMES:
                raise UserError(f"The array {key} belongs to no known split. Give {_KEYS}.")
            keys.setdefault(SPLIT_NAMES[split], {})[side] = key
    if not keys or any(len(pair) != 2 for pair in keys.values()):
        raise UserError(f"The data needs {_KEYS}. It has: {abbreviated(arrays) or 'nothing'}.")
    return {n: (keys[n]["x"], keys[n]["y"]) for n in ("train", "val", "test") if n in keys}


def _is_one_hot(labels: np.ndarray) -> bool:
    if labels.ndim != 2 or labels.size == 0 or labels.dtype.kind not in "biuf":
        return False
    return bool(np.isin(labels, (0, 1)).all() and np.all(labels.sum(axis=1) == 1))


def _label_column(labels: np.ndarray, name: str) -> np.ndarray:
    if labels.dtype.kind == "O":  # As pandas gives text.
        if not all(isinstance(label, str | int) for label in labels):
            raise UserError(f"{name} has missing labels, or ones that are no text or number.")
        labels = np.array(labels.tolist())
    if labels.dtype.kind == "f":
        if not np.all(np.isfinite(labels) & (labels == np.round(labels))):
            raise UserError(f"{name} has NaN or fractions; labels are whole numbers or text.")
        labels = labels.astype(np.int64)
    return labels
