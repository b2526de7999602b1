"""What a run on a pretrained network keeps of its training, judged on held-out examples."""

from collections.abc import Sequence

import numpy as np

from dre_jax import terminal
from dre_jax.calibration.temperature import fold_deviation, most_probable_temperature
from dre_jax.data.dataset import TrainingData
from dre_jax.data.slices import Slicing
from dre_jax.data.targets import UNKNOWN, columns
from dre_jax.errors import collected_warnings
from dre_jax.models.network import Variables
from dre_jax.models.pretrained.family import HEAD
from dre_jax.pooling import log_softmax
from dre_jax.runs.planning.plan import Plan
from dre_jax.runs.scoring import fold_outputs, split_outputs
from dre_jax.training.heads import Probe, worst_slice_error
from dre_jax.training.slicing import Correction, Slices
from dre_jax.training.trainer import Trainer

_KERNEL = f"{HEAD}/kernel"
_BIAS = f"{HEAD}/bias"
# A correction overfits fewer examples, which then mislead the temperature. See docs/slices.md.
FEWEST_TO_CORRECT = 200


def kept_members(plan: Plan, members: Sequence[Variables]) -> tuple[Sequence[Variables], str]:
    """With what they are: trained, corrected or the first heads."""
    trainer = plan.trainer
    data = plan.trainer.inputs
    kept = "trained"
    may_choose = plan.config.train.keep == "best"
    is_open = (
        trainer.network.pretrained and trainer.config.model.depth and data.calibration_examples
    )
    if not (is_open and (may_choose or trainer.is_sliced)) or trainer.soft_targets:
        return members, kept
    if trainer.slices and may_choose and data.calibration_examples < FEWEST_TO_CORRECT:
        terminal.say("So few held-out images cannot correct trained members. The first heads stay.")
        return heads_alone(trainer), "first heads"
    logits, features = _held_out_outputs(plan, members)
    if trainer.slices:
        # Members that memorise leave no training loss to weigh, and drift back to a shortcut.
        correction = Correction.of_targets(logits, features, trainer.slices.held_out)
        members = [_with_head(each, correction.of_head(_head(each))) for each in members]
        logits = correction(logits, features)
        kept = "corrected"
    if not may_choose or _is_better(logits, _probed_logits(trainer), data, trainer.slices):
        return members, kept
    terminal.say(
        "On held-out images the trained members do not beat their first heads, which stay."
    )
    return heads_alone(trainer), "first heads"


def _is_better(
    logits: np.ndarray, rival: np.ndarray, data: TrainingData, slices: Slices | None
) -> bool:
    def worst_error(logits: np.ndarray, place: slice, slicing: Slicing) -> float:
        own = logits[slicing.labels != UNKNOWN, place]
        # At one scale of logits, so that neither wins by being surer.
        return worst_slice_error(2 * own / (own.std(axis=1).mean() or 1), slicing.known)

    if slices:
        pairs = list(zip(columns(data.targets), slices.held_out, strict=True))
        return sum(worst_error(logits, *each) - worst_error(rival, *each) for each in pairs) <= 0
    # By a standard error, since masks that gain nothing are harder to calibrate than heads.
    gains = _losses(rival, data) - _losses(logits, data)
    return bool(gains.mean() > gains.std() / np.sqrt(len(gains)))


def _losses(logits: np.ndarray, data: TrainingData) -> np.ndarray:
    """Of each calibration example, summed over its targets, each at its best temperature."""
    held = data.calibration_split
    losses = np.zeros(len(logits))
    for place, labels in zip(columns(data.targets), held.label_columns, strict=True):
        is_known = labels != UNKNOWN
        own = logits[is_known, place]
        labels = labels[labels != UNKNOWN]
        with collected_warnings():
            temperature = most_probable_temperature(own, labels, fold_deviation)
        losses[is_known] -= log_softmax(own / temperature)[np.arange(len(labels)), labels]
    return losses


def _probed_logits(trainer: Trainer) -> np.ndarray:
    """The first heads', for the calibration examples."""
    folds = trainer.data.folds
    if folds is None:
        return np.mean([probe(trainer.head_inputs("val")) for probe in trainer.probes], axis=0)
    logits = np.zeros((len(folds), trainer.network.classes))
    for slot, probe in enumerate(trainer.probes):
        logits[folds == slot] = probe(trainer.head_inputs("train")[folds == slot])
    return logits[folds >= 0]


def _held_out_outputs(plan: Plan, members: Sequence[Variables]) -> tuple[np.ndarray, np.ndarray]:
    ensemble = plan.ensemble(members)
    data = plan.trainer.inputs
    if data.val is not None:
        logits, features = split_outputs(ensemble, data.val, "Choosing")
        return logits.mean(axis=0), features.mean(axis=0)
    assert data.folds is not None
    return fold_outputs(ensemble, data.train.take(data.folds >= 0), data.folds[data.folds >= 0])


def heads_alone(trainer: Trainer) -> list[Variables]:
    start = trainer.network.pretrained
    assert start is not None
    return [_with_head(start, probe) for probe in trainer.probes]


def _head(member: Variables) -> Probe:
    return Probe(np.asarray(member.params[_KERNEL]), np.asarray(member.params[_BIAS]))


def _with_head(member: Variables, head: Probe) -> Variables:
    arrays = {_KERNEL: head.kernel.astype(np.float32), _BIAS: head.bias.astype(np.float32)}
    return member._replace(params=member.params | arrays)  # type: ignore[arg-type]
