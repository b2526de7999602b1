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
from dre_jax.training.probes import Probe
from dre_jax.training.slicing import Correction, worst_slice_error
from dre_jax.training.trainer import Trainer

_KERNEL, _BIAS = f"{HEAD}/kernel", f"{HEAD}/bias"


def kept_members(plan: Plan, members: Sequence[Variables]) -> tuple[Sequence[Variables], str]:
    """With what they are: trained, corrected or the first heads."""
    trainer, data, kept = plan.trainer, plan.trainer.inputs, "trained"
    may_choose = plan.config.train.keep == "best"
    is_open = (
        trainer.network.pretrained and trainer.config.model.depth and data.calibration_examples
    )
    if not (is_open and (may_choose or trainer.is_sliced)) or trainer.soft_targets:
        return members, kept
    logits, features = _held_out_outputs(plan, members)
    if slicing := trainer.slices and trainer.slices.held_out(data.folds):
        # Members that memorise leave no training loss to weigh, and drift back to a shortcut.
        correction = Correction.fit(logits, features, slicing)
        members = [_with_head(each, correction.of_head(_head(each))) for each in members]
        logits, kept = correction(logits, features), "corrected"
    if not may_choose or _is_better(logits, _probed_logits(trainer), data, slicing):
        return members, kept
    terminal.say(
        "On held-out images the trained members do not beat their first heads, which stay."
    )
    return heads_alone(trainer), "first heads"


def _is_better(
    logits: np.ndarray, rival: np.ndarray, data: TrainingData, slicing: Slicing | None
) -> bool:
    if slicing:  # At one scale of logits, so that neither wins by being surer.
        errors = [
            worst_slice_error(2 * z / (z.std(axis=1).mean() or 1), slicing) for z in (logits, rival)
        ]
        return errors[0] <= errors[1]
    # By a standard error, since masks that gain nothing are harder to calibrate than heads.
    gains = _losses(rival, data) - _losses(logits, data)
    return bool(gains.mean() > gains.std() / np.sqrt(len(gains)))


def _losses(logits: np.ndarray, data: TrainingData) -> np.ndarray:
    """Of each calibration example, summed over its targets, each at its best temperature."""
    held, losses = data.calibration_split, np.zeros(len(logits))
    for place, labels in zip(columns(data.specs), held.label_columns, strict=True):
        own, labels = logits[is_known := labels != UNKNOWN, place], labels[labels != UNKNOWN]
        with collected_warnings():
            temperature = most_probable_temperature(own, labels, fold_deviation)
        losses[is_known] -= log_softmax(own / temperature)[np.arange(len(labels)), labels]
    return losses


def _probed_logits(trainer: Trainer) -> np.ndarray:
    """The first heads', for the calibration examples."""
    if (folds := trainer.data.folds) is None:
        return trainer.probes[0](trainer.head_inputs("val"))
    logits = np.zeros((len(folds), trainer.network.classes))
    for slot, probe in enumerate(trainer.probes):
        logits[folds == slot] = probe(trainer.head_inputs("train")[folds == slot])
    return logits[folds >= 0]


def _held_out_outputs(plan: Plan, members: Sequence[Variables]) -> tuple[np.ndarray, np.ndarray]:
    ensemble, data = plan.ensemble(members), plan.trainer.inputs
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
