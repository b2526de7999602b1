"""What a model says of an image: a class, a yes or no, or an ordered grade, or several of these."""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from dre_jax import terminal
from dre_jax.data.labels import class_order
from dre_jax.errors import UserError, abbreviated, unknown_name

UNKNOWN = -1  # In place of a label.
MOST_TARGETS, _MOST_GRADES = 200, 50
NO_YES = ("no", "yes")
MARKS = {
    **dict.fromkeys(("0", "0.0", "false", "no"), False),
    **dict.fromkeys(("1", "1.0", "true", "yes"), True),
}
Kind: TypeAlias = Literal["class", "label", "grade"]


class Spec(NamedTuple):
    """One target."""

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
    def shown(self) -> slice:
        """The classes whose probabilities are given beside other targets'."""
        return slice(int(self.kind == "label"), None)


def columns(specs: Sequence[Spec]) -> list[slice]:
    """Each target's part of the logits."""
    ends = [0, *itertools.accumulate(len(spec.class_names) for spec in specs)]
    return list(itertools.starmap(slice, itertools.pairwise(ends)))


def one_hot(specs: Sequence[Spec], table: np.ndarray) -> np.ndarray:
    """Like the logits. A target that is unknown has only zeros."""
    parts = (table[:, [at]] == np.arange(len(s.class_names)) for at, s in enumerate(specs))
    return np.hstack(list(parts), dtype=np.float32)


def names_in(field: str | None) -> list[str]:
    return [name.strip() for name in (field or "").split(",") if name.strip()]


def read_targets(
    cells: Mapping[str, Sequence[str | None]], ordered: Collection[str]
) -> tuple[tuple[Spec, ...], np.ndarray]:
    """From each target's column of text: the targets, and their labels (examples, targets)."""
    if len(cells) > MOST_TARGETS:
        raise UserError(f"The data has {len(cells):,} targets, over the limit of {MOST_TARGETS}.")
    spelt = {name.casefold(): name for name in cells}
    for name in ordered:
        if name.casefold() not in spelt:
            raise unknown_name("target in data.ordered", name, cells)
    ordered = {spelt[name.casefold()] for name in ordered}
    specs, table = [], []
    for name, column in cells.items():
        values = {cell for cell in column if cell is not None}
        if name not in ordered and all(value.lower() in MARKS for value in values):
            spec, numbers = Spec(name, NO_YES, "label"), {v: MARKS[v.lower()] * 1 for v in values}
        else:
            spec = grades(name, values) if name in ordered else Spec(name, class_order(values))
            numbers = {value: at for at, value in enumerate(spec.class_names)}
        specs.append(spec)
        table.append([UNKNOWN if cell is None else numbers[cell] for cell in column])
    names = [name for spec in specs for name in spec.qualified_names]
    if twice := sorted({name for name in names if names.count(name) > 1}):
        raise UserError(f"Two targets would both give {abbreviated(twice, 3)}. Rename one.")
    return tuple(specs), np.array(table, np.int32).T


def grades(name: str, values: Collection[str]) -> Spec:
    """In the order of the numbers that they start with."""
    starts = {value: re.match(r"-?[0-9]+([.,][0-9]+)?", value) for value in values}
    numbers = {v: float(match[0].replace(",", ".")) for v, match in starts.items() if match}
    if len(set(numbers.values())) < len(values):
        raise UserError(
            f"The order of {abbreviated(map(repr, sorted(values)), 5)} in {name} is not known. "
            "Start each grade with a number of its own, as in '1 mild' and '2 severe'."
        )
    if len(values) > _MOST_GRADES:
        raise UserError(f"{name} has {len(values):,} grades, over the limit of {_MOST_GRADES}.")
    return Spec(name, tuple(sorted(values, key=numbers.__getitem__)), "grade")


def strata(specs: Sequence[Spec], table: np.ndarray) -> tuple[tuple[str, ...], np.ndarray]:
    """Each example's rarest class of any target. Splits and folds balance these."""
    marks = one_hot(specs, table)
    rarest = np.where(marks > 0, marks.sum(axis=0), np.inf).argmin(axis=1)
    names, (used, numbers) = qualified_names(specs), np.unique(rarest, return_inverse=True)
    return tuple(names[column] for column in used), numbers.astype(np.int32)


def qualified_names(specs: Sequence[Spec]) -> tuple[str, ...]:
    return tuple(name for spec in specs for name in spec.qualified_names)


def check_targets(specs: Sequence[Spec], trained: np.ndarray) -> None:
    """Say what the targets are, and refuse one that cannot be learnt."""

    def outlined(spec: Spec, labels: np.ndarray) -> str:
        if len(set(labels[labels != UNKNOWN])) < 2:
            raise UserError(
                f"All training images that have a value of {spec.name} have the same. Name the "
                "other targets in data.label_column."
            )
        kind = {
            "label": f"yes for {np.sum(labels == 1):,}",
            "grade": f"grades {spec.class_names[0]} to {spec.class_names[-1]}",
            "class": f"{len(spec.class_names):,} classes",
        }[spec.kind]
        unknown = np.sum(labels == UNKNOWN)
        return f"{spec.name} ({kind}{f'; unknown for {unknown:,}' if unknown else ''})"

    listed = [outlined(spec, labels) for spec, labels in zip(specs, trained.T, strict=True)]
    terminal.say(f"Targets of the {len(trained):,} training images: {abbreviated(listed, 20)}")


def described(specs: Sequence[Spec], labels: Sequence[int]) -> str:
    """One example's labels, without those that are no or unknown."""
    if len(specs) == 1:
        return specs[0].class_names[labels[0]]
    pairs = zip(specs, labels, strict=True)
    return (
        ", ".join(s.qualified_names[at] for s, at in pairs if at >= (s.kind == "label")) or "none"
    )
