"""From labels as people write them to class numbers."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from dre_jax import terminal
from dre_jax.errors import UserError, abbreviated, unknown_name
from dre_jax.files import texts

MOST_CLASSES = 10_000
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def tidy(text: str) -> str:
    """One spelling for text that looks the same: macOS stores é as two characters."""
    return unicodedata.normalize("NFC", text).strip().strip("\ufeff\u200b")


def class_order(names: Iterable[str]) -> tuple[str, ...]:
    """The distinct names: by value if all are whole numbers, else alphabetically."""
    distinct = sorted(set(names))
    if len(distinct) > MOST_CLASSES:
        raise UserError(
            f"The data has {len(distinct):,} different labels, over the limit of {MOST_CLASSES:,} "
            f"classes. Are these really the labels: {abbreviated(distinct, 3)}?"
        )
    if all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in distinct):
        distinct.sort(key=int)
    return tuple(distinct)


def numbered(labels: Iterable[str], class_names: Sequence[str]) -> np.ndarray:
    number = {name: index for index, name in enumerate(class_names)}
    return np.fromiter((number[label] for label in labels), np.int32)


def as_numbers(labels: np.ndarray, class_names: Sequence[str]) -> np.ndarray:
    """Of labels that are names, or numbers already."""
    if labels.dtype.kind not in "USO":
        return labels
    if unknown := sorted(set(texts(labels)) - set(class_names)):
        raise unknown_name("class", unknown[0], class_names)
    return numbered(texts(labels), class_names)


def _look(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().strip(".,;:'\" ")


def note_spellings(names: Iterable[str], kind: str) -> None:
    spelt: dict[str, str] = {}
    pairs = [(spelt.setdefault(_look(name), name), name) for name in names]
    if twice := [f"{first!r} and {name!r}" for first, name in pairs if first != name]:
        terminal.say(f"Note: {abbreviated(twice, 5)} are taken as two {kind}.")


def check_classes(class_names: Sequence[str], labels: Mapping[str, np.ndarray]) -> None:
    """Refuse or point out classes that look like slips. ``labels`` is by split."""
    counts = np.bincount(labels["train"], minlength=len(class_names))
    trained = [name for name, count in zip(class_names, counts, strict=True) if count]
    if len(trained) < 2:
        raise UserError(
            f"Training needs at least two classes, and the data has {len(trained)}: "
            f"{abbreviated(trained)}. A folder must hold one folder for each class."
        )
    note_spellings(trained, "classes")
    spelt = {_look(name): name for name in reversed(trained)}
    used = np.unique(np.concatenate(list(labels.values())))
    untrained = [class_names[label] for label in used if not counts[label]]
    for name in untrained:
        if _look(name) in spelt:
            raise UserError(
                f"The class {name!r} has no training images, but {spelt[_look(name)]!r} has. "
                "Spell it the same way in every split."
            )
    if untrained:
        terminal.say(
            f"Note: no training images of {abbreviated(untrained)}; they cannot be learnt."
        )
    if lonely := [name for name, count in zip(class_names, counts, strict=True) if count == 1]:
        terminal.say(f"Note: just one training image of {abbreviated(lonely)}.")
