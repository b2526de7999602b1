"""Where the heads over a pretrained network start: at a linear probe of each member's examples."""

import math
import warnings

import jax
import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from dre_jax import terminal
from dre_jax.calibration.unknown import Clusters
from dre_jax.core.algorithm import State
from dre_jax.data.dataset import Split, TrainingData
from dre_jax.models.network import Network
from dre_jax.models.pretrained.family import HEAD

_MOST_EXAMPLES = 10_000
_INVERSE_PENALTY = 30.0  # For centred features whose mean square length is 1.
_MOST_AUDITED = 20_000
_AUDIT_INVERSE_PENALTY = 3.0  # A probe that fits the labels closely learns the wrong ones too.


def with_probes(state: State, network: Network, data: TrainingData, split: Split) -> State:
    """``split`` is the training split as the members read it, with its weights."""
    is_alone = all(path.startswith(HEAD) for path in state.members.trained)
    rows = np.arange(0, len(split), 1 if is_alone else math.ceil(len(split) / _MOST_EXAMPLES))
    sample = split.take(rows)
    features = pretrained_features(network, sample)
    heads = []
    for slot in range(len(state.members.id)):
        if slot == 0 or data.folds is not None:
            is_own = np.isin(rows, data.rows_of(slot))
            head = linear_probe(features[is_own], sample.take(is_own), network.classes)
        heads.append(head)
    kernels, biases = (np.array(part, np.float32) for part in zip(*heads, strict=True))
    trained = state.members.trained | {f"{HEAD}/kernel": kernels, f"{HEAD}/bias": biases}
    return state._replace(members=state.members._replace(trained=trained))  # type: ignore[arg-type]


def linear_probe(
    features: np.ndarray, split: Split, classes: int, inverse_penalty: float = _INVERSE_PENALTY
) -> tuple[np.ndarray, np.ndarray]:
    """The kernel and bias of a logistic regression."""
    mean = features.mean(axis=0)
    scale = np.sqrt(features.var(axis=0).sum()) or 1.0
    # One faint example of each class at the centre, so that none is missing.
    inputs = np.vstack([(features - mean) / scale, np.zeros((classes, len(mean)), np.float32)])
    weights = np.ones(len(split)) if split.weights is None else split.weights
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        fitted = LogisticRegression(C=inverse_penalty).fit(
            inputs, np.r_[split.labels, :classes], np.r_[weights, np.full(classes, 1e-3)]
        )
    # For two classes there is one column, the difference of their logits.
    spread = np.array([[-0.5, 0.5]]) if classes == 2 else np.eye(classes)
    kernel = fitted.coef_.T @ spread / scale
    return kernel, fitted.intercept_ @ spread - mean @ kernel


def pretrained_features(network: Network, split: Split) -> np.ndarray:
    if len(split.image_shape) == 1:
        return split.images().astype(np.float32)

    top, blocks, done = jax.device_put([network.pretrained]), [], 0
    with terminal.progress("Features", len(split)) as advance:
        for block in split.blocks(network.batch_size):
            blocks.append(network.member_outputs(top, block).features[0])
            advance(done := done + len(block))
    return np.concatenate(blocks)


def fold_probes(
    features: np.ndarray, split: Split, folds: np.ndarray, classes: int
) -> tuple[list[Clusters], np.ndarray]:
    """For an audit: each fold's clusters, and logits from probes that left each fold out."""
    clusters, logits = [], np.zeros((len(split), classes))
    for fold in range(folds.max() + 1):
        rows = np.flatnonzero(folds != fold)
        learnt = split.with_store(features).take(rows[:: math.ceil(len(rows) / _MOST_AUDITED)])
        kernel, bias = linear_probe(learnt.images(), learnt, classes, _AUDIT_INVERSE_PENALTY)
        logits[folds == fold] = features[folds == fold] @ kernel + bias
        clusters.append(Clusters.fit(learnt.images(), learnt.labels, classes))
    return clusters, logits
