"""A trained ensemble."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dre_jax.calibration import Calibrator, ConformalSets
from dre_jax.calibration.abstention import Abstention
from dre_jax.data.dataset import Split
from dre_jax.data.files.images import conform_batch
from dre_jax.data.files.inputs import named_batches
from dre_jax.errors import UserError
from dre_jax.inference.engines import Engine, make_engine
from dre_jax.metrics.diversity import example_disagreement
from dre_jax.models.backbones import Backbone
from dre_jax.models.network import Network, Variables
from dre_jax.pooling import softmax


class Prediction(NamedTuple):
    """Arrays with one row an input."""

    input: np.ndarray  # The file's path, or the array's index in brackets.
    label: np.ndarray  # The most probable class's name.
    confidence: np.ndarray
    probs: np.ndarray  # (N, classes)
    disagreement: np.ndarray  # The share of member pairs whose labels differ; NaN for one member.
    sets: np.ndarray | None  # Booleans (N, classes). None if the run had no validation split.
    unsure: np.ndarray | None  # None unless a risk or coverage was given.


@dataclass(frozen=True, eq=False, repr=False)
class Ensemble:
    """What `fit` and `load` return.

    Its methods take uint8 images (N, H, W, C), or paths of image files, folders and .npy files.
    Images of another size or mode are changed as the training images were.
    """

    network: Network
    backbone: Backbone | None  # None for a user's own module.
    members: Sequence[Variables]
    class_names: tuple[str, ...]
    calibrator: Calibrator
    conformal: ConformalSets | None = None
    abstention: Abstention | None = None
    results: dict[str, Any] | None = None  # As in results.json. A bare model file has none.
    engine: str = "auto"

    def predict_proba(self, images: Any) -> np.ndarray:
        """Pooled, calibrated probabilities, shape (N, classes)."""
        blocks = [self._probs(logits) for _, logits in self._named_logits(images)]
        return np.concatenate([np.empty((0, len(self.class_names)), np.float32), *blocks])

    def member_logits(self, images: Any) -> np.ndarray:
        """Each member's uncalibrated logits, shape (members, N, classes)."""
        none = np.empty((len(self.members), 0, len(self.class_names)), np.float32)
        return np.concatenate([none, *(each for _, each in self._named_logits(images))], axis=1)

    def predict(
        self,
        images: Any,
        *,
        risk: float | None = None,
        coverage: float | None = None,
        skip_unreadable: bool = False,
    ) -> Prediction:
        """Labels, confidences and everything else that is known about each input.

        Args:
            images: An array, a path or a list of paths.
            risk: Flag as unsure the inputs below the confidence at which the validation error
                rate of the rest was at most this.
            coverage: Or flag those below the confidence that this share of validation examples
                reached.
            skip_unreadable: Leave out unreadable files instead of stopping.
        """
        options = {"risk": risk, "coverage": coverage, "skip_unreadable": skip_unreadable}
        batches = list(self.predict_batches(images, **options))  # type: ignore[arg-type]
        if not batches:
            raise UserError("There are no images to predict on.")
        columns = zip(*batches, strict=True)
        return Prediction._make(None if c[0] is None else np.concatenate(c) for c in columns)

    def predict_batches(
        self,
        images: Any,
        *,
        risk: float | None = None,
        coverage: float | None = None,
        skip_unreadable: bool = False,
    ) -> Iterator[Prediction]:
        """`predict` a batch at a time, for more inputs than fit in memory."""
        least = None
        if risk is not None or coverage is not None:
            if self.abstention is None:
                raise UserError(
                    "The unsure flag is fixed on validation data, and this run had none."
                )
            least = self.abstention.least_confidence(risk, coverage)
        stream = self._named_logits(images, skip_unreadable)
        return (self._prediction(names, logits, least) for names, logits in stream)

    @property
    def engine_name(self) -> str:
        """The engine in use: ``xla`` or ``sparse``."""
        return self._engine.name

    def split_logits(
        self, split: Split, advance: Callable[[float], None] = lambda done: None
    ) -> np.ndarray:
        blocks, done, shape = [], 0, self.network.preprocess.image_shape
        for block in split.blocks(self.network.batch_size):
            blocks.append(self._engine.logits(conform_batch(block, shape)))
            done += len(block)
            advance(done)
        return np.concatenate(blocks, axis=1)

    def __repr__(self) -> str:
        name = self.backbone.name if self.backbone else type(self.network.module).__name__
        return (
            f"Ensemble({len(self.members)} x {name}, {len(self.class_names)} classes, images "
            f"{self.network.preprocess.image_shape}, {self.calibrator.recipe.name})"
        )

    def _named_logits(
        self, images: Any, skip_unreadable: bool = False
    ) -> Iterator[tuple[list[str], np.ndarray]]:
        shape, size = self.network.preprocess.image_shape, self.network.batch_size
        batches = named_batches(images, shape, size, skip_unreadable)
        return ((names, self._engine.logits(batch)) for names, batch in batches)

    def _probs(self, logits: np.ndarray) -> np.ndarray:
        return self.calibrator.predict_proba(logits).astype(np.float32)

    def _prediction(self, names: list[str], logits: np.ndarray, least: float | None) -> Prediction:
        probs = self.calibrator.predict_proba(logits)
        confidence = probs.max(axis=-1)
        return Prediction(
            input=np.array(names),
            label=np.array(self.class_names)[probs.argmax(axis=-1)],
            confidence=confidence.astype(np.float32),
            probs=probs.astype(np.float32),
            disagreement=example_disagreement(softmax(logits)),
            sets=self.conformal.predict_sets(logits) if self.conformal else None,
            unsure=None if least is None else confidence < least,
        )

    @functools.cached_property
    def _engine(self) -> Engine:
        return make_engine(self.engine, self.network, self.members)
