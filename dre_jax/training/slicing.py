"""Training over slices: which they are, and what the step makes of them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from dre_jax.config.schema import MethodConfig
from dre_jax.core.masking import Units, equal_slices, sized_slices
from dre_jax.data.dataset import Split, TrainingData
from dre_jax.data.slices import Slicing, nearest, telling_clusters
from dre_jax.pooling import log_softmax, softmax
from dre_jax.training.probes import Probe
from dre_jax.training.step import Batch

_PENALTY, _RIDGE, _SCALES = 0.3, 0.3, (0.05, 3.0)


class Slices(NamedTuple):
    train: Slicing
    val: Slicing | None

    @classmethod
    def of(
        cls, data: TrainingData, method: MethodConfig, views: Callable[[str], Sequence[np.ndarray]]
    ) -> "Slices":
        """``views`` gives what a split's examples may be clustered by, from its name."""
        splits: dict[str, Split] = {n: s for n, s in data.splits().items() if n != "test"}
        if method.robust_over == "clusters":
            view, centres = telling_clusters(views("train"), data.train.labels)
            slices = [nearest(views(name)[view], centres) for name in splits]
        else:
            slices = [split.examples["slice"].astype(str) for split in splits.values()]
        names, numbers = np.unique(np.concatenate(slices), return_inverse=True)
        own, held = np.split(numbers, [len(data.train)])
        train = Slicing.of(own, data.train.labels, len(data.class_names), len(names))
        train = train._replace(shifts_logits=method.balance == "offsets")
        return cls(train, train._replace(slices=held, labels=data.val.labels) if data.val else None)

    def held_out(self, folds: np.ndarray | None) -> Slicing:
        """Of the calibration examples."""
        return self.val or self.train.take(np.asarray(folds) >= 0)

    @property
    def units(self) -> Units:
        """With offsets the cells are balanced already, and only λ may weigh them otherwise."""
        cells, count = self.train.cells, self.train.counts.size
        over = sized_slices if self.train.shifts_logits else equal_slices
        return over(lambda batch: jnp.asarray(cells)[batch.rows], count)

    def offsets(self, batch: Batch) -> Array:
        slices = jnp.asarray(self.train.slices)[batch.rows]
        return jnp.asarray(self.train.offsets, jnp.float32)[slices]


class Correction(NamedTuple):
    """Takes out of trained heads what they still make of the slice. It is linear, as they are."""

    scale: float
    added: Probe

    @classmethod
    def fit(cls, logits: np.ndarray, features: np.ndarray, slicing: Slicing) -> "Correction":
        """Calibrate held-out outputs with the slice known, then remove its class shares."""
        from sklearn.linear_model import Ridge

        shape, rows = slicing.counts.shape, np.arange(len(logits))
        known, centred = np.eye(shape[0])[slicing.slices], logits - logits.mean(axis=1)[:, None]

        def loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
            """Of the scale, and of what each slice adds beyond its offsets."""
            scale, extra = values[0], values[1:].reshape(shape)
            log_probs = log_softmax(scale * centred + known @ (slicing.offsets + extra))
            errors = np.exp(log_probs) - np.eye(shape[1])[slicing.labels]
            loss = _PENALTY * np.square(extra).sum() / 2 - log_probs[rows, slicing.labels].sum()
            by_extra = known.T @ errors + _PENALTY * extra
            return loss, np.r_[np.vdot(errors, centred), by_extra.ravel()]

        start, bounds = (
            np.r_[1, np.zeros(shape).ravel()],
            [_SCALES] + [(None, None)] * slicing.counts.size,
        )
        best = scipy.optimize.minimize(loss_and_gradient, start, jac=True, bounds=bounds).x
        # The slice is not given at prediction, so the features must tell it.
        teller = Ridge(_RIDGE * features.var(axis=0).sum()).fit(features, known)
        kernel, extra = teller.coef_.reshape(shape[0], -1).T, best[1:].reshape(shape)
        return cls(best[0], Probe(kernel @ extra, teller.intercept_ @ extra))

    def __call__(self, logits: np.ndarray, features: np.ndarray) -> np.ndarray:
        return self.scale * logits + self.added(features)

    def of_head(self, head: Probe) -> Probe:
        """A head may read more than the features, which then come first."""
        added = np.pad(self.added.kernel, ((0, len(head.kernel) - len(self.added.kernel)), (0, 0)))
        return Probe(self.scale * head.kernel + added, self.scale * head.bias + self.added.bias)


def worst_slice_error(logits: np.ndarray, slicing: Slicing) -> float:
    """The probability given to wrong classes, which on few examples is steadier than mistakes."""
    return slicing.worst(1 - softmax(logits)[np.arange(len(logits)), slicing.labels])
