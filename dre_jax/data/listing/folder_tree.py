"""Reading classes and splits from the images' paths: from folders' names, or the files' own."""

import collections
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from dre_jax.config.schema import DataConfig
from dre_jax.data.listing import folders as names
from dre_jax.data.listing.csv_table import NoLabels
from dre_jax.data.listing.examples import Example, Listing, of_class
from dre_jax.data.targets import SPLIT_NAMES, tidy
from dre_jax.errors import UserError, abbreviated

# Each image's path, and its parts below the folder in question.
Tree: TypeAlias = Mapping[str, Sequence[str]]


class _Side(NamedTuple):
    split: str
    folder: str = ""


Sides: TypeAlias = Mapping[_Side, Tree]


def list_tree(root: Path, paths: Sequence[str], config: DataConfig) -> Listing:
    start = len(os.path.join(root, ""))
    whole = {path: tuple(path[start:].split(os.sep)) for path in paths}
    layout = config.layout or "auto"
    pattern = config.label_pattern
    if layout == "folders" and not pattern:
        sides = _split_folders(root, whole, is_strict=True)
        return _by_folders(root, sides, _described(sides))
    tree = _unwrapped(whole)
    sides = {side: _unwrapped(subtree) for side, subtree in _split_folders(root, tree).items()}
    if pattern:
        return _by_pattern(root, _flat_sides(root, tree) or sides, whole, pattern)
    if layout == "file_names":
        return _by_file_names(root, _flat_sides(root, tree) or sides)
    if layout == "subfolders":
        inner = {side: _below(subtree) for side, subtree in sides.items()}
        return _by_folders(root, inner, _described(sides), "subfolders")
    return _worked_out(root, tree, sides)


def _worked_out(root: Path, tree: Tree, sides: Sides) -> Listing:
    first = sides[min(sides, key=lambda side: side.split != "train")]
    folders = _folders(first)
    file_names = [parts[-1] for parts in first.values()]
    if _Side("train") in sides and (flat := _flat_sides(root, tree)):
        if all(map(names.is_container, folders)):
            return _by_file_names(root, flat, is_guess=True)
        inside = {(parts[0], names.class_in(parts[-1])) for parts in tree.values()}
        if names.hold_classes(file_names) and len(dict(inside)) < len(inside):
            raise _two_ways(root, folders, "in the files' names", "file_names")
    if not folders or (len(folders) == 1 and names.is_container(next(iter(folders)))):
        return _by_file_names(root, sides, is_guess=True)
    inner = collections.Counter(name for inside in folders.values() for name in _folders(inside))
    shared = [name for name, count in inner.items() if count > max(1, len(folders) / 2)]
    if len(shared) < 2:
        return _by_folders(root, sides, _described(sides))
    if _Side("train") in sides and all(name.lower() in SPLIT_NAMES for name in inner):
        return _by_folders(root, _splits_in_classes(tree), ", and their subfolders the splits")
    raise _two_ways(root, folders, f"their subfolders ({abbreviated(shared, 4)})", "subfolders")


def _two_ways(root: Path, folders: Mapping[str, Tree], other: str, layout: str) -> UserError:
    return UserError(
        f"{root} can be read in two ways: the classes are the folders ({abbreviated(folders, 4)}), "
        f"or they are {other}. Set --config.data.layout to folders or to {layout}."
    )


def _folders(tree: Tree) -> dict[str, Tree]:
    folders: dict[str, dict[str, Sequence[str]]] = collections.defaultdict(dict)
    for path, parts in tree.items():
        if len(parts) > 1:
            folders[parts[0]][path] = parts[1:]
    return dict(folders)


def _below(tree: Tree) -> Tree:
    return {path: parts[1:] for path, parts in tree.items() if len(parts) > 1}


def _unwrapped(tree: Tree) -> Tree:
    """Without folders that only hold other folders, as unpacking an archive leaves them."""
    while len(folders := _folders(tree)) == 1:
        ((name, inside),) = folders.items()
        if name.lower() in SPLIT_NAMES or 2 * len(_below(inside)) <= len(tree):
            break
        tree = inside
    return tree


def _split_folders(root: Path, tree: Tree, is_strict: bool = False) -> Sides:
    """Folders that are splits of class folders. If there are none, the whole is for training."""
    folders = _folders(tree)
    # Beside bus and car, a folder train with only images in it is a class.
    nested = {
        name: _folders(_unwrapped(inside)) for name, inside in folders.items() if _below(inside)
    }
    roles = {name: SPLIT_NAMES.get(name.lower()) for name in folders}
    loose = {name: names.split_of(name) for name in folders}
    held = collections.Counter(inner for name in nested if loose[name] for inner in nested[name])
    # So is bullet_train, unless another such folder holds the same ones, or no other holds any.
    is_alone = len(nested) == 1 and all(loose.values())
    if not is_strict and (is_alone or max(held.values(), default=0) > 1):
        roles = loose
    first = next((name for name in nested if roles[name]), None)
    if not first:
        return {_Side("train"): tree}
    # A folder such as seg_pred has no classes, and is left out.
    labelled = [name for name, inside in nested.items() if inside.keys() - {name}]
    others = [name for name in (folders if is_strict else labelled) if not roles[name]]
    if others:
        raise UserError(
            f"{root} mixes the split folder {first} with other folders of images: "
            f"{abbreviated(others)}. Move those, or name them train, val or test."
        )
    return _sides(root, {name: role for name, role in roles.items() if role}, folders)


def _flat_sides(root: Path, tree: Tree) -> Sides | None:
    """Folders of images without class folders, if the name of one has a split or is empty."""
    folders = _folders(tree)
    roles = {name: names.split_of(name) for name in folders}
    is_hinted = any(roles.values()) or all(map(names.is_container, folders))
    if not (folders and is_hinted) or any(map(_below, folders.values())):
        return None
    return {_Side(role or "train", name): folders[name] for name, role in roles.items()}


def _sides(root: Path, roles: Mapping[str, str], folders: Mapping[str, Tree]) -> Sides:
    seen: dict[str, str] = {}
    for name, role in roles.items():
        if seen.setdefault(role, name) != name:
            raise UserError(f"{root / seen[role]} and {name} are both the {role} split. Keep one.")
    return {_Side(role, name): folders[name] for name, role in roles.items()}


def _splits_in_classes(tree: Tree) -> Sides:
    sides: dict[_Side, dict[str, Sequence[str]]] = collections.defaultdict(dict)
    for path, parts in tree.items():
        if len(parts) > 2:
            sides[_Side(SPLIT_NAMES[parts[1].lower()])][path] = (parts[0], *parts[2:])
    return sides


def _described(sides: Sides) -> str:
    renamed = (side for side in sides if side.folder not in ("", side.split))
    return "".join(f", {side.folder} is {side.split}" for side in renamed)


def _listed(sides: Sides, label: Callable[[str, Sequence[str]], str | None]) -> list[Example]:
    """Nothing, if no image has a label."""
    examples = [
        Example(path, of_class(label(path, parts)), side.split)
        for side, tree in sides.items()
        for path, parts in tree.items()
    ]
    return examples if any(example.labels for example in examples) else []


def _by_folders(root: Path, sides: Sides, rest: str, level: str = "folders") -> Listing:
    examples = _listed(sides, lambda _, parts: tidy(parts[0]) if len(parts) > 1 else None)
    if not examples:
        raise _no_classes(root)
    notes = []
    inner = {tuple(parts[:2]) for tree in sides.values() for parts in tree.values() if parts[2:]}
    if len(inner) > len(dict(inner)):  # type: ignore[arg-type]
        notes.append(
            f"the subfolders of each class are merged, such as {os.path.join(*min(inner))}. To "
            "make them the classes, set --config.data.layout=subfolders."
        )
    return Listing(examples, f"the classes are the {level}{rest}", notes)


def _by_file_names(root: Path, sides: Sides, is_guess: bool = False) -> Listing:
    def file_names(split: str) -> list[str]:
        return [
            entry[-1] for side in sides if side.split == split for entry in sides[side].values()
        ]

    classes = set(map(names.class_in, file_names("train")))
    if is_guess and not names.hold_classes(file_names("train")):
        raise _no_classes(root)
    # Files such as test/1.jpg or test/test_1.jpg have no label.
    is_labelled = {
        side: not classes.isdisjoint(map(names.class_in, file_names(side.split))) for side in sides
    }
    kept = {side: tree for side, tree in sides.items() if is_labelled[side] or not classes}
    examples = _listed(kept, lambda _, parts: names.class_in(parts[-1]))
    if not examples:
        raise _no_classes(root)
    return Listing(
        examples, f"the classes are in the files' names{_described(kept)}", is_guess=is_guess
    )


def _by_pattern(root: Path, sides: Sides, whole: Tree, pattern: str) -> Listing:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise UserError(f"data.label_pattern is not a regular expression: {error}.") from None

    def label(path: str, _: Sequence[str]) -> str | None:
        match = compiled.search("/".join(whole[path]))
        return tidy(match[min(1, compiled.groups)] or "") if match else None

    examples = _listed(sides, label)
    if not examples:
        some = abbreviated(map("/".join, whole.values()), 3) or "there are none"
        raise UserError(f"data.label_pattern finds no class in the paths below {root}: {some}.")
    return Listing(
        examples, f"the classes are what {pattern} finds in the paths{_described(sides)}"
    )


def _no_classes(root: Path) -> UserError:
    return NoLabels(
        f"{root} holds no class folders with images, and the files' names give no classes. Put "
        f"each class's images in a folder of its own, such as {root / 'cat' / '1.jpg'}; or give a "
        "CSV of paths and labels; or set data.label_pattern."
    )
