"""The one way in for any data: locate it, list and decode it, correct it and bring it to shape."""

import dataclasses
import operator
import os
import sys
import zlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dre_jax import terminal
from dre_jax.arrays import is_frame
from dre_jax.config.fields import updated
from dre_jax.config.schema import Config, DataConfig
from dre_jax.data.corrections import corrected
from dre_jax.data.dataset import Dataset, Split, array_table
from dre_jax.data.decoding.arrays import read_arrays
from dre_jax.data.decoding.files import decode_files, report_unreadable
from dre_jax.data.decoding.images import ImageForm, conform_batch, read_image, try_each
from dre_jax.data.decoding.survey import ReadOptions, form_for, usual_shape
from dre_jax.data.listing.csv_files import FRAME
from dre_jax.data.listing.examples import Listing
from dre_jax.data.listing.layout import is_listable, list_images
from dre_jax.data.named.catalogue import SOURCES, is_named, own_shape, read_named, with_default_size
from dre_jax.data.splitting.groups import named_in_paths
from dre_jax.data.targets import checked_outline, read_targets
from dre_jax.data.transforms.shifts import BENCHMARKS, SYNTHETIC
from dre_jax.errors import UserError, unknown_name
from dre_jax.files import open_npz

SMALLEST_PHOTO = 64  # In pixels. Smaller images get a network from scratch.
ARRAYS = "(arrays)"  # What data.name records for data that came from memory.
_BLOCK = 64
_OF_ONE_TARGET = ("classes", "imbalance", "label_noise", "shortcut")


def locate(source: Any, names: Collection[str] = SOURCES) -> Any:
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


def locate_shift(source: Any) -> str:
    return locate(source, (SYNTHETIC, *BENCHMARKS))


def name_of(source: Any) -> str:
    return source if isinstance(source, str) else ARRAYS


def read_dataset(source: Any, reading: ReadOptions) -> Dataset:
    """``source`` is a set's name, a path, a dictionary of arrays or a pair of them."""
    if isinstance(source, Dataset):
        dataset = source
    elif isinstance(source, str) and is_named(source):
        reading = with_default_size(source, reading)
        dataset = read_named(source, reading).changed(_numbered)
    else:
        # Sorted by content, a run depends neither on the files' names nor on their format.
        return _read_own(source, reading).changed(_in_canonical_order)
    shape = reading.shape(lambda: [_first(dataset).image_shape])
    return _conformed(dataset, reading, reading.form(shape))


def source_shape(config: Config, data: Any) -> tuple[int, float]:
    """The median shorter side of a run's images, and their median width over height."""
    if data is None and config.data.name == ARRAYS:
        return 0, 1
    source = locate(config.data.name if data is None else data)
    reading = ReadOptions(config.data, config.seed)
    if isinstance(source, str) and source in SOURCES:
        height, width, _ = own_shape(source)
        return min(height, width), width / height
    with terminal.silenced():  # The real reading says it all.
        if isinstance(source, str) and is_named(source):
            source = read_named(source, reading)
        listed = source if isinstance(source, Dataset) else _list_own(source, reading)
    if isinstance(listed, Dataset):
        return usual_shape(_first(listed).store)
    return usual_shape([path for path, *_ in listed.examples])


def _first(dataset: Dataset) -> Split:
    return next(iter(dataset.splits().values()))


def _read_own(source: Any, reading: ReadOptions) -> Dataset:
    listed = _list_own(source, reading)
    if isinstance(listed, Dataset):
        labels = np.array(listed.class_names, object)[_first(listed).labels]
        return _conformed(listed, reading, form_for(_first(listed).store, labels, reading))
    source = FRAME if is_frame(source) else source
    root = Path(source) if Path(source).is_dir() else Path(source).parent
    for field, kind in (("subject", "group"), ("slice", "slice")):
        pattern = getattr(reading.config, f"{kind}_pattern")
        if pattern:
            names: Any = named_in_paths([e.path for e in listed.examples], root, pattern, kind)
            listed = listed._replace(
                examples=[e._replace(**{field: names[e.path]}) for e in listed.examples]
            )
    if reading.config.group_by and not all(example.subject for example in listed.examples):
        raise UserError(
            f"data.group_by names a column of a table, and {source} gives no "
            f"{reading.config.group_by} for some images. For a folder, use data.group_pattern."
        )
    dataset = decode_files(Path(source), listed, reading)
    assert dataset.form is not None
    return _conformed(dataset, reading, dataset.form)


def _numbered(name: str, split: Split) -> Split:
    has_paths = all(split.examples["input"][:1])
    return (
        split if has_paths else dataclasses.replace(split, examples=array_table(name, len(split)))
    )


def _list_own(source: Any, reading: ReadOptions) -> Dataset | Listing:
    if is_frame(source):
        return list_images(source, reading.config, reading.targets)
    if isinstance(source, Mapping):
        return read_arrays(source, reading.config)
    if isinstance(source, tuple | list) and len(source) == 2:
        return read_arrays({"x_train": source[0], "y_train": source[1]}, reading.config)
    if not isinstance(source, str):
        raise UserError(
            "data must be a name, a path, a pair (images, labels) or a dictionary with x_train and "
            f"y_train; got {type(source).__name__}."
        )
    path = Path(source)
    if is_listable(path):
        return list_images(path, reading.config, reading.targets)
    if path.suffix.lower() != ".npz":
        raise UserError(
            f"{path} is not a folder, a CSV or an .npz file. Unpack an archive first, and save a "
            "spreadsheet as CSV."
        )
    with open_npz(path) as arrays:
        return read_arrays(arrays, reading.config)


def _conformed(dataset: Dataset, reading: ReadOptions, form: ImageForm) -> Dataset:
    """The wanted splits and classes, in that form."""
    splits = dataset.splits()
    splits = {name: splits[name] for name in reading.wanted(splits)}
    classes = reading.config.classes or len(dataset.class_names)
    if classes > len(dataset.class_names):
        raise UserError(f"data.classes is {classes}, but the data has {len(dataset.class_names)}.")

    def conform(_: str, split: Split) -> Split | None:
        split = split.take(split.labels < classes)
        if (split.image_shape, split.store.dtype) == (form.shape, np.uint8) or len(split) == 0:
            return split or None
        if split.store.dtype == object:
            return _decoded(split, form, reading.config.skip_unreadable) or None
        return split.changed(lambda block: conform_batch(block, form), _BLOCK)

    wanted = Dataset(
        dataset.class_names[:classes],
        **splits,
        form=form,
        targets=dataset.targets if classes == len(dataset.class_names) else (),
    )
    conformed = wanted.changed(conform)
    if not conformed.splits():
        raise UserError(f"The data has no images of its first {classes} classes.")
    return conformed


def _decoded(split: Split, form: ImageForm, skip_unreadable: bool) -> Split:
    """Of images that were given one by one, such as paths or PIL images."""
    causes: list[str] = []

    def read(block: np.ndarray) -> np.ndarray:
        outcomes = try_each(lambda image: read_image(image, form), block)
        causes.extend(each if isinstance(each, str) else "" for each in outcomes)
        blank = np.zeros(form.shape, np.uint8)
        return np.stack([blank if isinstance(each, str) else each for each in outcomes])

    split = split.changed(read, _BLOCK)
    failed = {
        name: cause for name, cause in zip(split.examples["input"], causes, strict=True) if cause
    }
    report_unreadable(failed, skip_unreadable, all(causes))
    return split.take(np.array(causes) == "")


def _in_canonical_order(_: str, split: Split) -> Split:
    checksums = [zlib.crc32(image.tobytes()) for block in split.blocks() for image in block]
    return split.take(np.lexsort((np.array(checksums), split.labels)))


def load_dataset(config: Config, data: Any = None, srgb: bool = True) -> tuple[Config, Dataset]:
    """The config with where the data came from and how it was read, and the corrected data."""
    if data is None and config.data.name == ARRAYS:
        raise UserError(
            "This run was trained on arrays in memory, so the data must be given again."
        )
    source = locate(config.data.name if data is None else data)
    config = updated(config, {"data.name": name_of(source)})
    fields = config.data
    _check_fields(fields, source)
    reading = ReadOptions(fields, config.seed, srgb=srgb)
    dataset = read_dataset(source, reading)
    levels = dataset.form and dataset.form.pixel_range
    config = updated(
        config, {"data.layout": fields.layout or "auto", "data.pixel_range": levels or "full"}
    )
    given = [name for name in _OF_ONE_TARGET if getattr(fields, name) != getattr(DataConfig, name)]
    if given and len(dataset.targets) > 1:
        raise UserError(f"data.{given[0]} cannot be used with several targets.")
    if fields.ordered and not dataset.targets[0].name:  # A public set.
        cells = {"": [dataset.class_names[label] for label in dataset.labels]}
        dataset = replace(
            Dataset.labelled(dataset.splits(), *read_targets(cells, [fields.ordered])),
            form=dataset.form,
        )
    if fields.corrections:
        dataset = corrected(dataset, fields.corrections)
    if (fields.slice_by or fields.slice_pattern) and not all(dataset.examples["slice"]):
        raise UserError(
            f"Not every image of {fields.name} has a slice. data.slice_by needs a CSV, or "
            "arrays without splits of their own, and data.slice_pattern image files."
        )
    if dataset.train is None:
        return config, dataset
    if fields.example_weights and dataset.train.weights is None:
        raise UserError(
            "data.example_weights names a column of a CSV, or an array of an .npz file or "
            f"dictionary, and {fields.name} is none of these."
        )
    for line in [
        *map(checked_outline, dataset.targets, dataset.train.label_columns, dataset.label_columns)
    ]:
        terminal.say(line)
    return config, dataset


def _check_fields(data: DataConfig, source: Any) -> None:
    levels = data.pixel_range
    if isinstance(levels, tuple) and not (len(levels) == 2 and levels[0] < levels[1]):
        raise UserError("data.pixel_range must be the values for black and white, such as 0,4095.")
    for kind in ("group", "slice"):
        if getattr(data, f"{kind}_by") and getattr(data, f"{kind}_pattern"):
            raise UserError(
                f"data.{kind}_by and data.{kind}_pattern each name the {kind}s. Drop one."
            )
    is_path = is_frame(source) or (isinstance(source, str) and not is_named(source))
    if data.group_by and not (is_path or isinstance(source, Mapping | Dataset)):
        raise UserError(
            f"data.group_by names a column of a CSV or an array, and {data.name} has none."
        )
    if (
        data.group_pattern
        and not isinstance(source, Dataset)
        and (not is_path or name_of(source).lower().endswith(".npz"))
    ):
        raise UserError(f"data.group_pattern reads the paths of files, and {data.name} has none.")


def materialised(data: Any) -> Any:
    """With lists in place of iterators, since a run looks at its images before it reads them."""
    if type(data).__module__.startswith("grain"):
        return _pair_of(data)
    if type(data) not in (dict, tuple, list):
        return data
    if isinstance(data, dict):
        return dict(zip(data, materialised([*data.values()]), strict=True))
    return [list(part) if isinstance(part, Iterator) else part for part in data]


def _pair_of(records: Any) -> tuple[Any, ...]:
    if operator.length_hint(records) == sys.maxsize:
        raise UserError("This data set never ends. Give it without repeat().")
    try:
        pairs = [
            (each["image"], each["label"]) if isinstance(each, Mapping) else each
            for each in records
        ]
        images, labels = zip(*pairs, strict=True)
    except (KeyError, TypeError, ValueError):
        raise UserError(
            "Each record must be a pair (image, label), or have those two keys."
        ) from None
    return list(images), np.array(labels)
