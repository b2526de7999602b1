"""What a model says of an image: a class, a yes or no, or an ordered grade, or several of these."""

import collections
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from dre_jax import terminal
from dre_jax.errors import UserError, abbreviated, unknown_name
from dre_jax.files import texts
from dre_jax.metrics.inputs import namespace

MOST_CLASSES = 10_000
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
UNKNOWN = -1  # In place of a label.
MOST_TARGETS = 200
_MOST_GRADES = 50
NO_YES = ("no", "yes")
MARKS = {
    **dict.fromkeys(("0", "0.0", "false", "no"), False),
    **dict.fromkeys(("1", "1.0", "true", "yes"), True),
}
Kind: TypeAlias = Literal["class", "label", "grade"]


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


def numbered(labels: Iterable[str | None], class_names: Sequence[str]) -> np.ndarray:
    number = {None: UNKNOWN} | {name: index for index, name in enumerate(class_names)}
    return np.fromiter((number[label] for label in labels), np.int32)


def as_numbers(labels: np.ndarray, class_names: Sequence[str]) -> np.ndarray:
    """Of labels that are names, or numbers already."""
    if labels.dtype.kind not in "USO":
        return labels
    unknown = sorted(set(texts(labels)) - set(class_names))
    if unknown:
        raise unknown_name("class", unknown[0], class_names)
    return numbered(texts(labels), class_names)


def _look(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().strip(".,;:'\" ")


def note_spellings(names: Iterable[str], kind: str) -> None:
    spelt: dict[str, str] = {}
    pairs = [(spelt.setdefault(_look(name), name), name) for name in names]
    twice = [f"{first!r} and {name!r}" for first, name in pairs if first != name]
    if twice:
        terminal.say(f"Note: {abbreviated(twice, 5)} are taken as two {kind}.")


@dataclass(frozen=True)
class Target:
    """One thing that a model says of an image. A lone class has no name."""

    name: str
    class_names: tuple[str, ...]
    kind: Kind = "class"

    @property
    def qualified_names(self) -> tuple[str, ...]:
        """Of its classes, among those of other targets."""
        if self.kind == "label":
            return f"not {self.name}", self.name
        return tuple(f"{self.name}_{name}" for name in self.class_names)

    @property
    def description(self) -> dict[str, Any]:
        return {"name": self.name, "class_names": self.class_names, "kind": self.kind}

    @property
    def shown(self) -> slice:
        """The classes whose probabilities are given beside other targets'."""
        return slice(int(self.kind == "label"), None)


def columns(targets: Sequence[Target]) -> list[slice]:
    """Each target's part of the logits."""
    ends = [0, *itertools.accumulate(len(target.class_names) for target in targets)]
    return list(itertools.starmap(slice, itertools.pairwise(ends)))


def one_hot(targets: Sequence[Target], table: Any) -> Any:
    """Like the logits, in NumPy or JAX. A target that is unknown has only zeros."""
    parts = [
        table[:, at, None] == np.arange(len(t.class_names))[None] for at, t in enumerate(targets)
    ]
    return namespace(table).hstack(parts).astype(np.float32)


def names_in(field: str | None) -> list[str]:
    return [name.strip() for name in (field or "").split(",") if name.strip()]


def read_targets(
    cells: Mapping[str, Sequence[str | None]], ordered: Sequence[str]
) -> tuple[tuple[Target, ...], np.ndarray]:
    """From each target's column of text: the targets, and their labels (examples, targets)."""
    if len(cells) > MOST_TARGETS:
        raise UserError(f"The data has {len(cells):,} targets, over the limit of {MOST_TARGETS}.")
    if ordered and "" in cells:  # A lone class takes its name from data.ordered.
        cells = {ordered[0]: cells[""]}
    spelt = {name.casefold(): name for name in cells}
    for name in ordered:
        if name.casefold() not in spelt:
            raise unknown_name("target in data.ordered", name, cells)
    targets = []
    table = []
    for name, column in cells.items():
        values = {cell for cell in column if cell is not None}
        if name.casefold() in map(str.casefold, ordered):
            target = grades(name, values)
        elif name and all(value.lower() in MARKS for value in values):
            target = Target(name, NO_YES, "label")
            column = [cell and NO_YES[MARKS[cell.lower()]] for cell in column]
        else:
            target = Target(name, class_order(values))
        targets.append(target)
        table.append(numbered(column, target.class_names))
    counts = collections.Counter(qualified_names(targets))
    twice = sorted(name for name in counts if counts[name] > 1)
    if twice:
        raise UserError(f"Two targets would both give {abbreviated(twice, 3)}. Rename one.")
    return tuple(targets), np.array(table).T


def grades(name: str, values: Collection[str]) -> Target:
    """In the order of the numbers that they start with."""
    numbers = {value: n for value in values if (n := grade_number(value)) is not None}
    if len(set(numbers.values())) < len(values):
        raise UserError(
            f"The order of {abbreviated(map(repr, sorted(values)), 5)} in {name} is not known. "
            "Start each grade with a number of its own, as in '1 mild' and '2 severe'."
        )
    if len(values) > _MOST_GRADES:
        raise UserError(f"{name} has {len(values):,} grades, over the limit of {_MOST_GRADES}.")
    return Target(name, tuple(sorted(values, key=numbers.__getitem__)), "grade")


def grade_number(name: str) -> float | None:
    match = re.match(r"-?[0-9]+([.,][0-9]+)?", name)
    return float(match[0].replace(",", ".")) if match else None


def qualified_names(targets: Sequence[Target]) -> tuple[str, ...]:
    """Of all the logits. Rules name classes by these."""
    if len(targets) == 1:
        return targets[0].class_names
    return tuple(name for target in targets for name in target.qualified_names)


def described(targets: Sequence[Target], labels: Sequence[int]) -> str:
    """One example's labels, without those that are no or unknown."""
    if len(targets) == 1:
        return targets[0].class_names[labels[0]]
    pairs = zip(targets, labels, strict=True)
    return (
        ", ".join(s.qualified_names[at] for s, at in pairs if at >= (s.kind == "label")) or "none"
    )


def strata(targets: Sequence[Target], table: np.ndarray) -> tuple[tuple[str, ...], np.ndarray]:
    """Each example's rarest class of any target, with their names. Splits balance these."""
    if len(targets) == 1:
        return targets[0].class_names, table[:, 0]
    marks = one_hot(targets, table)
    rarest = np.where(marks > 0, marks.sum(axis=0), np.inf).argmin(axis=1)
    used, numbers = np.unique(rarest, return_inverse=True)
    return tuple(qualified_names(targets)[column] for column in used), numbers.astype(np.int32)


def checked_outline(target: Target, trained: np.ndarray, every: np.ndarray) -> str:
    """What was read of a target, from its labels. Slips are refused or pointed out."""
    names = np.array(target.class_names, object)
    learnt = np.bincount(trained[trained != UNKNOWN], minlength=len(names))
    counts = np.bincount(every[every != UNKNOWN], minlength=len(names))
    if np.count_nonzero(learnt) < 2 and not (target.kind == "label" and counts.all()):
        raise UserError(
            f"All training images that have a value of {target.name} have the same. An empty cell "
            "is unknown, so write 0 for no. Or name the other targets in data.label_column."
            if target.name
            else f"Training needs at least two classes, but has {np.count_nonzero(learnt)}: "
            f"{abbreviated(names[learnt > 0])}. A folder must hold one folder for each class."
        )
    note_spellings(names[learnt > 0], "classes")
    spelt = {_look(name): name for name in names[learnt > 0][::-1]}
    for name in names[learnt == 0]:
        if _look(name) in spelt:
            raise UserError(
                f"The class {name!r} has no training images, but {spelt[_look(name)]!r} has. "
                "Spell it the same way in every split."
            )
    if target.name:
        names = np.array(target.qualified_names, object)
    untrained = [*names[(learnt == 0) & (counts > 0)]]
    if untrained:
        terminal.say(
            f"Note: no training images of {abbreviated(untrained)}; they cannot be learnt."
        )
    lonely = [*names[learnt == 1]]
    if lonely:
        terminal.say(f"Note: just one training image of {abbreviated(lonely)}.")
    listed = [f"{name} ({n:,})" for name, n in zip(target.class_names, counts, strict=True) if n]
    unknown = np.sum(every == UNKNOWN)
    title = f"Target {target.name}" if target.name else f"Classes ({len(listed)})"
    return f"{title}: {abbreviated(listed)}" + (f"; unknown for {unknown:,}" if unknown else "")


def rule_names(targets: Sequence[Target]) -> list[tuple[str, ...]]:
    """How a rule names each target's classes."""
    return [qualified_names(targets)[place] for place in columns(targets)]
