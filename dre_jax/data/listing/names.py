"""What the names of folders and files say: a split, a class, or nothing."""

import re
from collections.abc import Sequence

from dre_jax.data.labels import SPLIT_NAMES, tidy

_CONTAINERS = frozenset(
    {"image", "images", "img", "imgs", "photo", "photos", "picture", "pictures", "pics", "jpg"}
    | {"data", "dataset", "set", "all", "files", "part", "batch"}
)
_CAMERAS = re.compile(
    r"(img|image|dsc\w?|pxl|p|dji|gopr|photo|pic|picture|frame|screenshot|whatsapp image)\b", re.I
)
_NUMBERED = re.compile(r"(.*?[^\W\d_])[\W_]*\d[\W\d_]*")


def split_of(name: str) -> str | None:
    """The one split that a name such as seg_train, TestData or val2017 mentions."""
    splits = {SPLIT_NAMES[word] for word in _words(name) if word in SPLIT_NAMES}
    return splits.pop() if len(splits) == 1 else None


def is_container(name: str) -> bool:
    """Whether a folder's name, such as train_images, is too empty for a class."""
    words = _words(name)
    return bool(words) and all(word in _CONTAINERS or word in SPLIT_NAMES for word in words)


def class_in(file_name: str) -> str | None:
    """What stands before the number in pitted_surface_12.jpg or cat.0.jpg."""
    match = _NUMBERED.fullmatch(tidy(file_name.rpartition(".")[0]))
    return match[1] if match else None


def hold_classes(file_names: Sequence[str]) -> bool:
    classes = {class_in(name) for name in file_names}
    are_plain = all(name and not _CAMERAS.match(name.replace("_", " ")) for name in classes)
    return are_plain and 2 <= len(classes) <= len(file_names) / 2


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*", name)]
