"""Training over slices: which they are, and what the step makes of them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from dre_jax.config.schema import MethodConfig
from dre_jax.core.masking import Units, sized_slices
from dre_jax.data.dataset import TrainingData
from dre_jax.data.slices import Slicing, nearest, telling_clusters
from dre_jax.data.targets import UNKNOWN
from dre_jax.pooling import log_softmax
from dre_jax.training.heads import Probe
from dre_jax.training.step import Batch

_PENALTY = 0.3
_RIDGE = 0.3
_SCALES = (0.05, 3.0)


class Slices(NamedTuple):
    train: list[Slicing]  # For each target.
    held_out: list[Slicing]  # Likewise, of the calibration examples.
    strata: Slicing  # Its cells are what λ weighs.

    @classmethod
    def of(
        cls, data: TrainingData, method: MethodConfig, views: Callable[[str], Sequence[np.ndarray]]
    ) -> "Slices":
        """``views`` gives what a split's examples may be clustered by, from its name."""
        splits = {name: split for name, split in data.splits().items() if name != "test"}
        if method.robust_over == "clusters":
            view, centres = telling_clusters(views("train"), data.train.labels)
            slices = [nearest(views(name)[view], centres) for name in splits]
        else:
            slices = [split.examples["slice"].astype(str) for split in splits.values()]
        names, numbers = np.unique(np.concatenate(slices), return_inverse=True)

        def slicing(labels: np.ndarray, classes: Sequence[str]) -> Slicing:
            return Slicing.of(numbers[: len(labels)], labels, len(classes), len(names))

        train = [*map(slicing, data.train.label_columns, (t.class_names for t in data.targets))]
        pairs = zip(train, data.calibration_split.label_columns, strict=True)
        held = [
            own._replace(slices=numbers[data.calibration_rows], labels=labels)
            for own, labels in pairs
        ]
        return cls(train, held, slicing(data.train.labels, data.class_names))

    @property
    def units(self) -> Units:
        """The offsets balance the cells already, and only λ may weigh them otherwise."""
        return sized_slices(
            lambda batch: jnp.asarray(self.strata.cells)[batch.rows], self.strata.counts.size
        )

    def offsets(self, batch: Batch) -> Array:
        table = np.hstack([each.offsets for each in self.train], dtype=np.float32)
        return jnp.asarray(table)[jnp.asarray(self.strata.slices)[batch.rows]]


class Correction(NamedTuple):
    """Takes out of trained heads what they still make of the slice. It is linear, as they are."""

    scale: np.ndarray  # Of each logit.
    added: Probe

    @classmethod
    def of_targets(
        cls, logits: np.ndarray, features: np.ndarray, slicings: Sequence[Slicing]
    ) -> "Correction":
        ends = np.cumsum([slicing.counts.shape[1] for slicing in slicings])
        parts = zip(np.hsplit(logits, ends[:-1]), slicings, strict=True)
        each = [
            cls.fit(own[s.labels != UNKNOWN], features[s.labels != UNKNOWN], s.known)
            for own, s in parts
        ]
        return jax.tree.map(lambda *arrays: np.hstack(arrays), *each)

    @classmethod
    def fit(cls, logits: np.ndarray, features: np.ndarray, slicing: Slicing) -> "Correction":
        """Calibrate held-out outputs with the slice known, then remove its class shares."""
        from sklearn.linear_model import Ridge

        shape = slicing.counts.shape
        rows = np.arange(len(logits))
        known = np.eye(shape[0])[slicing.slices]
        centred = logits - logits.mean(axis=1)[:, None]

        def loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
            """Of the scale, and of what each slice adds beyond its offsets."""
            scale = values[0]
            extra = values[1:].reshape(shape)
            log_probs = log_softmax(scale * centred + known @ (slicing.offsets + extra))
            errors = np.exp(log_probs) - np.eye(shape[1])[slicing.labels]
            loss = _PENALTY * np.square(extra).sum() / 2 - log_probs[rows, slicing.labels].sum()
            by_extra = known.T @ errors + _PENALTY * extra
            return loss, np.r_[np.vdot(errors, centred), by_extra.ravel()]

        start = np.r_[1, np.zeros(shape).ravel()]
        bounds = [_SCALES] + [(None, None)] * slicing.counts.size
        best = scipy.optimize.minimize(loss_and_gradient, start, jac=True, bounds=bounds).x
        # The slice is not given at prediction, so the features must tell it.
        teller = Ridge(_RIDGE * features.var(axis=0).sum()).fit(features, known)
        kernel = teller.coef_.reshape(shape[0], -1).T
        extra = best[1:].reshape(shape)
        return cls(np.full(shape[1], best[0]), Probe(kernel @ extra, teller.intercept_ @ extra))

    def __call__(self, logits: np.ndarray, features: np.ndarray) -> np.ndarray:
        return self.scale * logits + self.added(features)

    def of_head(self, head: Probe) -> Probe:
        """A head may read more than the features, which then come first."""
        added = np.pad(self.added.kernel, ((0, len(head.kernel) - len(self.added.kernel)), (0, 0)))
        return Probe(self.scale * head.kernel + added, self.scale * head.bias + self.added.bias)
