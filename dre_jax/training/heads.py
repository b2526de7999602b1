"""Linear probes on a pretrained network's features, at which the members' heads start."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
import scipy

from dre_jax import terminal
from dre_jax.calibration.unknown import Clusters
from dre_jax.core.algorithm import State
from dre_jax.data.dataset import Split
from dre_jax.data.slices import Slicing
from dre_jax.data.targets import UNKNOWN, Target
from dre_jax.models.network import Network
from dre_jax.models.pretrained.family import HEAD
from dre_jax.pooling import log_softmax, softmax
from dre_jax.threads import side_by_side

INVERSE_PENALTY = 30.0  # For centred features whose mean square length is 1.
_VIEW_INVERSE_PENALTY = 100.0
_MOST_STEPS = 100
_FAINT = 1e-3
_OWN_SHARE = 0.5  # Of a grade's own direction, beside the shared one.
_MOST_AUDITED = 20_000
_AUDIT_INVERSE_PENALTY = 3.0  # A probe that fits the labels closely learns the wrong ones too.
_ROBUST_INVERSE_PENALTIES = (0.3, 1.0, 3.0, 10.0, 30.0, 100.0)
_MANY = 800  # On fewer examples, a head overfits the summaries of earlier blocks.
_LEAST_VARIANCE = 1e-5  # As a share of the mean square.
_CHOOSING_FOLDS = 5
# The worst slice is known only roughly, and a weaker penalty is better for all the others.
_TOLERANCE = 0.02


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
    labels = np.r_[labels, :classes]
    rows = np.arange(len(inputs))
    weights = np.r_[np.ones(len(features)) if weights is None else weights, [_FAINT] * classes]
    shifts = 0 if offsets is None else np.pad(offsets, ((0, classes), (0, 0)))
    # Two classes are penalised by the difference of their logits, as in scikit-learn.
    penalty = (2 if classes == 2 else 1) / inverse_penalty
    ramp = np.arange(classes) - (classes - 1) / 2
    rising = scipy.sparse.eye_array(classes) * (_OWN_SHARE if ordered else 1)
    mixing = rising + np.outer(ramp, ramp) / np.linalg.norm(ramp) if ordered else rising

    def loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        kernel = values[classes:].reshape(-1, classes)
        bias = values[:classes]
        log_probs = log_softmax(inputs @ (kernel @ mixing).astype(np.float32) + bias + shifts)
        errors = np.exp(log_probs)
        errors[rows, labels] -= 1
        errors *= weights[:, None]
        loss = penalty * np.square(kernel).sum() / 2 - weights @ log_probs[rows, labels]
        by_kernel = inputs.T @ errors.astype(np.float32) @ mixing + penalty * kernel
        return loss / len(rows), np.r_[errors.sum(axis=0), by_kernel.ravel()] / len(rows)

    start = np.zeros((1 + len(mean)) * classes)
    options = {"maxiter": _MOST_STEPS, "gtol": 1e-4}
    best = scipy.optimize.minimize(
        loss_and_gradient, start, jac=True, method="L-BFGS-B", options=options
    ).x
    kernel = best[classes:].reshape(-1, classes) @ mixing / scale
    return Probe(kernel, best[:classes] - mean @ kernel)


def member_probes(
    features: np.ndarray,
    parts: Sequence[int],
    split: Split,
    folds: np.ndarray | None,
    members: int,
    targets: Sequence[Target],
    slicings: Sequence[Slicing] | None,
) -> list[Probe]:
    """One for each member, with the targets' columns side by side."""
    by_target = []
    views = member_views(features, parts, members)
    for at, (target, labels) in enumerate(zip(targets, split.label_columns, strict=True)):
        rows = labels != UNKNOWN
        slicing = slicings[at].known if slicings else None
        own = replace(split, labels=labels).take(rows), None if folds is None else folds[rows]
        by_target.append(_target_probes(features[rows], views, *own, target, slicing))
    return [
        Probe(*map(np.hstack, zip(*each, strict=True))) for each in zip(*by_target, strict=True)
    ]


def member_views(features: np.ndarray, parts: Sequence[int], members: int) -> np.ndarray:
    """Each member's scale for each feature, which is 0 for those that it does not read.

    All read the first part. The later ones are dealt out among them, and a member's own each vary
    alike, and together as much as the first at most.
    """
    if not parts:
        return np.ones((members, features.shape[1]), np.float32)
    views = np.zeros((members, features.shape[1]), np.float32)
    hands = min(members, len(parts) - 1)
    hand_of_part = np.arange(len(parts) - 1) % hands
    share = min(1, len(features) / _MANY) / np.bincount(hand_of_part)
    for number, place in enumerate(np.split(np.arange(sum(parts)), np.cumsum(parts)[:-1])):
        variances = features[:, place].var(axis=0)
        # A part that hardly varies holds only rounding.
        if variances.sum() <= _LEAST_VARIANCE * np.square(features[:, place]).mean(axis=0).sum():
            continue
        # Half way to equal variances, or SigLIP's few large features would drown the rest.
        scales = (variances + variances.mean() / 10) ** -0.25
        scales /= np.sqrt(variances @ np.square(scales))
        hand = hand_of_part[number - 1]
        own = slice(hand, None, hands) if number else slice(None)
        views[own, place] = scales * np.sqrt(share[hand] if number else 1)
    return views


def _target_probes(
    features: np.ndarray,
    views: np.ndarray,
    split: Split,
    folds: np.ndarray | None,
    target: Target,
    slicing: Slicing | None,
) -> list[Probe]:
    """Over slices, the penalty is the one that serves the worst slice best out of fold."""
    classes = len(target.class_names)
    weights = np.ones(len(split)) if split.weights is None else split.weights
    offsets = slicing.offsets[slicing.slices] if slicing else None

    def fitted(slot: int, rows: np.ndarray, inverse_penalty: float) -> Probe:
        view = views[slot % len(views)]
        read = view > 0
        inputs = features[np.ix_(rows, read)] * view[read]
        own = weights[rows], None if offsets is None else offsets[rows], target.kind == "grade"
        probe = linear_probe(inputs, split.labels[rows], classes, inverse_penalty, *own)
        kernel = np.zeros((len(view), classes))
        kernel[read] = view[read, None] * probe.kernel
        return Probe(kernel, probe.bias)

    def worst_error(inverse_penalty: float) -> float:
        assert slicing is not None
        parts = np.arange(len(split)) % _CHOOSING_FOLDS if folds is None else folds
        logits = np.zeros((len(split), classes))
        held = np.unique(parts[parts >= 0])
        probes = side_by_side(lambda part: fitted(part, parts != part, inverse_penalty), held)
        for part, probe in zip(held, probes, strict=True):
            logits[parts == part] = probe(features[parts == part])
        return worst_slice_error(logits[parts >= 0], slicing.take(parts >= 0))

    best = INVERSE_PENALTY if (views == 1).all() else _VIEW_INVERSE_PENALTY
    if slicing:
        errors = {each: worst_error(each) for each in _ROBUST_INVERSE_PENALTIES}
        best = max(each for each in errors if errors[each] <= min(errors.values()) + _TOLERANCE)
    left_out = np.full(len(split), -1) if folds is None else folds
    return side_by_side(lambda slot: fitted(slot, left_out != slot, best), range(len(views)))


def with_heads(state: State, probes: Sequence[Probe]) -> State:
    kernels, biases = (np.array(part, np.float32) for part in zip(*probes, strict=True))
    trained = state.members.trained | {f"{HEAD}/kernel": kernels, f"{HEAD}/bias": biases}
    return state._replace(members=state.members._replace(trained=trained))  # type: ignore[arg-type]


def pretrained_features(network: Network, split: Split) -> np.ndarray:
    if len(split.image_shape) == 1:
        return split.images().astype(np.float32)

    top = jax.device_put([network.pretrained])
    blocks = (network.member_outputs(top, b).features[0] for b in split.blocks(network.batch_size))
    return np.concatenate([*terminal.tracked("Features", blocks, len(split), len)])


def fold_probes(
    features: np.ndarray, split: Split, folds: np.ndarray, classes: int
) -> tuple[list[Clusters], np.ndarray]:
    """For an audit: each fold's clusters, and logits from probes that left each fold out."""
    clusters = []
    logits = np.zeros((len(split), classes))
    for fold in range(folds.max() + 1):
        rows = np.flatnonzero(folds != fold)
        learnt = split.with_store(features).take(rows[:: math.ceil(len(rows) / _MOST_AUDITED)])
        points = learnt.images()
        labels = learnt.labels
        probe = linear_probe(points, labels, classes, _AUDIT_INVERSE_PENALTY, learnt.weights)
        logits[folds == fold] = probe(features[folds == fold])
        clusters.append(Clusters.fit(points, labels, classes))
    return clusters, logits


def worst_slice_error(logits: np.ndarray, slicing: Slicing) -> float:
    """The probability given to wrong classes, which on few examples is steadier than mistakes."""
    return slicing.worst(1 - softmax(logits)[np.arange(len(logits)), slicing.labels])
