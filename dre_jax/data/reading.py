"""The one way in for any data: locate it, list and decode it, and bring it to one shape."""

import dataclasses
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dre_jax import terminal
from dre_jax.data.dataset import Dataset, Split
from dre_jax.data.decoding.arrays import read_arrays
from dre_jax.data.decoding.files import decode_files, report_unreadable
from dre_jax.data.decoding.images import Form, conform_batch, read_image, try_each
from dre_jax.data.decoding.survey import form_for, usual_shape
from dre_jax.data.examples import array_table
from dre_jax.data.listing.files import Files
from dre_jax.data.listing.layout import is_listable, list_images
from dre_jax.data.named.catalogue import SOURCES, is_named, own_shape, read_named, with_default_size
from dre_jax.data.request import Request
from dre_jax.data.splitting.groups import named_in_paths
from dre_jax.errors import UserError
from dre_jax.files import open_npz

_BLOCK = 64


def read_dataset(source: Any, request: Request) -> Dataset:
    """``source`` is a set's name, a path, a dictionary of arrays or a pair of them."""
    if isinstance(source, Dataset):
        dataset = source
    elif isinstance(source, str) and is_named(source):
        request = with_default_size(source, request)
        dataset = read_named(source, request).changed(_numbered)
    else:
        # Sorted by content, a run depends neither on the files' names nor on their format.
        return _read_own(source, request).changed(_in_canonical_order)
    shape = request.shape(lambda: [_first(dataset).image_shape])
    return _conformed(dataset, request, request.form(shape))


def source_shape(source: Any, request: Request) -> tuple[int, float]:
    """The median shorter side of a source's images, and their median width over height."""
    if isinstance(source, str) and source in SOURCES:
        height, width, _ = own_shape(source)
        return min(height, width), width / height
    with terminal.silenced():  # The real reading says it all.
        if isinstance(source, str) and is_named(source):
            source = read_named(source, request)
        listed = source if isinstance(source, Dataset) else _list_own(source, request)
    if isinstance(listed, Dataset):
        return usual_shape(_first(listed).store)
    return usual_shape([path for files in listed.values() for path in files.paths])


def _first(dataset: Dataset) -> Split:
    return next(iter(dataset.splits().values()))


def _read_own(source: Any, request: Request) -> Dataset:
    listed = _list_own(source, request)
    if isinstance(listed, Dataset):
        labels = np.array(listed.class_names, object)[_first(listed).labels]
        return _conformed(listed, request, form_for(_first(listed).store, labels, request))
    root = Path(source) if Path(source).is_dir() else Path(source).parent
    for files in listed.values():
        if pattern := request.config.group_pattern:
            files.subjects = named_in_paths(files.paths, root, pattern, "group")
        if pattern := request.config.slice_pattern:
            files.slices = named_in_paths(files.paths, root, pattern, "slice")
    dataset = decode_files(Path(source), listed, request)
    form = Form(_first(dataset).image_shape, pixel_range=dataset.pixel_range)
    return _conformed(dataset, request, form)


def _numbered(name: str, split: Split) -> Split:
    has_paths = all(split.examples["input"][:1])
    return (
        split if has_paths else dataclasses.replace(split, examples=array_table(name, len(split)))
    )


def _list_own(source: Any, request: Request) -> Dataset | Mapping[str, Files]:
    if isinstance(source, Mapping):
        return read_arrays(source, request.config)
    if isinstance(source, tuple | list) and len(source) == 2:
        return read_arrays({"x_train": source[0], "y_train": source[1]}, request.config)
    if not isinstance(source, str):
        raise UserError(
            "data must be a name, a path, a pair (images, labels) or a dictionary with x_train and "
            f"y_train; got {type(source).__name__}."
        )
    if is_listable(path := Path(source)):
        return list_images(path, request.config)
    if path.suffix.lower() != ".npz":
        raise UserError(
            f"{path} is not a folder, a CSV or an .npz file. Unpack an archive first, and save a "
            "spreadsheet as CSV."
        )
    with open_npz(path) as arrays:
        return read_arrays(arrays, request.config)


def _conformed(dataset: Dataset, request: Request, form: Form) -> Dataset:
    """The wanted splits and classes, in that form."""
    splits = dataset.splits()
    splits = {name: splits[name] for name in request.wanted(splits)}
    classes = request.config.classes or len(dataset.class_names)
    if classes > len(dataset.class_names):
        raise UserError(f"data.classes is {classes}, but the data has {len(dataset.class_names)}.")

    def conform(_: str, split: Split) -> Split | None:
        split = split.take(split.labels < classes)
        if (split.image_shape, split.store.dtype) == (form.shape, np.uint8) or len(split) == 0:
            return split or None
        if split.store.dtype == object:
            return _decoded(split, form, request.config.skip_unreadable) or None
        return split.changed(lambda block: conform_batch(block, form), _BLOCK)

    wanted = Dataset(
        dataset.class_names[:classes],
        **splits,
        pixel_range=form.pixel_range,
        targets=dataset.targets,
    )
    if not (conformed := wanted.changed(conform)).splits():
        raise UserError(f"The data has no images of its first {classes} classes.")
    return conformed


def _decoded(split: Split, form: Form, skip_unreadable: bool) -> Split:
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
