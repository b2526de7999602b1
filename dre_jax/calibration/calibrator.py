"""Pooling and calibration in the four orders of Rahaman and Thiery 2021."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from dre_jax.calibration.class_shares import assumed_shares, checked_shares, estimated_shares
from dre_jax.calibration.maps import MAPS, Map, fit_wrong_labels
from dre_jax.calibration.query import Query
from dre_jax.calibration.stage import AnyAnswers, HeldOut, Recipe, Settings
from dre_jax.calibration.temperature import (
    fit_temperature,
    floored,
    minimise_over_temperature,
    pool_temperature,
    prior_deviation,
    tail_depth,
)
from dre_jax.errors import DreWarning, UserError
from dre_jax.files import PathLike, read_versioned, write_versioned
from dre_jax.metrics.inputs import (
    AnyArray,
    as_array,
    as_rows,
    checked_labels,
    checked_logits,
    mistaken_probs,
    namespace,
    refuse_probs,
)
from dre_jax.metrics.sampling import counted_groups, numbered_groups
from dre_jax.pooling import log_softmax, pool_transformed

FORMAT_VERSION = 3
_TINY_SHARE = 1e-30


@dataclass(frozen=True)
class Calibrator:
    """A fitted way from members' logits to one probability vector. It is plain data."""

    pooling: str
    order: str
    calibrator: str
    members: int
    classes: int
    before: tuple[Map, ...] = ()  # One for each member, or none.
    after: Map = Map()
    wrong_share: float = 0.0  # Of the labels that it was fitted on, if clearly above 0.
    assumed_shares: list[float] | None = None  # Of the classes, as the members learnt them.
    shares: list[float] | None = None  # Stated in their place.
    depth: float | None = None  # The furthest that a member's logit counts below its top one.
    example_axes: int = 1

    @property
    def recipe(self) -> Recipe:
        return Recipe(self.pooling, self.order, self.calibrator)

    @classmethod
    def fit(cls, held: HeldOut, settings: Settings) -> "Calibrator":
        """The published method, then the share of wrong labels and the classes' shares."""
        if held.weights is not None:  # A repeated mistake would pass for many wrong labels.
            held = held.weighed()
            settings = settings._replace(wrong_labels="ignore")
        fitted = fit_recipe(settings.recipe, held)
        is_discounted = settings.wrong_labels == "discount"
        log_probs = fitted.log_probs(held.logits)
        is_wanted = settings.wrong_labels != "ignore" and settings.recipe.can_fit_wrong_labels
        if is_wanted and (noise := fit_wrong_labels(log_probs, held.labels, is_discounted)):
            further = noise.as_map(fitted.classes, is_discounted)
            after = further._replace(temperature=fitted.after.temperature * noise.temperature)
            fitted = replace(fitted, after=after, wrong_share=noise.share)
            log_probs = further(log_probs)
        return replace(
            fitted, assumed_shares=assumed_shares(np.exp(log_probs), held.labels).tolist()
        )

    def apply(self, answers: AnyAnswers, query: Query) -> AnyAnswers:
        unshifted = self.shares and replace(self, shares=None).log_probs(answers.logits)
        return replace(answers, log_probs=self.log_probs(answers.logits), unshifted=unshifted)

    def predict_proba(self, logits: AnyArray) -> np.ndarray:
        """Probabilities (examples, classes) of logits (members, examples, classes).

        A single model's logits may have shape (examples, classes). The examples have as many
        axes as when it was fitted. It works under `jit`.
        """
        logits = as_array(logits, "logits")
        examples = logits.shape[-1 - self.example_axes : -1]
        if self.example_axes > 1:
            logits = logits.reshape(*logits.shape[: -1 - self.example_axes], -1, logits.shape[-1])
        log_probs = self.log_probs(self.checked(logits))
        return namespace(log_probs).exp(log_probs).reshape(*examples, -1)

    def checked(self, logits: AnyArray) -> np.ndarray:
        logits = as_member_logits(logits)
        if (logits.shape[0], logits.shape[2]) != (self.members, self.classes):
            raise UserError(
                f"logits has {logits.shape[0]} members and {logits.shape[2]} classes, but the "
                f"calibrator was fitted on {self.members} and {self.classes}."
            )
        message = mistaken_probs(logits)
        if message:  # A stored model may well end in a softmax.
            warnings.warn(message, DreWarning, stacklevel=3)
        return logits

    def log_probs(self, logits: np.ndarray) -> np.ndarray:
        """Pool, calibrate, shift the class shares, and mix in the wrong labels."""
        pooled = pool_transformed(logits, self.pooling, self._each_member)
        if self.shares is None:
            return self.after(pooled)
        offsets = np.log(np.maximum(np.array(self.shares), _TINY_SHARE) / self.true_shares())
        if not self.wrong_share:
            return log_softmax(self.after(pooled) + offsets[None])
        return Map(mixture=self.after.mixture)(pooled / self.after.temperature + offsets[None])

    def with_class_shares(self, shares: Sequence[float] | np.ndarray) -> "Calibrator":
        """For examples whose classes come in these shares, or in proportion to these counts."""
        self.true_shares()
        return replace(self, shares=checked_shares(shares, self.classes).tolist())

    def estimate_class_shares(self, logits: AnyArray) -> np.ndarray:
        """The class shares of unlabelled examples, from their logits."""
        after = Map(self.after.temperature) if self.wrong_share else self.after
        of_true_class = replace(self, shares=None, after=after)
        return estimated_shares(of_true_class.predict_proba(logits), self.true_shares())

    @property
    def is_discounted(self) -> bool:
        return self.wrong_share > 0 and self.after.mixture is None

    @property
    def temperature(self) -> float | list[float] | None:
        """One temperature, one a member for ``calibrate_then_pool``, or None if none is fitted."""
        if self.order == "pool" or self.calibrator == "irova":
            return None
        if self.order == "calibrate_then_pool":
            return [each.temperature for each in self.before]
        return (self.before[0] if self.before else self.after).temperature

    def save(self, path: PathLike) -> None:
        """Write a JSON file for `load_calibrator`."""
        write_versioned(path, self, FORMAT_VERSION)

    def true_shares(self) -> np.ndarray:
        if self.assumed_shares is None:
            raise UserError(
                "This calibrator does not hold the class shares that it assumes: it saw no "
                "validation data, or is from an earlier release. Calibrate again."
            )
        shares = np.array(self.assumed_shares)
        if self.wrong_share and self.after.mixture:
            # They are those of the labels as given, and wrong labels even out the true classes'.
            shares = np.maximum(shares - self.after.mixture[2] / self.classes, shares / 10)
        return shares / shares.sum()

    def _each_member(self, logits: np.ndarray) -> np.ndarray:
        logits = floored(logits, self.depth)
        maps = self.before[: len(logits)]
        if not maps:  # Out of fold they are all the same.
            return logits
        if not any(each.mixture or each.knots for each in maps):
            return (
                logits / np.array([each.temperature for each in maps], logits.dtype)[:, None, None]
            )
        return namespace(logits).stack([each(logits[slot]) for slot, each in enumerate(maps)])


jax.tree_util.register_dataclass(
    Calibrator,
    ["before", "after", "assumed_shares", "shares"],
    [
        "pooling",
        "order",
        "calibrator",
        "members",
        "classes",
        "wrong_share",
        "depth",
        "example_axes",
    ],
)


def fit_calibrator(
    logits: AnyArray,
    labels: AnyArray,
    *,
    pooling: str = "prob_mean",
    order: str = "pool_then_calibrate",
    calibrator: str = "ts",
    wrong_labels: str = "ignore",
    where: AnyArray = None,
) -> Calibrator:
    """Fit on validation data, by negative log-likelihood.

    Predictions without a single validation mistake are left as they are, with a `DreWarning`:
    the best fit would claim certainty. ``shrunk_ts`` needs no such rule. Under `jit` it takes any
    ``pooling``, and fits one temperature as `fit_temperature` does there.

    Args:
        logits: Shape (members, examples, classes), or (examples, classes) for one model.
        labels: Shape (examples,). The examples may have several axes, such as (batch, tokens).
        pooling: ``logit_mean``, ``prob_mean``, ``median`` or ``trimmed_mean``.
        order: ``pool`` (nothing is fitted), ``calibrate_then_pool``, ``joint`` or
            ``pool_then_calibrate``.
        calibrator: ``ts``, ``shrunk_ts`` (for few examples), ``ets``, ``irova`` or ``irova_ts``.
        wrong_labels: ``keep`` and ``discount`` fit the share of wrong labels with the temperature
            of ``pool_then_calibrate``. The probabilities then describe the labels as given, or the
            true class.
        where: Which examples count.

    >>> fitted = fit_calibrator([[2.0, 0.0]] * 4, [0, 0, 0, 1])
    >>> fitted.predict_proba([[2.0, 0.0]]).round(3)
    array([[0.75, 0.25]])
    """
    settings = Settings.of(wrong_labels, pooling=pooling, order=order, calibrator=calibrator)
    if namespace(logits, labels, where) is not np and settings == Settings(Recipe(pooling)):
        return _traced_fit(jnp.asarray(logits), jnp.asarray(labels), where, pooling)
    held, example_axes = checked_held_out(logits, labels, where)
    return replace(Calibrator.fit(held, settings), example_axes=example_axes)


def _traced_fit(logits: AnyArray, labels: AnyArray, where: AnyArray, pooling: str) -> Calibrator:
    rows, classes, counted = as_rows(logits, labels, where, logits.ndim - labels.ndim - 1)
    rows = as_member_logits(rows)
    after = Map(fit_temperature(pool_transformed(rows, pooling), classes, where=counted))
    unfitted = Calibrator(*Recipe(pooling), len(rows), rows.shape[-1])
    return replace(unfitted, after=after, example_axes=labels.ndim)


def fit_recipe(recipe: Recipe, held: HeldOut) -> Calibrator:
    """The published method alone."""
    pooling, order, calibrator = recipe
    labels = held.labels
    depth = None if order == "pool" else tail_depth(held.logits, labels)
    logits = floored(held.logits, depth)
    has_prior = calibrator == "shrunk_ts"
    unfitted = Calibrator(*recipe, held.members, logits.shape[2], depth=depth)

    def can_fit(scores: np.ndarray) -> bool:
        return has_prior or _has_mistakes(scores, labels)

    def fit_map(scores: np.ndarray) -> Map:
        return MAPS[calibrator](scores, labels) if can_fit(scores) else Map()

    def joint_loss(temperature: float) -> float:
        log_probs = pool_transformed(logits, pooling, lambda z: z / temperature)
        log_temperature = math.log(temperature)
        prior = has_prior * (log_temperature / prior_deviation(log_temperature)) ** 2 / 2
        return float(prior / len(labels) - log_probs[np.arange(len(labels)), labels].mean())

    if order == "pool":
        return unfitted
    if order == "calibrate_then_pool":
        return replace(unfitted, before=tuple(map(fit_map, logits)) * (held.members // len(logits)))
    pooled = pool_transformed(logits, pooling)
    if order == "pool_then_calibrate" and has_prior and held.out_of_fold:
        return replace(unfitted, after=Map(pool_temperature(pooled, labels, held.members)))
    if order == "pool_then_calibrate":
        return replace(unfitted, after=fit_map(pooled))
    shared = minimise_over_temperature(joint_loss, pooled) if can_fit(pooled) else 1.0
    return replace(unfitted, before=(Map(shared),) * held.members)


def load_calibrator(path: PathLike) -> Calibrator:
    """Read a ``calibrator.json``, or the one in a folder that ``dre-jax calibrate`` wrote."""
    file = Path(path) / "calibrator.json" if Path(path).is_dir() else Path(path)
    return read_versioned(file, Calibrator, FORMAT_VERSION)


def as_member_logits(logits: AnyArray) -> np.ndarray:
    array = as_array(logits, "logits")
    return checked_logits(array, ndim=3) if array.ndim > 2 else checked_logits(array)[None]


def checked_held_out(
    logits: AnyArray, labels: AnyArray, where: AnyArray, groups: AnyArray = None
) -> tuple[HeldOut, int]:
    """With how many axes the examples had."""
    if namespace(logits, labels, where) is not np:
        raise UserError("Under jit, only one temperature can be fitted. Fit this outside it.")
    logits = as_array(logits, "logits")
    labels = as_array(labels, "labels")
    members = int(logits.ndim > 2 and labels.shape != logits.shape[:-1])
    example_axes = logits.ndim - 1 - members
    groups = counted_groups(groups, labels, where)
    logits, labels, _ = as_rows(logits, labels, where, members)
    logits = refuse_probs(as_member_logits(logits))
    labels = checked_labels(labels, logits, scores_name="logits")
    return HeldOut(logits, labels=labels, groups=numbered_groups(groups, len(labels))), example_axes


def _has_mistakes(logits: np.ndarray, labels: np.ndarray) -> bool:
    if (logits.argmax(axis=-1) != labels).any():
        return True
    warnings.warn(
        "Predictions that are right on every validation example give nothing to fit, and were "
        "left uncalibrated. A larger validation split would help.",
        DreWarning,
        stacklevel=2,
    )
    return False
