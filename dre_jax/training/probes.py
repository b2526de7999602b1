"""Linear probes: logistic regressions on a pretrained network's features."""

from typing import NamedTuple

import numpy as np
import scipy

from dre_jax.pooling import log_softmax

INVERSE_PENALTY = 30.0  # For centred features whose mean square length is 1.
_MOST_STEPS = 100
_FAINT = 1e-3
_OWN_SHARE = 0.5  # Of a grade's own direction, beside the shared one.


class Probe(NamedTuple):
    kernel: np.ndarray
    bias: np.ndarray

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return features @ self.kernel + self.bias


def linear_probe(
    features: np.ndarray,
    labels: np.ndarray,
    classes: int,
    inverse_penalty: float = INVERSE_PENALTY,
    weights: np.ndarray | None = None,
    offsets: np.ndarray | None = None,
    ordered: bool = False,
) -> Probe:
    """``offsets`` (examples, classes) are added to the logits while it is fitted, and not after.

    ``ordered`` classes mostly share one direction, along which they rise.
    """
    mean = features.mean(axis=0)
    scale = np.sqrt(features.var(axis=0).sum()) or 1.0
    # One faint example of each class at the centre, so that none is missing.
    inputs = np.pad((features - mean) / scale, ((0, classes), (0, 0))).astype(np.float32)
    labels, rows = np.r_[labels, :classes], np.arange(len(inputs))
    weights = np.r_[np.ones(len(features)) if weights is None else weights, [_FAINT] * classes]
    shifts = 0 if offsets is None else np.pad(offsets, ((0, classes), (0, 0)))
    # Two classes are penalised by the difference of their logits, as in scikit-learn.
    penalty = (2 if classes == 2 else 1) / inverse_penalty
    ramp = np.arange(classes) - (classes - 1) / 2
    rising = scipy.sparse.eye_array(classes) * (_OWN_SHARE if ordered else 1)
    mixing = rising + np.outer(ramp, ramp) / np.linalg.norm(ramp) if ordered else rising

    def loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        kernel, bias = values[classes:].reshape(-1, classes), values[:classes]
        log_probs = log_softmax(inputs @ (kernel @ mixing).astype(np.float32) + bias + shifts)
        errors = np.exp(log_probs)
        errors[rows, labels] -= 1
        errors *= weights[:, None]
        loss = penalty * np.square(kernel).sum() / 2 - weights @ log_probs[rows, labels]
        by_kernel = inputs.T @ errors.astype(np.float32) @ mixing + penalty * kernel
        return loss / len(rows), np.r_[errors.sum(axis=0), by_kernel.ravel()] / len(rows)

    start, options = np.zeros((1 + len(mean)) * classes), {"maxiter": _MOST_STEPS, "gtol": 1e-4}
    best = scipy.optimize.minimize(
        loss_and_gradient, start, jac=True, method="L-BFGS-B", options=options
    ).x
    kernel = best[classes:].reshape(-1, classes) @ mixing / scale
    return Probe(kernel, best[:classes] - mean @ kernel)
