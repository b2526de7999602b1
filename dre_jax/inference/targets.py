"""A model's targets: each has its part of the logits, and its decision."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dre_jax.calibration.decision import Decision
from dre_jax.calibration.held_out import Answers
from dre_jax.calibration.query import Query
from dre_jax.data.targets import Kind, Spec, qualified_names
from dre_jax.errors import UserError

PARTS = "targets"  # The folder of a run that has each target's own files.


class Target(NamedTuple):
    """One thing that a model says of an image."""

    class_names: tuple[str, ...]
    decision: Decision
    name: str = ""
    kind: Kind = "class"
    start: int = 0  # Its first logit.

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + len(self.class_names))

    @property
    def spec(self) -> Spec:
        return Spec(self.name, self.class_names, self.kind)


def answers(
    targets: Sequence[Target], logits: np.ndarray, features: np.ndarray, asked: Sequence[Query]
) -> list[Answers]:
    """Each target's, from the members' outputs."""
    each: list[Answers] = []
    for target, query in itertools.zip_longest(targets, asked):
        own = target.decision.calibrator.checked(logits[..., target.columns])
        # The first target's signals serve all, since a shared detector reads no logits.
        seen = Answers(own, each[0].signals) if each else target.decision.observe(own, features)
        each.append(target.decision.apply(seen, query or Query()))
    return each


def queries(specs: Sequence[Spec], **asked: Any) -> list[Query]:
    """Each target's part of what is asked. With several, a class goes by its qualified name."""
    if len(specs) == 1:
        return [Query.of(specs[0].class_names, **asked)]
    whole = Query.of(qualified_names(specs), **asked)
    owners = [(at, label) for at, s in enumerate(specs) for label in range(len(s.class_names))]
    parts = [whole._replace(catch=[], costs=[]) for _ in specs]
    for catch in whole.catch:
        at, label = owners[catch.label]
        parts[at] = parts[at]._replace(catch=[*parts[at].catch, catch._replace(label=label)])
    for cost in whole.costs:
        (at, truth), (other, answer) = (owners[cost.truth], owners[cost.answer or 0])
        if cost.answer is not None and other != at:
            raise UserError("A mistake is a true class and another answer of the same target.")
        cost = cost._replace(truth=truth, answer=None if cost.answer is None else answer)
        parts[at] = parts[at]._replace(costs=[*parts[at].costs, cost])
    return parts


def rule_names(specs: Sequence[Spec]) -> list[tuple[str, ...]]:
    """How a rule names each target's classes."""
    return [spec.qualified_names if len(specs) > 1 else spec.class_names for spec in specs]
