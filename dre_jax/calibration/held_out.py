"""What is known of a batch of inputs, and the one type of held-out data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dre_jax.metrics.sampling import independent_count


@dataclass(frozen=True, eq=False)
class Answers:
    """Each stage of a decision fills in its part. The arrays are NumPy's, or traced by JAX."""

    logits: Any  # (members, examples, classes). All others start with the axis of examples.
    signals: Any = None  # What the detector reads of the members' features.
    unknown_score: Any = None
    unknown: Any = None
    log_probs: Any = None  # Pooled and calibrated.
    sets: Any = None
    unsure: Any = None

    @classmethod
    def joined(cls, batches: Sequence["Answers"]) -> "Answers":
        def column(name: str) -> np.ndarray:
            return np.concatenate([getattr(b, name) for b in batches], axis=int(name == "logits"))

        return Answers(**{name: column(name) for name in batches[0]._arrays()})

    @property
    def probs(self) -> np.ndarray:
        return np.exp(self.log_probs)

    def take(self, rows: np.ndarray | slice) -> Self:
        taken = {name: array[rows] for name, array in self._arrays().items() if name != "logits"}
        return replace(self, logits=self.logits[:, rows], **taken)

    def _arrays(self) -> dict[str, Any]:
        return {name: each for name, each in vars(self).items() if isinstance(each, np.ndarray)}


@dataclass(frozen=True, eq=False, kw_only=True)
class HeldOut(Answers):
    """Labelled examples, each with the logits of members that never saw it."""

    labels: np.ndarray
    groups: np.ndarray | None = None  # Equal for the examples of one subject, and for copies.
    slices: np.ndarray | None = None  # Each one's part of the population, by name.
    # Set out of fold, where an example has the logits of only one of so many members.
    ensemble_size: int | None = None
    damaged: "HeldOut | None" = None  # Some of the examples once more, under corruptions.

    @property
    def members(self) -> int:
        return self.ensemble_size or len(self.logits)

    @property
    def out_of_fold(self) -> bool:
        return self.ensemble_size is not None

    @property
    def independent_examples(self) -> int:
        return len(self.labels) if self.groups is None else independent_count(self.groups)

    @property
    def member_logits(self) -> np.ndarray:
        """For every member. Out of fold, the one that left an example out stands in for all."""
        return np.broadcast_to(self.logits, (self.members, *self.logits.shape[1:]))

    def of_members(self, slots: list[int] | np.ndarray | slice) -> "HeldOut":
        if self.out_of_fold:
            return replace(self, ensemble_size=len(np.arange(self.members)[slots]))
        return replace(self, logits=self.logits[slots])
