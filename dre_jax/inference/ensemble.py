"""A trained ensemble."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from dre_jax.calibration import Calibrator, fit_calibrator, fit_conformal, load_calibrator
from dre_jax.calibration.abstention import Abstention
from dre_jax.data.dataset import Split
from dre_jax.data.files.images import conform_batch
from dre_jax.data.files.inputs import NamedBatch, named_batches
from dre_jax.data.labels import numbered
from dre_jax.errors import UserError, unknown_name
from dre_jax.files import PathLike, check_output, texts
from dre_jax.inference.engines import Engine, make_engine
from dre_jax.inference.importing import imported_model
from dre_jax.inference.model_file import RUN_MODEL_NAME, Model, is_model_file, save_model
from dre_jax.metrics.diversity import example_disagreement
from dre_jax.models.adapters import OwnModule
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
class Ensemble(Model):
    """What `fit` and `load` return. It never changes: methods that would, return a new one.

    Its methods take uint8 images (N, H, W, C), or paths of image files, folders and .npy files.
    Images of another size or mode are changed as the training images were.
    """

    results: dict[str, Any] | None = None  # As in results.json. A bare model file has none.
    engine: str = "auto"

    @classmethod
    def from_members(
        cls,
        module: OwnModule,
        params: Any,
        *,
        class_names: Sequence[Any],
        image_shape: Sequence[int],
        mean: float | Sequence[float] = 0.0,
        std: float | Sequence[float] = 1.0,
    ) -> "Ensemble":
        """An uncalibrated ensemble of image classifiers that you trained, pooled by mean logit.

        Args:
            module: A Linen module as `fit` takes it, or `as_module` of any other model.
            params: What `masked_ensemble`'s ``params`` gives: the module's parameters with a
                leading member axis. With BatchNorm, ``{"params": ..., "batch_stats": ...}``.
            class_names: One for each logit.
            image_shape: (height, width, channels).
            mean: With ``std``: the module reads ``(pixels / 255 - mean) / std``.
            std: One value, or one for each channel.
        """
        return cls(**vars(imported_model(module, params, class_names, image_shape, mean, std)))

    def calibrate(
        self, images: Any, labels: Any, *, coverage: float = 0.9, **recipe: str
    ) -> "Ensemble":
        """With the calibrator, the prediction sets and the unsure flag fitted on held-out images.

        Args:
            images: That no member was trained on.
            labels: Their classes, as names or as places in ``class_names``.
            coverage: Of the prediction sets.
            **recipe: As in `calibration.fit_calibrator`. The default is the ensemble's own pooling,
                and then ``shrunk_ts``.
        """
        labels = np.asarray(labels)
        if labels.dtype.kind in "USO":
            if unknown := sorted(set(texts(labels)) - set(self.class_names)):
                raise unknown_name("class", unknown[0], self.class_names)
            labels = numbered(texts(labels), self.class_names)
        logits = self.member_logits(images)
        recipe = {"pooling": self.calibrator.recipe.pooling, "calibrator": "shrunk_ts"} | recipe
        calibrator = fit_calibrator(logits, labels, **recipe)
        return replace(
            self.with_calibrator(calibrator),
            conformal=fit_conformal(logits, labels, coverage=coverage, seed=0, **recipe),
            abstention=Abstention.fit(calibrator.predict_proba(logits), labels),
        )

    def with_calibrator(self, calibrator: Calibrator | PathLike) -> "Ensemble":
        """With a `Calibrator`, or the one that ``dre-jax calibrate`` wrote to a file or folder.

        The results and the unsure flag described the old one, and are dropped.
        """
        if not isinstance(calibrator, Calibrator):
            calibrator = load_calibrator(calibrator)
        if (calibrator.members, calibrator.classes) != (len(self.members), len(self.class_names)):
            raise UserError(
                f"The calibrator was fitted on {calibrator.members} members and "
                f"{calibrator.classes} classes, but this is an {self!r}."
            )
        return replace(self, calibrator=calibrator, abstention=None, results=None)

    def save(self, path: PathLike) -> None:
        """Write a model file for `load`. It replaces only a model file that is not a run's own."""
        path = Path(path).expanduser()
        if path.name == RUN_MODEL_NAME and path.with_name("config.json").exists():
            raise UserError(f"{path} belongs to a run, whose results describe it. Name another.")
        check_output(path, is_replaceable=path.is_file() and is_model_file(path))
        save_model(self, path)

    def features(self, images: Any) -> np.ndarray:
        """What each member's last dense layer reads, side by side: shape (N, width)."""
        members = jax.device_put(list(self.members))
        blocks = [
            np.hstack([*self.network.member_features(members, batch)])
            for _, batch in self._batches(images)
        ]
        if not blocks:
            raise UserError("There are no images to describe.")
        return np.vstack(blocks)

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
                    "The unsure flag is fixed on validation data, and this model's calibrator saw "
                    "none. Train with data.val_size, or use ensemble.calibrate(images, labels)."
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
        blocks, done, form = [], 0, self.network.preprocess
        for block in split.blocks(self.network.batch_size):
            # A split may hold a trunk's outputs already.
            is_pixels = block.dtype == np.uint8
            batch = conform_batch(block, form.image_shape, form.resample) if is_pixels else block
            blocks.append(self._engine.logits(batch))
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
        batches = self._batches(images, skip_unreadable)
        return ((names, self._engine.logits(batch)) for names, batch in batches)

    def _batches(self, images: Any, skip_unreadable: bool = False) -> Iterator[NamedBatch]:
        network = self.network
        return named_batches(images, network.preprocess, network.batch_size, skip_unreadable)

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
