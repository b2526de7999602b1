"""The one step that works out where the labels and splits of image files are.

It says what it concluded. Where two readings are plausible it stops, and names both.
"""

import collections
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dre_jax import terminal
from dre_jax.arrays import is_frame
from dre_jax.config.schema import DataConfig
from dre_jax.data.listing.csv_files import FRAME, list_csv, list_frame, listed_images
from dre_jax.data.listing.csv_table import NoLabels
from dre_jax.data.listing.decisions import (
    holds_decisions,
    overlaid,
    read_decisions,
    source_and_decisions,
)
from dre_jax.data.listing.examples import Example, Listing
from dre_jax.data.listing.folder_tree import list_tree
from dre_jax.data.listing.folders import image_files, split_of
from dre_jax.data.targets import Target
from dre_jax.errors import UserError, abbreviated, counted

_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")
_MOST_TABLES = 20
_MASK_ENDING = re.compile(r"[_ .-](mask|seg|segmentation|gt)$", re.IGNORECASE)


def is_listable(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in (*_TABLE_SUFFIXES, ".txt")


def list_images(given: Any, config: DataConfig, known: Sequence[Target] = ()) -> Listing:
    """The labelled images of a folder or a table, with any decisions of the page laid over them."""
    path = Path(FRAME) if is_frame(given) else given
    source, decisions = source_and_decisions(path)
    records = read_decisions(decisions)
    if is_frame(given):
        listing = list_frame(given, config, known)
    else:
        listing = list_source(source, config, known, may_lack_labels=bool(records))
    if records:
        listing = overlaid(listing, records, decisions, config)
    tested = {name.casefold() for name in listing.classes("test")}
    trained = {name.casefold() for name in listing.classes("train")}
    notes = list(listing.notes)
    # Loaders that insist on class folders make people put unlabelled images into test/unknown.
    if config.layout != "folders" and trained and len(tested) == 1 and not tested & trained:
        notes.append(
            f"the test images are all {min(listing.classes('test'))!r}, which is no label, and "
            "are left out."
        )
        listing = listing._replace(examples=[e for e in listing.examples if e.split != "test"])
    examples = [example for example in listing.examples if example.labels is not None]
    if not examples:
        raise NoLabels(f"No image of {path} has a label. dre-jax label helps to give some.")
    unused = [
        os.path.relpath(e.path, decisions.parent) for e in listing.examples if e.labels is None
    ]
    if unused:
        notes.append(
            f"left out, for want of a label: {counted(len(unused), 'image')}, such as "
            f"{abbreviated(unused[:3])}"
        )
    sizes = collections.Counter(example.split for example in examples)
    terminal.say(
        f"Layout: {listing.description}; images: "
        f"{', '.join(f'{n:,} {name}' for name, n in sizes.items())}"
    )
    for note in notes:
        terminal.say(f"Note: {note}")
    _note_masks([example.path for example in examples])
    return listing._replace(examples=examples)


def list_source(
    path: Path, config: DataConfig, known: Sequence[Target] = (), may_lack_labels: bool = True
) -> Listing:
    """All its images, with the labels that it gives by itself."""
    others: list[str] = []
    paths = [*image_files(path, others)] if path.is_dir() else []
    try:
        listing = (
            _list_folder(path, paths, others, config, known)
            if path.is_dir()
            else list_csv(path, config, known)
        )
    except NoLabels:
        if not may_lack_labels:
            raise
        listing = Listing([])
        paths = paths if path.is_dir() else listed_images(path)
    examples = {os.path.normpath(example.path): example for example in listing.examples}
    unlisted = [Example(file) for file in paths if os.path.normpath(file) not in examples]
    return listing._replace(examples=listing.examples + unlisted)


def _list_folder(
    root: Path, paths: list[str], others: list[str], config: DataConfig, known: Sequence[Target]
) -> Listing:
    others = [path for path in others if not holds_decisions(Path(path))]
    is_open = config.layout in (None, "auto") and not config.label_pattern
    candidates = [path for path in others if is_open and path.lower().endswith(_TABLE_SUFFIXES)]
    tables, faults = _tables(candidates[:_MOST_TABLES], paths, config, known)
    names = abbreviated(os.path.relpath(table, root) for table in tables)
    try:
        listing = list_tree(root, paths, config)
    except UserError:
        if not (tables or faults):
            raise
        listing = Listing([], is_guess=True)
    classes = listing.classes()
    # Hugging Face's layout spreads images over numbered folders, beside a table of this name.
    is_sharded = all(map(str.isdecimal, classes)) and any(
        Path(t).stem == "metadata" for t in tables
    )
    is_weak = config.label_column or len(classes) < 2 or is_sharded
    if faults and not tables and (is_weak or listing.is_guess):
        raise UserError(f"{root} has no class folders, and its table cannot be used: {faults[0]}")
    if tables and (is_weak or not all(_agrees(table, listing) for table in tables.values())):
        if not (is_weak or listing.is_guess):
            raise UserError(
                f"{root} can be read in two ways: {listing.description}, or the labels are in "
                f"{names}. For the first, set --config.data.layout=folders. For the second, give "
                f"a table as the data: --data {next(iter(tables))}"
            )
        listing = _joined(root, tables)
        others = [path for path in others if path not in tables]
    if not others:
        return listing
    names = abbreviated((os.path.relpath(path, root) for path in others), 5)
    note = f"left out, as no images: {names}"
    if any(path.lower().endswith(_TABLE_SUFFIXES) for path in others):
        note += ". To take the labels from a table, give it as --data."
    return listing._replace(notes=[*listing.notes, note])


def _tables(
    candidates: list[str], paths: list[str], config: DataConfig, known: Sequence[Target]
) -> tuple[dict[str, Listing], list[UserError]]:
    """Those that give labels to images of this folder, and why others cannot be read."""
    present = set(map(os.path.normpath, paths if candidates else ()))
    tables = {}
    faults = []
    for path in (path for path in candidates if "submission" not in os.path.basename(path).lower()):
        try:
            listing = list_csv(Path(path), config, known)
        except UserError as error:
            faults += [] if isinstance(error, NoLabels) else [error]
            continue
        listed = [example.path for example in listing.examples]
        values = {str(example.labels) for example in listing.examples}
        if 2 * len(present.intersection(listed)) > len(listed) > len(values) > 1:
            tables[path] = listing
    return tables, faults


def _agrees(table: Listing, folders: Listing) -> bool:
    """Whether the table sorts most images as the folders do, if by other names."""
    by_folders = {os.path.normpath(example.path): example.label for example in folders.examples}
    pairs = [
        (by_folders[e.path], e.label or str(e.labels))
        for e in table.examples
        if e.labels is not None and by_folders.get(e.path)
    ]
    is_renaming = len(set(pairs)) == len(dict(pairs))
    return is_renaming or 2 * sum(first == second for first, second in pairs) > len(pairs)


def _joined(root: Path, tables: Mapping[str, Listing]) -> Listing:
    """A table's name, or its folder's, may give its split."""
    examples: list[Example] = []
    for path, table in tables.items():
        added = table.examples
        if len(tables) > 1 and all(example.split == "train" for example in added):
            named = map(split_of, reversed(Path(path).relative_to(root).with_suffix("").parts))
            split = next(filter(None, named), "train")
            added = [example._replace(split=split) for example in added]
        if {example.split for example in added} & {example.split for example in examples}:
            names = abbreviated(os.path.relpath(each, root) for each in tables)
            raise UserError(
                f"{root} holds several tables of labels for one split: {names}. Give one of them "
                f"as the data, such as --data {next(iter(tables))}"
            )
        examples += added
    are_tags = any(table.are_tags for table in tables.values())
    if are_tags:  # One split's cells may happen to hold a single tag each.
        examples = [e._replace(labels={e.label: "1"}) if e.label else e for e in examples]
    description = "; ".join(table.description for table in tables.values())
    notes = [note for table in tables.values() for note in table.notes]
    return Listing(examples, description, notes, are_tags, is_table=True)


def _note_masks(paths: Sequence[str]) -> None:
    by_stem = collections.defaultdict(list)
    for path in paths:
        by_stem[_MASK_ENDING.sub("", os.path.splitext(path)[0])].append(path)
    twins = [namesakes for namesakes in by_stem.values() if len(namesakes) > 1]
    if twins:
        first = twins[0][0]
        second = os.path.basename(twins[0][1])
        terminal.say(
            f"Note: {sum(map(len, twins)):,} files share a name with another, such as {first} and "
            f"{second}. All are read as photos; if some are masks, move those away."
        )
