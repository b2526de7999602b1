"""What `Ensemble.predict` gives."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dre_jax.calibration.held_out import Answers
from dre_jax.calibration.unknown import Detector
from dre_jax.errors import DreWarning, UserError
from dre_jax.metrics.diversity import example_disagreement
from dre_jax.pooling import softmax

NO_DETECTOR = (
    "This model holds no detector of unknown inputs: it is from an earlier release, or was never "
    "calibrated. Train it again, or fit one with ensemble.calibrate(images, labels)."
)
_FAR_MORE, _BY_CHANCE = 2, 1e-3
_EXTRAS = ("unknown", "unknown_score", "flagged")


class Columns(NamedTuple):
    input: np.ndarray  # The file's path, or the array's index in brackets.
    label: np.ndarray  # The name of the most probable class, or with costs the cheapest.
    confidence: np.ndarray
    probs: np.ndarray  # (N, classes)
    disagreement: np.ndarray  # The share of member pairs whose labels differ; NaN for one member.
    sets: np.ndarray | None  # Booleans (N, classes). None if the run had no validation split.
    unsure: np.ndarray | None  # None unless a risk or coverage was given.


class Prediction(Columns):
    """Arrays with one row an input. As a tuple it has the seven that programs unpack."""

    _extras: Mapping[str, np.ndarray] = {}

    def __new__(cls, *columns: Any, **named: Any) -> "Prediction":
        extras = {name: named.pop(name, None) for name in _EXTRAS}
        made = super().__new__(cls, *columns, **named)
        made._extras = {name: column for name, column in extras.items() if column is not None}
        return made

    @classmethod
    def of(cls, inputs: Sequence[str], answers: Answers, classes: Sequence[str]) -> "Prediction":
        probs = answers.probs
        said = probs.argmax(axis=-1) if answers.cheapest is None else answers.cheapest
        return cls(
            input=np.array(inputs),
            label=np.array(classes)[said],
            confidence=probs[np.arange(len(said)), said].astype(np.float32),
            probs=probs.astype(np.float32),
            disagreement=example_disagreement(softmax(answers.logits)),
            **{name: getattr(answers, name) for name in ("sets", "unsure", *_EXTRAS)},
        )

    @classmethod
    def joined(cls, batches: Sequence["Prediction"]) -> "Prediction":
        columns = {name: [getattr(b, name) for b in batches] for name in batches[0]._asdict()}
        return cls(**{n: None if c[0] is None else np.concatenate(c) for n, c in columns.items()})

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

    def _asdict(self) -> dict[str, Any]:
        return {**super()._asdict(), **self._extras}

    def _replace(self, **changes: Any) -> "Prediction":
        return Prediction(**self._asdict() | changes)

    __replace__ = _replace

    def _detection(self, name: str) -> np.ndarray:
        if name not in self._extras:
            raise UserError(NO_DETECTOR)
        return self._extras[name]


def watched(batches: Iterable[list[Prediction]], detector: Detector) -> Iterator[list[Prediction]]:
    """The batches, and after them a warning if far more inputs were unknown than expected."""
    inputs = unknown = 0
    for batch in batches:
        inputs, unknown = inputs + len(batch[0].input), unknown + int(batch[0].unknown.sum())
        yield batch
    if message := unknown_warning(unknown, inputs, detector):
        warnings.warn(message, DreWarning, stacklevel=2)


def unknown_warning(unknown: int, inputs: int, detector: Detector) -> str | None:
    if not _are_far_more(unknown, inputs, detector):
        return None
    return (
        f"{unknown:,} of {inputs:,} images ({unknown / inputs:.0%}) are unlike the training "
        f"images, where about {100 * detector.false_alarms:.2g}% is usual. Do not trust their "
        "confidence. If they are of the same classes in a new place, label a few dozen and run "
        "dre-jax calibrate MODEL --data PATH."
    )


def _are_far_more(unknown: int, inputs: int, detector: Detector) -> bool:
    if unknown <= max(1, _FAR_MORE * detector.false_alarms * inputs):
        return False
    from scipy.stats import betabinom

    # A threshold from few examples has an uncertain rate of its own.
    above, below = np.array([detector.false_alarms, 1 - detector.false_alarms]) * (
        detector.examples + 1
    )
    return bool(betabinom.sf(unknown - 1, inputs, above, below) < _BY_CHANCE)
