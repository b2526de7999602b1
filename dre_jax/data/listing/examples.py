"""The table of examples before their images are read."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dre_jax.data.targets import MOST_CLASSES

# Each target's value by its name, where None is unknown. A lone class has the name "".
Labels = Mapping[str, str | None]


class Example(NamedTuple):
    path: str  # A plain string takes a fraction of a Path's memory.
    labels: Labels | None = None
    split: str = "train"
    subject: str | None = None
    slice: str | None = None
    weight: float | None = None
    is_picked: bool = False

    @property
    def label(self) -> str | None:
        return (self.labels or {}).get("")


class Listing(NamedTuple):
    examples: list[Example]
    description: str = ""
    notes: Sequence[str] = ()
    are_tags: bool = False  # Then an example lists only the targets that are yes.
    is_guess: bool = False  # Whether a table of labels would be the better source.
    is_table: bool = False

    def classes(self, split: str | None = None) -> set[str]:
        return {e.label for e in self.examples if e.label and split in (None, e.split)}


@functools.lru_cache(MOST_CLASSES)
def of_class(name: str | None) -> Labels | None:
    return {"": name} if name else None
