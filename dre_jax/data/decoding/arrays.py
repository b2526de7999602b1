"""Images and labels as arrays: from an .npz file, a dictionary or a pair."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from dre_jax import terminal
from dre_jax.arrays import to_numpy
from dre_jax.config.schema import DataConfig
from dre_jax.data.dataset import Dataset, Split
from dre_jax.data.decoding import given
from dre_jax.data.examples import array_table
from dre_jax.data.labels import SPLIT_NAMES, class_order, numbered, tidy
from dre_jax.data.targets import UNKNOWN, Spec, names_in, read_targets, strata
from dre_jax.errors import UserError, abbreviated, unknown_name
from dre_jax.files import texts

_KEYS = "x_train and y_train, and optionally x_val, y_val, x_test, y_test and class_names"


def read_arrays(arrays: Mapping[str, Any], config: DataConfig) -> Dataset:
    """The images stay as they were given, in any size or form."""
    weights, pairs = config.example_weights, _pairs(arrays)
    named = {("subject", "group_by"): config.group_by, ("slice", "slice_by"): config.slice_by}
    images, labels, tables = {}, {}, {}
    specs, targets = _several_targets(arrays, [y for _, y in pairs.values()], config)
    if specs:  # The classes are then those to stratify by.
        names, rarest = strata(specs, np.vstack([*targets.values()]))
        ends = np.cumsum([*map(len, targets.values())])[:-1]
        arrays = {
            **arrays,
            "class_names": names,
            **dict(zip(targets, np.split(rarest, ends), strict=True)),
        }
    for split, (x, y) in pairs.items():
        images[split] = _images(arrays[x], x, isinstance(config.pixel_range, tuple))
        labels[split] = _label_column(_array(arrays[y], y), y, len(images[split]), x)
        count, columns = len(labels[split]), {}
        if split == "train":
            columns = {c: _named(arrays, f, name, count) for (c, f), name in named.items() if name}
        tables[split] = array_table(x, count, **columns)
        if images[split].dtype == object:
            is_path = [isinstance(image, str) for image in images[split]]
            tables[split]["input"][is_path] = images[split][is_path]
    used = {
        "class_names",
        "target_names",
        weights,
        *named.values(),
        *(key for pair in pairs.values() for key in pair),
    }
    if unused := [key for key in arrays if key not in used]:
        terminal.say(
            f"Note: not used, and so without effect: {abbreviated(unused)}. To weigh or group "
            "the training images by an array, name it in data.example_weights or data.group_by."
        )
    if "class_names" in arrays:
        class_names = tuple(map(tidy, texts(np.ravel(arrays["class_names"]))))
        numbers = _numbered_by_names(labels, class_names)
    else:
        spelt = {split: tuple(map(tidy, texts(column))) for split, column in labels.items()}
        class_names = class_order(name for column in spelt.values() for name in column)
        numbers = {split: numbered(column, class_names) for split, column in spelt.items()}
    splits = {
        split: dataclasses.replace(
            Split.of(images[split], numbers[split]),
            examples=tables[split],
            targets=targets.get(pairs[split][1]),
        )
        for split in images
    }
    if weights is not None and "train" in splits:
        column = _weight_column(arrays, weights, len(splits["train"]))
        splits["train"] = dataclasses.replace(splits["train"], weights=column)
    return dataclasses.replace(Dataset.of(class_names, splits), targets=specs)


def _several_targets(
    arrays: Mapping[str, Any], keys: list[str], config: DataConfig
) -> tuple[tuple[Spec, ...], dict[str, np.ndarray]]:
    """From a column or a dictionary's entry for each. Unnamed one-hot rows are one class."""
    if hasattr(arrays[keys[0]], "items") and np.ndim(arrays[keys[0]]) != 1:
        names = [*map(str, arrays[keys[0]])]
        parts = [np.array([[*to_numpy(c)] for _, c in arrays[k].items()], object).T for k in keys]
    else:
        parts = [_array(arrays[key], key) for key in keys]
        named = arrays.get(
            "target_names",
            arrays.get("class_names", range(np.shape(parts[0])[-1] if parts[0].ndim else 0)),
        )
        names = list(texts(np.ravel(named))) if parts[0].ndim == 2 else []
    if parts[0].ndim != 2 or parts[0].shape[1] < 2:
        return (), {}
    if all(map(_is_one_hot, parts)) and "target_names" not in arrays and not config.ordered:
        return (), {}
    if len(set(names)) != len(names) or any(part.shape[1:] != (len(names),) for part in parts):
        raise UserError(f"{abbreviated(keys)} need a column for each of {abbreviated(names)}.")
    columns = np.vstack(parts).T.tolist()
    cells = {
        name: [_cell(v, keys[0]) for v in column]
        for name, column in zip(names, columns, strict=True)
    }
    specs, table = read_targets(cells, names_in(config.ordered))
    if (table == UNKNOWN).all(axis=1).any():
        raise UserError(
            f"{abbreviated(keys)} has rows in which every target is unknown. Leave them out."
        )
    return specs, dict(zip(keys, np.split(table, np.cumsum([*map(len, parts)])[:-1]), strict=True))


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
    if (items := given.separate(value)) is None:
        return given.as_batch(value, name, has_range)
    images = (given.one_image(item, f"{name}[{at}]", has_range) for at, item in enumerate(items))
    return np.fromiter(images, object)


def _array(value: Any, name: str) -> np.ndarray:
    try:
        return to_numpy(value)
    except ValueError:
        raise UserError(f"{name} holds rows of several lengths; an image has one label.") from None


def _named(arrays: Mapping[str, Any], field: str, name: str, examples: int) -> tuple[str, ...]:
    if name not in arrays:
        raise unknown_name(f"array for data.{field}", name, arrays)
    if np.size(arrays[name]) != examples:
        raise UserError(f"{name} needs a value for each of the {examples:,} training images.")
    return texts(np.ravel(arrays[name]))


def _weight_column(arrays: Mapping[str, Any], name: str, examples: int) -> np.ndarray:
    if name not in arrays:
        raise unknown_name("array for data.example_weights", name, arrays)
    column = _array(arrays[name], name).ravel()
    is_numbers = column.dtype.kind in "biuf" and len(column) == examples
    if not (is_numbers and np.all(np.isfinite(column) & (column >= 0))):
        raise UserError(f"{name} needs a number, 0 or more, for each of {examples:,} images.")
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
    return {split: (pair["x"], pair["y"]) for split, pair in keys.items()}


def _is_one_hot(labels: np.ndarray) -> bool:
    if labels.ndim != 2 or labels.size == 0 or labels.dtype.kind not in "biuf":
        return False
    return bool(np.isin(labels, (0, 1)).all() and np.all(labels.sum(axis=1) == 1))


def _label_column(labels: np.ndarray, name: str, examples: int, images_name: str) -> np.ndarray:
    if examples == 0:
        raise UserError(f"{images_name} is empty. Leave the split out instead.")
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif _is_one_hot(labels):
        labels = labels.argmax(axis=1)
    if labels.shape != (examples,):
        raise UserError(
            f"{name} has shape {labels.shape}; it needs one label for each of the {examples:,} "
            f"images of {images_name}."
        )
    if labels.dtype.kind == "O":  # As pandas gives text.
        if not all(isinstance(label, str | int) for label in labels):
            raise UserError(f"{name} has missing labels, or ones that are no text or number.")
        labels = np.array(labels.tolist())
    if labels.dtype.kind == "f":
        if not np.all(np.isfinite(labels) & (labels == np.round(labels))):
            raise UserError(f"{name} has NaN or fractions; labels are whole numbers or text.")
        labels = labels.astype(np.int64)
    return labels


def _numbered_by_names(
    labels: Mapping[str, np.ndarray], class_names: tuple[str, ...]
) -> Mapping[str, np.ndarray]:
    if len(set(class_names)) != len(class_names):
        raise UserError("class_names has the same name twice.")
    used = np.unique(np.concatenate(list(labels.values())))
    if used.dtype.kind in "biu":
        if used[0] >= 0 and used[-1] < len(class_names):
            return labels
        if len(used) == len(class_names):  # Such as 1 to 10: the names are in the labels' order.
            return {split: np.searchsorted(used, column) for split, column in labels.items()}
        raise UserError(
            f"The labels run from {used[0]} to {used[-1]}, which does not fit the "
            f"{len(class_names)} class_names. Number them from 0."
        )
    if unknown := sorted(set(map(tidy, texts(used))) - set(class_names)):
        raise UserError(f"These labels are not in class_names: {abbreviated(unknown)}.")
    return {s: numbered(map(tidy, texts(column)), class_names) for s, column in labels.items()}
