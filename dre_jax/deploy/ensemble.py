"""A trained ensemble."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from dre_jax.calibration import Calibrator, ConformalSets
from dre_jax.data.dataset import Split
from dre_jax.data.images import as_batch, conform_batch
from dre_jax.models.backbones import Backbone
from dre_jax.models.network import Network, Variables


@dataclass(frozen=True, eq=False, repr=False)
class Ensemble:
    """What `fit` and `load` return."""

    network: Network
    backbone: Backbone | None  # None for a user's own module.
    members: Sequence[Variables]
    class_names: tuple[str, ...]
    calibrator: Calibrator
    conformal: ConformalSets | None = None
    results: dict[str, Any] | None = None  # As in results.json. A bare model file has none.

    def predict_proba(self, images: Any) -> np.ndarray:
        """Pooled, calibrated probabilities (N, classes) of uint8 images (N, H, W, C).

        Images of another size or channel count are changed as the training images were.
        """
        logits = self.member_logits(images)
        if logits.shape[1] == 0:
            return logits[0]
        return self.calibrator.predict_proba(logits).astype(np.float32)

    def member_logits(self, images: Any) -> np.ndarray:
        """Each member's uncalibrated logits, shape (members, N, classes)."""
        batch = as_batch(images, "images")
        if len(batch) == 0:
            return np.empty((len(self.members), 0, len(self.class_names)), np.float32)
        return self.split_logits(Split.of(batch, np.zeros(len(batch))))

    def split_logits(
        self, split: Split, advance: Callable[[float], None] = lambda done: None
    ) -> np.ndarray:
        blocks, done = [], 0
        for block in split.blocks(self.network.batch_size):
            blocks.append(self._logits(conform_batch(block, self.network.preprocess.image_shape)))
            done += len(block)
            advance(done)
        return np.concatenate(blocks, axis=1)

    def __repr__(self) -> str:
        name = self.backbone.name if self.backbone else type(self.network.module).__name__
        return (
            f"Ensemble({len(self.members)} x {name}, {len(self.class_names)} classes, images "
            f"{self.network.preprocess.image_shape}, {self.calibrator.recipe.name})"
        )

    @functools.cached_property
    def _logits(self) -> Callable[[np.ndarray], np.ndarray]:
        return functools.partial(self.network.member_logits, jax.device_put(list(self.members)))
