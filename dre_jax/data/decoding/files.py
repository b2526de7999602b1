"""From image files to a data set. They are decoded once, in parallel, into the cache."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dre_jax import terminal
from dre_jax.data.cache import Cache, key_of, writable
from dre_jax.data.dataset import Dataset, Split, new_table
from dre_jax.data.decoding import formats, images
from dre_jax.data.decoding.formats import decoder_identity
from dre_jax.data.decoding.images import ImageForm, try_each
from dre_jax.data.decoding.survey import ReadOptions, form_for
from dre_jax.data.listing.examples import Example, Listing
from dre_jax.data.targets import MOST_CLASSES, Target, names_in, read_targets
from dre_jax.errors import UserError, abbreviated, counted

_BLOCK = 256
_ROOM = 1.5  # Times the images' own size. Past that, those that are gone or changed are dropped.
_MOST_LISTED = 50


class Job(NamedTuple):
    source: str  # Names the images.
    stamps: Iterable[object]  # For each image, anything that changes when it does.
    items: Iterable[Any]
    # Gives an item's pixels, and its label if only decoding reveals that.
    read: Callable[[Any], tuple[np.ndarray, int]]


def decoded(job: Job, form: ImageForm, root: Path) -> tuple[np.ndarray, np.ndarray, dict[int, str]]:
    """A store of ``pixels`` and ``label``, each image's row in it, and why any has the row -1."""
    keys = np.fromiter(map(key_of, job.stamps), np.uint64)
    failures = dict[int, str]()
    row = np.dtype([("pixels", np.uint8, form.shape), ("label", "<i4")])

    def compute(places: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        noun = "image" if len(places) == len(keys) else "new image"
        terminal.say(f"Decoding {counted(len(places), noun)} from {job.source}")
        items = itertools.compress(job.items, np.isin(np.arange(len(keys)), places))
        with terminal.progress("Decoding", len(places)) as advance:
            for start in range(0, len(places), _BLOCK):
                block = places[start : start + _BLOCK]
                outcomes = try_each(job.read, list(itertools.islice(items, len(block))))
                failures.update(
                    (at, o) for at, o in zip(block, outcomes, strict=True) if type(o) is str
                )
                is_read = [type(outcome) is not str for outcome in outcomes]
                yield block[is_read], np.array(list(itertools.compress(outcomes, is_read)), row)
                advance(start + len(block))

    folder = writable(root) / "decoded" / f"{key_of((job.source, *form)):016x}"
    cache = Cache(folder, decoder_identity(), row, _ROOM * len(keys) * (row.itemsize + 12))
    return *cache.rows(keys, compute), failures


def decode_files(source: object, listing: Listing, reading: ReadOptions) -> Dataset:
    """Decode the splits that the reading wants, through the cache."""
    examples = sorted(listing.examples, key=lambda e: ("train", "val", "test").index(e.split))
    targets, table = _targets(examples, listing.are_tags, reading)
    is_kept = table[:, 0] < (
        reading.config.classes or MOST_CLASSES
    )  # Left out first, to save time.
    sides = np.array([example.split for example in examples])
    wanted = reading.wanted(set(sides[is_kept]))
    is_kept &= np.isin(sides, wanted)
    examples = list(itertools.compress(examples, is_kept))
    paths = [example.path for example in examples]
    if any(os.path.splitext(path)[1].lower() in formats.HEIC_SUFFIXES for path in paths):
        formats.require_heic()
    first = [example for example in examples if example.split == wanted[0]]
    form = form_for(paths[: len(first)], [example.label or "" for example in first], reading)
    job = Job(
        f"{source} ({', '.join(wanted)})",
        map(stamp, paths),
        paths,
        lambda path: (images.read_image(path, form), 0),
    )
    store, rows, failures = decoded(job, form, reading.root)
    causes = {paths[place]: cause for place, cause in failures.items()}
    report_unreadable(causes, reading.config.skip_unreadable, len(failures) == len(paths))

    named = {
        name: [getattr(e, name) for e in examples] for name in ("subject", "slice", "is_picked")
    }
    weights = np.array([example.weight for example in examples], float)
    whole = Split(store["pixels"], rows, table[is_kept, 0], new_table(paths, **named), weights)
    splits = {name: whole.take(sides[is_kept] == name) for name in wanted}
    labelled = Dataset.labelled(splits, targets, table[is_kept])

    def readable(name: str, split: Split) -> Split:
        if (split.rows < 0).all():
            raise UserError(f"No image of the {name} split of {source} can be read.")
        is_weighed = name == "train" and not np.isnan(weights).all()
        own = np.nan_to_num(weights[: len(split)], nan=1) if is_weighed else None
        return replace(split, weights=own).take(split.rows >= 0)

    return replace(labelled.changed(readable), form=form)


def _targets(
    examples: Sequence[Example], are_tags: bool, reading: ReadOptions
) -> tuple[tuple[Target, ...], np.ndarray]:
    rows = [example.labels or {} for example in examples]
    names = list(dict.fromkeys(name for row in rows for name in row))
    if "" in names and len(names) > 1:
        raise UserError("One split's table has several targets, and another's has one class.")
    if are_tags:
        names = sorted({*names, *(target.name for target in reading.targets if target.name)})
        if len(names) < 2:
            raise UserError(
                f"The data has under two different tags: {abbreviated(names) or 'none'}."
            )
    cells = {name: [row.get(name, "0" if are_tags else None) for row in rows] for name in names}
    ordered = names_in(reading.config.ordered)
    return read_targets(
        cells, [name for name in ordered if name in names] if reading.targets else ordered
    )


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


def stamp(path: str) -> tuple[object, ...]:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return (path,)
    return path, status.st_size, status.st_mtime_ns, status.st_ctime_ns
