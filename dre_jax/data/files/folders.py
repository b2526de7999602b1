"""A folder of class folders, with or without train, val and test folders above them."""

import os
from collections.abc import Iterator
from pathlib import Path

from dre_jax import terminal
from dre_jax.data.files.images import has_image_suffix
from dre_jax.data.files.listing import Files
from dre_jax.data.labels import SPLIT_NAMES, tidy
from dre_jax.errors import UserError, abbreviated

_SYSTEM_NAMES = frozenset({"__macosx", "thumbs.db", "desktop.ini", "$recycle.bin", "@eadir"})


def list_folder(root: Path) -> dict[str, Files]:
    """The labelled images by split. Without split folders they are all "train"."""
    ignored: list[str] = []
    splits = {name: _list_classes(folder, ignored) for name, folder in _split_folders(root).items()}
    if not any(files.paths for files in splits.values()):
        raise UserError(
            f"{root} holds no class folders with images. Put each class's images in a folder of "
            f"its own, such as {root / 'cat' / '1.jpg'}, or give a CSV of paths and labels."
        )
    if ignored:
        names = abbreviated((os.path.relpath(path, root) for path in ignored), 5)
        terminal.say(f"Note: left out, as no images or in no class folder: {names}")
    return splits


def image_files(folder: str | Path, ignored: list[str] | None = None) -> Iterator[str]:
    """The images anywhere under ``folder``, in order. Other visible files go to ``ignored``."""
    return _walk(os.fspath(folder), [] if ignored is None else ignored, frozenset())


def _walk(folder: str, ignored: list[str], above: frozenset[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:  # A link back to a parent.
        return
    folders, files = _children(folder)
    for path in files:
        if has_image_suffix(path):
            yield path
        else:
            ignored.append(path)
    for child in folders:
        yield from _walk(child, ignored, above | {real})


def _children(folder: str | Path) -> tuple[list[str], list[str]]:
    folders: list[str] = []
    files: list[str] = []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if not entry.name.startswith(".") and entry.name.lower() not in _SYSTEM_NAMES:
                    (folders if entry.is_dir() else files).append(entry.path)
    except OSError as error:
        raise UserError(f"Cannot read the folder {folder}: {error.strerror}.") from None
    return sorted(folders), sorted(files)


def _has_images(folder: str) -> bool:
    return next(image_files(folder), None) is not None


def _split_folders(root: Path) -> dict[str, str]:
    children = [folder for folder in _children(root)[0] if _has_images(folder)]
    roles = {folder: SPLIT_NAMES.get(Path(folder).name.lower()) for folder in children}
    # Beside bus and car, a folder train with only images in it is a class.
    nested = [f for f, role in roles.items() if role and any(map(_has_images, _children(f)[0]))]
    if not nested:
        if len(children) > 1 and all(roles.values()):
            raise UserError(
                f"The split folders of {root} hold images but no class folders. Add one for each "
                "class, or give a CSV of paths and labels."
            )
        return {"train": str(root)}
    if others := [Path(folder).name for folder, role in roles.items() if not role]:
        raise UserError(
            f"{root} mixes the split folder {Path(nested[0]).name} with other folders of images: "
            f"{abbreviated(others)}. Move those, or name them train, val or test."
        )
    splits: dict[str, str] = {}
    for folder, role in roles.items():
        if splits.setdefault(str(role), folder) != folder:
            raise UserError(
                f"{splits[str(role)]} and {folder} are both the {role} split. Keep one."
            )
    return splits


def _list_classes(folder: str, ignored: list[str]) -> Files:
    files, (classes, loose) = Files(), _children(folder)
    ignored += loose
    for child in classes:
        label, before = tidy(Path(child).name), len(files.paths)
        for path in _walk(child, ignored, frozenset({os.path.realpath(folder)})):
            files.add(path, label)
        if len(files.paths) == before:
            ignored.append(child)
    return files
