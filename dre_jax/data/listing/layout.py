"""The one step that works out where the labels and splits of image files are.

It says what it concluded. Where two readings are plausible it stops, and names both.
"""

import collections
import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from dre_jax import terminal
from dre_jax.config.schema import DataConfig
from dre_jax.data.listing import labelled
from dre_jax.data.listing.csv_files import list_csv, listed_images
from dre_jax.data.listing.csv_table import read_table
from dre_jax.data.listing.files import Files
from dre_jax.data.listing.folder_tree import Listing, list_tree
from dre_jax.data.listing.folders import image_files
from dre_jax.data.listing.names import split_of
from dre_jax.errors import UserError, abbreviated, counted

_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")
_MOST_TABLES = 20
_MASK_ENDING = re.compile(r"[_ .-](mask|seg|segmentation|gt)$", re.IGNORECASE)


def is_listable(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in (*_TABLE_SUFFIXES, ".txt")


def list_images(path: Path, config: DataConfig, with_decisions: bool = True) -> dict[str, Files]:
    """The labelled images of a folder or a table, by split. Without splits they are all "train"."""
    decisions = path / labelled.NAME if path.is_dir() else labelled.table_for(path)
    if with_decisions and decisions != path and _holds_decisions(decisions):
        listing = Listing(
            _with_decisions(path, decisions, config), f"the labels are in {decisions.name}"
        )
    elif path.is_dir():
        listing = _list_folder(path, config)
    else:
        listing = Listing(list_csv(path, config), f"the labels are in {path.name}")
    if config.layout != "folders" and _is_unlabelled(listing.splits):
        label = listing.splits.pop("test").labels[0]
        terminal.say(
            f"Note: the test images are all {label!r}, which is no label, and are left out."
        )
    sizes = ", ".join(f"{len(files.paths):,} {name}" for name, files in listing.splits.items())
    terminal.say(f"Layout: {listing.description}; images: {sizes}")
    _note_masks([file for files in listing.splits.values() for file in files.paths])
    return listing.splits


def _holds_decisions(path: Path) -> bool:
    is_named_so = path.name.endswith(labelled.NAME) and path.is_file()
    return is_named_so and labelled.is_labelled_table(read_table(path))


def _with_decisions(source: Path, decisions: Path, config: DataConfig) -> dict[str, Files]:
    """And any images that have been filed under its classes since."""
    splits, decided = (
        list_csv(decisions, config),
        set(map(os.path.normpath, listed_images(decisions))),
    )
    classes = {label for files in splits.values() for label in files.labels}
    with contextlib.suppress(UserError), terminal.silenced():
        for name, files in list_images(source, config, with_decisions=False).items():
            for path, label in zip(files.paths, files.labels, strict=True):
                if os.path.normpath(path) not in decided and label in classes and not files.targets:
                    splits.setdefault(name, Files()).add(path, label)
    return splits


class _Table(NamedTuple):
    path: str
    split: str | None  # That its name or its folder's gives.
    splits: dict[str, Files]


def _list_folder(root: Path, config: DataConfig) -> Listing:
    others: list[str] = []
    paths = list(image_files(root, others))
    is_open = config.layout in (None, "auto") and not config.label_pattern
    candidates = [path for path in others if is_open and path.lower().endswith(_TABLE_SUFFIXES)]
    candidates = [path for path in candidates if not _holds_decisions(Path(path))]
    faults: list[UserError] = []
    tables = list(_tables(root, candidates[:_MOST_TABLES], paths, config, faults))
    names = abbreviated(os.path.relpath(table.path, root) for table in tables)
    try:
        listing = list_tree(root, paths, config)
    except UserError as error:
        if not (tables or faults):
            raise
        if not tables:
            raise UserError(f"{error} A table there cannot be used: {faults[0]}") from None
        listing = None
    classes = (
        {name for files in listing.splits.values() for name in files.labels} if listing else ()
    )
    # Hugging Face's layout spreads images over numbered folders, beside a table of this name.
    is_sharded = all(map(str.isdecimal, classes)) and any(
        Path(t.path).stem == "metadata" for t in tables
    )
    if (config.label_column or len(classes) == 1 or is_sharded) and (tables or faults):
        if not tables:
            raise faults[0]
        listing = None
    if listing and not all(_agrees(table, listing) for table in tables):
        if not listing.is_guess:
            raise UserError(
                f"{root} can be read in two ways: {listing.description}, or the labels are in "
                f"{names}. For the first, set --config.data.layout=folders. For the second, give "
                f"a table as the data: --data {tables[0].path}"
            )
        listing = None
    if listing is None:
        listing = Listing(_joined(root, tables), f"the labels are in {names}")
        others = sorted(set(others) - {table.path for table in tables})
    _note_unused(root, others, paths, listing)
    return listing


def _tables(
    root: Path, tables: list[str], paths: list[str], config: DataConfig, faults: list[UserError]
) -> Iterator[_Table]:
    """Those that give classes to images of this folder."""
    present = set(map(os.path.normpath, paths if tables else ()))
    for path in tables:
        if "submission" in os.path.basename(path).lower():
            continue
        try:
            with terminal.silenced():
                splits = list_csv(Path(path), config)
        except UserError as error:
            faults.append(error)
            continue
        listed = [file for files in splits.values() for file in files.paths]
        classes = {label for files in splits.values() for label in files.labels}
        if 2 * len(present.intersection(listed)) > len(listed) > len(classes) > 1:
            named = map(split_of, reversed(Path(path).relative_to(root).with_suffix("").parts))
            yield _Table(path, next(filter(None, named), None), splits)


def _agrees(table: _Table, listing: Listing) -> bool:
    """Whether the table sorts most images as the folders do, if by other names."""
    by_folders = {
        os.path.normpath(path): label
        for files in listing.splits.values()
        for path, label in zip(files.paths, files.labels, strict=True)
    }
    pairs = [
        (by_folders[path], label)
        for files in table.splits.values()
        for path, label in zip(files.paths, files.labels, strict=True)
        if path in by_folders
    ]
    is_renaming = len(set(pairs)) == len(dict(pairs))
    return is_renaming or 2 * sum(first == second for first, second in pairs) > len(pairs)


def _joined(root: Path, tables: Sequence[_Table]) -> dict[str, Files]:
    splits: dict[str, Files] = {}
    for table in tables:
        is_one = len(tables) > 1 and table.splits.keys() == {"train"}
        added = {table.split or "train": table.splits["train"]} if is_one else table.splits
        if added.keys() & splits:
            names = abbreviated(os.path.relpath(each.path, root) for each in tables)
            raise UserError(
                f"{root} holds several tables of labels for one split: {names}. Give one of them "
                f"as the data, such as --data {tables[0].path}"
            )
        splits |= added
    return splits


def _is_unlabelled(splits: Mapping[str, Files]) -> bool:
    """Loaders that insist on class folders make people put such images into test/unknown."""
    if not {"train", "test"} <= splits.keys() or splits["test"].targets:
        return False
    tested = {label.casefold() for label in set(splits["test"].labels)}
    return len(tested) == 1 and tested.isdisjoint(map(str.casefold, set(splits["train"].labels)))


def _note_unused(root: Path, others: list[str], paths: list[str], listing: Listing) -> None:
    for note in listing.notes:
        terminal.say(f"Note: {note}")
    if others:
        names = abbreviated((os.path.relpath(path, root) for path in others), 5)
        has_table = any(path.lower().endswith(_TABLE_SUFFIXES) for path in others)
        advice = ". To take the labels from a table, give it as --data." if has_table else ""
        terminal.say(f"Note: left out, as no images: {names}{advice}")
    used = {os.path.normpath(path) for files in listing.splits.values() for path in files.paths}
    if unused := [os.path.relpath(p, root) for p in paths if os.path.normpath(p) not in used]:
        terminal.say(
            f"Note: left out, for want of a label: {counted(len(unused), 'image')}, such as "
            f"{abbreviated(unused[:3])}"
        )


def _note_masks(paths: Sequence[str]) -> None:
    by_stem = collections.defaultdict(list)
    for path in paths:
        by_stem[_MASK_ENDING.sub("", os.path.splitext(path)[0])].append(path)
    if twins := [namesakes for namesakes in by_stem.values() if len(namesakes) > 1]:
        first, second = twins[0][0], os.path.basename(twins[0][1])
        terminal.say(
            f"Note: {sum(map(len, twins)):,} files share a name with another, such as {first} and "
            f"{second}. All are read as photos; if some are masks, move those away."
        )
