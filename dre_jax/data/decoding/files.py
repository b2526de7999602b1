"""From lists of labelled image files to a data set."""

import os
from collections.abc import Mapping

import numpy as np

from dre_jax import terminal
from dre_jax.config.schema import DataConfig
from dre_jax.data.dataset import Dataset, Split
from dre_jax.data.decoding import formats, images
from dre_jax.data.decoding.cached import Job, decoded
from dre_jax.data.decoding.survey import form_for
from dre_jax.data.examples import new_table
from dre_jax.data.labels import class_order, numbered
from dre_jax.data.listing.files import Files
from dre_jax.data.request import Request
from dre_jax.data.targets import Spec, names_in, read_targets, strata
from dre_jax.errors import UserError, counted

_MOST_LISTED = 50


def decode_files(source: object, splits: Mapping[str, Files], request: Request) -> Dataset:
    """Decode the splits that the request wants, through the cache."""
    splits = {name: files for name, files in splits.items() if files.paths}
    class_names, specs, tables = _labels(splits, request.config)
    if request.config.classes and not specs:  # Left out before formats, to save the time.
        kept = set(class_names[: request.config.classes])
        splits = {name: _only(files, kept) for name, files in splits.items()}
    wanted = request.wanted([name for name, files in splits.items() if files.paths])
    paths = [path for name in wanted for path in splits[name].paths]
    if any(os.path.splitext(path)[1].lower() in formats.HEIC_SUFFIXES for path in paths):
        formats.require_heic()
    form = form_for(splits[wanted[0]].paths, splits[wanted[0]].labels, request)

    def read(path: str) -> tuple[np.ndarray, int]:
        return images.read_image(path, form), 0

    job = Job(f"{source} ({', '.join(wanted)})", map(stamp, paths), paths, read)
    store, rows, failures = decoded(job, form, request.root)
    causes = {paths[place]: cause for place, cause in failures.items()}
    report_unreadable(causes, request.config.skip_unreadable, len(failures) == len(paths))

    result, pixels = {}, store["pixels"]
    for name in wanted:
        files = splits[name]
        taken, rows = np.split(rows, [len(files.paths)])
        weights = np.array([files.weights[path] for path in files.paths]) if files.weights else None
        subjects, slices = (list(map(by.get, files.paths)) for by in (files.subjects, files.slices))
        table = new_table(
            files.paths,
            subject=subjects,
            slice=slices,
            is_picked=[path in files.picked for path in files.paths],
        )
        labels = numbered(files.labels, class_names)
        result[name] = Split(pixels, taken, labels, table, weights, tables.get(name)).take(
            taken >= 0
        )
        if len(result[name]) == 0:
            raise UserError(f"No image of the {name} split of {source} can be read.")
    return Dataset(class_names, **result, pixel_range=form.pixel_range, targets=specs)


def _labels(
    splits: Mapping[str, Files], config: DataConfig
) -> tuple[tuple[str, ...], tuple[Spec, ...], dict[str, np.ndarray]]:
    """The classes, and any targets with each split's labels. The files then get their strata."""
    if not any(files.targets for files in splits.values()):
        return class_order(label for files in splits.values() for label in files.labels), (), {}
    if not all(files.targets for files in splits.values()):
        raise UserError("One split's table has several targets, and another's has one class.")
    rows = [files.targets[path] for files in splits.values() for path in files.paths]
    # A tag that one split's table lacks is on none of its images.
    names = dict.fromkeys(name for row in rows for name in row)
    specs, table = read_targets(
        {n: [r.get(n, "0") for r in rows] for n in names}, names_in(config.ordered)
    )
    class_names, numbers = strata(specs, table)
    ends = np.cumsum([len(files.paths) for files in splits.values()])[:-1]
    for files, part in zip(splits.values(), np.split(numbers, ends), strict=True):
        files.labels = [class_names[number] for number in part]
    return class_names, specs, dict(zip(splits, np.split(table, ends), strict=True))


def report_unreadable(causes: Mapping[str, str], skip: bool, are_all: bool = False) -> None:
    """List unreadable images by name, and stop unless the user asked to skip them."""
    if not causes:
        return
    lines = [f"  {path}: {cause}" for path, cause in causes.items()]
    if skip and not are_all:
        terminal.say("\n".join([f"Skipping {counted(len(lines), 'unreadable image')}:", *lines]))
        return
    if len(lines) > _MOST_LISTED:
        lines[_MOST_LISTED:] = [f"  and {len(lines) - _MOST_LISTED:,} more"]
    if are_all:
        raise UserError("\n".join(["None of the images can be read:", *lines]))
    mend = "Mend or remove them, or pass --skip-unreadable (data.skip_unreadable in a config)."
    raise UserError("\n".join([f"{counted(len(causes), 'image')} cannot be read:", *lines, mend]))


def _only(files: Files, labels: set[str]) -> Files:
    kept = Files(
        weights=files.weights, subjects=files.subjects, slices=files.slices, picked=files.picked
    )
    for path, label in zip(files.paths, files.labels, strict=True):
        if label in labels:
            kept.add(path, label)
    return kept


def stamp(path: str) -> tuple[object, ...]:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return (path,)
    return path, status.st_size, status.st_mtime_ns, status.st_ctime_ns
