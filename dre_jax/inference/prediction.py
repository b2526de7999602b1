"""A model's targets, each with its decision, and what `Ensemble.predict` gives for each."""

import csv
import io
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dre_jax.calibration.decision import Decision
from dre_jax.calibration.query import Query
from dre_jax.calibration.stage import Answers
from dre_jax.data.targets import Target, qualified_names
from dre_jax.errors import UserError
from dre_jax.metrics.scores import example_disagreement
from dre_jax.pooling import softmax

PARTS = "targets"  # The folder of a run that has each target's own files.
NO_DETECTOR = (
    "This model holds no detector of unknown inputs: it is from an earlier release, or was never "
    "calibrated. Train it again, or fit one with ensemble.calibrate(images, labels)."
)
_DETECTED = ("unknown", "unknown_score")
_EXTRAS = (*_DETECTED, "flagged", "likeliest")


@dataclass(frozen=True, kw_only=True)
class FittedTarget(Target):
    """With its part of the logits, and how those become answers."""

    decision: Decision
    start: int = 0  # Its first logit.

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + len(self.class_names))


def each_answers(
    targets: Sequence[FittedTarget],
    logits: np.ndarray,
    features: np.ndarray,
    asked: Sequence[Query],
    looks: np.ndarray | None = None,
) -> list[Answers]:
    """Each target's, from the members' outputs and the images' appearance."""
    each: list[Answers] = []
    for target, query in itertools.zip_longest(targets, asked):
        own = target.decision.calibrator.checked(logits[..., target.columns])
        # The first target's signals serve all, since a shared detector reads no logits.
        seen = Answers(own, each[0].signals) if each else target.decision.observe(own, features)
        each.append(target.decision.apply(replace(seen, appearance=looks), query or Query()))
    return each


def queries(targets: Sequence[Target], **asked: Any) -> list[Query]:
    """Each target's part of what is asked. With several, a class goes by its qualified name."""
    whole = Query.of(qualified_names(targets), **asked)
    owners = [(at, label) for at, s in enumerate(targets) for label in range(len(s.class_names))]
    parts = [whole._replace(catch=[], costs=[]) for _ in targets]
    for catch in whole.catch:
        at, label = owners[catch.label]
        parts[at] = parts[at]._replace(catch=[*parts[at].catch, catch._replace(label=label)])
    for cost in whole.costs:
        at, truth = owners[cost.truth]
        other, answer = owners[cost.answer or 0]
        if cost.answer is not None and other != at:
            raise UserError("A mistake is a true class and another answer of the same target.")
        cost = cost._replace(truth=truth, answer=None if cost.answer is None else answer)
        parts[at] = parts[at]._replace(costs=[*parts[at].costs, cost])
    return parts


class Columns(NamedTuple):
    input: np.ndarray  # The file's path, or the array's index in brackets.
    label: np.ndarray  # The class that the rule decides on: by default the most probable.
    confidence: np.ndarray
    probs: np.ndarray  # (N, classes)
    disagreement: np.ndarray  # The share of member pairs whose labels differ; NaN for one member.
    sets: np.ndarray | None  # Booleans (N, classes). None if the run had no validation split.
    unsure: np.ndarray | None  # None unless a risk or coverage was given.


class Prediction(Columns):
    """Arrays with one row an input. As a tuple it has the seven that programs unpack."""

    _extras: Mapping[str, np.ndarray] = {}
    _classes: Sequence[str] = ()

    def __new__(cls, *columns: Any, classes: Sequence[str] = (), **named: Any) -> "Prediction":
        extras = {name: named.pop(name, None) for name in _EXTRAS}
        made = super().__new__(cls, *columns, **named)
        made._extras = {name: column for name, column in extras.items() if column is not None}
        made._classes = classes
        return made

    @classmethod
    def of(
        cls, inputs: Sequence[Any], answers: Answers, target: Target, query: Query
    ) -> "Prediction":
        probs = answers.probs
        names = np.array(target.class_names)
        said = probs.argmax(axis=-1) if answers.cheapest is None else answers.cheapest
        if query.catch:
            caught = np.array([each.label for each in query.catch])
            said = np.where(answers.flagged, caught[probs[:, caught].argmax(axis=1)], said)
        return cls(
            classes=target.class_names,
            input=np.array(inputs),
            label=names[said],
            confidence=probs[np.arange(len(said)), said].astype(np.float32),
            probs=probs.astype(np.float32),
            disagreement=example_disagreement(softmax(answers.logits)),
            likeliest=names[probs.argmax(axis=-1)] if query.catch or query.costs else None,
            **{name: getattr(answers, name) for name in ("sets", "unsure", "flagged", *_DETECTED)},
        )

    @classmethod
    def joined(cls, batches: Sequence["Prediction"]) -> "Prediction":
        columns = {name: [getattr(b, name) for b in batches] for name in batches[0]._asdict()}
        joined = {n: None if c[0] is None else np.concatenate(c) for n, c in columns.items()}
        return batches[0]._replace(**joined)

    @property
    def unknown(self) -> np.ndarray:
        """True for inputs unlike the training images."""
        return self._detection("unknown")

    @property
    def unknown_score(self) -> np.ndarray:
        """About 0 for a usual image of the known classes, and higher for a stranger one."""
        return self._detection("unknown_score")

    @property
    def flagged(self) -> np.ndarray | None:
        """True for inputs to look at, so as to catch a class. None unless that was asked."""
        return self._extras.get("flagged")

    @property
    def likeliest(self) -> np.ndarray:
        """The most probable class. With a catch or costs, the label may be another."""
        return self._extras.get("likeliest", self.label)

    @property
    def decision(self) -> np.ndarray:
        """The label; or "(unknown)" or "(unsure)", where a person should decide."""
        said = np.where(False if self.unsure is None else self.unsure, "(unsure)", self.label)
        return np.where(self._extras.get("unknown", False), "(unknown)", said)

    def columns(self) -> dict[str, np.ndarray]:
        """Those of one target that every table and answer has, the decision first."""
        named: Any = self._asdict() | {"decision": None if self.unsure is None else self.decision}
        order = ("decision", "label", "confidence", "flagged", "likeliest", "unsure")
        return {name: named[name] for name in order if named.get(name) is not None}

    def detected(self) -> dict[str, np.ndarray]:
        return {name: self._extras[name] for name in _DETECTED if name in self._extras}

    def to_frame(self) -> Any:
        """A pandas DataFrame with the columns of ``dre-jax predict --probs``."""
        import pandas

        return pandas.DataFrame(
            prediction_columns([self], [Target("", tuple(self._classes))], ["probs"])
        )

    def _asdict(self) -> dict[str, Any]:
        return {**super()._asdict(), **self._extras}

    def _replace(self, **changes: Any) -> "Prediction":
        return Prediction(**self._asdict() | changes, classes=self._classes)

    __replace__ = _replace

    def _detection(self, name: str) -> np.ndarray:
        if name not in self._extras:
            raise UserError(NO_DETECTOR)
        return self._extras[name]


def prediction_columns(
    batch: Sequence[Prediction], targets: Sequence[Target], extras: Collection[str]
) -> dict[str, np.ndarray]:
    """Of a table with a row an input. ``extras`` may name set, disagreement and probs."""
    is_alone = len(targets) == 1
    table = {"input": batch[0].input}
    probs: dict[str, np.ndarray] = {}
    for found, target in zip(batch, targets, strict=True):
        own = found.columns() | {
            "set": _sets(found, target) if "set" in extras else None,
            "disagreement": found.disagreement if "disagreement" in extras else None,
        }
        prefix = f"{target.name}_target" if target.name in ("input", *_DETECTED) else target.name
        for name, column in own.items():
            if column is not None:
                table[name if is_alone else prefix + f"_{name}" * (name != "label")] = column
        names = target.class_names if is_alone else target.qualified_names
        shown = list(zip(names, found.probs.T, strict=True))[
            slice(None) if is_alone else target.shown
        ]
        probs |= {f"p_{name}": column for name, column in shown if "probs" in extras}
    return table | batch[0].detected() | probs


def _sets(found: Any, target: Target) -> np.ndarray:
    """With bars between. A name that has one is quoted, as in a CSV."""
    cells = []
    for probs, is_in in zip(found.probs, found.sets, strict=True):
        order = np.argsort(-probs * (target.kind != "grade"), kind="stable")
        text = io.StringIO()
        csv.writer(text, delimiter="|").writerow(
            target.class_names[at] for at in order[is_in[order]]
        )
        cells.append(text.getvalue().removesuffix("\r\n"))
    return np.array(cells)
