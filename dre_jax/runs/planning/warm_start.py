"""`train.start_from`: a new run that begins with an old one's members."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from dre_jax import terminal
from dre_jax.config.fields import values_of
from dre_jax.config.schema import Config
from dre_jax.core.algorithm import State
from dre_jax.core.leaves import named_leaves
from dre_jax.data.splitting.learnt import Past
from dre_jax.errors import UserError, abbreviated
from dre_jax.methods.table import METHODS
from dre_jax.runs.folder import RunFolder
from dre_jax.runs.own_data import own_sketches, own_splits
from dre_jax.training import checkpoints
from dre_jax.training.trainer import Trainer

_INHERITED = (
    *(
        "model.",
        "method.",
        "augment.",
        "data.mean",
        "data.std",
        "data.image_size",
        "data.image_width",
        "data.channels",
    ),
    *("data.resample", "data.pixel_range", "data.stretch", "data.decoding", "data.out_of_fold"),
    *("train.optimizer", "train.learning_rate", "train.schedule", "train.momentum"),
    *("train.nesterov", "train.weight_decay", "eval.pooling", "eval.calibrator"),
)
_CARRIED = ("frozen/", "members/trained/", "members/model_state/", "members/extras/mask/")


def inherited_fields(old: RunFolder) -> dict[str, Any]:
    values = values_of(old.read_config()).items()
    return {name: value for name, value in values if name.startswith(_INHERITED)}


def past_of_start(config: Config) -> Past:
    """The images that the old run's members have trained on, if there is an old run."""
    if not config.train.start_from:
        return Past()
    old = RunFolder.finished(config.train.start_from)
    if (corrections := old.read_config().data.corrections) and not config.data.corrections:
        terminal.say(f"Note: {old.path} had the corrections {corrections}, and this run has none.")
    try:
        if (learnt := old.learnt.read_trained()) is None:
            learnt = own_splits(old, old.read_config()).train.digests()
    except UserError:
        terminal.say(
            f"Warning: {old.path} has no record of its training images, and its data has changed. "
            "If this run tests or calibrates on some of them, its metrics will be too good."
        )
        return Past()
    sketches = own_sketches(old)
    return Past(
        learnt, sketches[np.isin(sketches["digest"], learnt)], folds=old.learnt.read_folds()
    )


def warmed_state(trainer: Trainer, old: RunFolder, is_backbone: bool) -> State:
    """The trainer's first state, with the old run's members in it. The optimiser starts anew."""
    names, old_config = old.read_results()["class_names"], old.read_config()
    method, phases = trainer.config.method.name, trainer.method.phases
    if len(phases) > 1 or phases[0].finish:
        raise UserError(
            f"train.start_from needs a method of one plain phase, and {method} is none."
        )
    if METHODS[method].trains_weights != METHODS[old_config.method.name].trains_weights:
        raise UserError(f"{method} cannot start from {old_config.method.name}: one trains scores.")
    if old.read_image_shape() != (shape := trainer.network.preprocess.image_shape):
        raise UserError(
            f"{old.path} read images of shape {old.read_image_shape()}, and this run's have "
            f"{shape}. Set data.image_size and data.channels to match."
        )
    if (arrays := checkpoints.read(old.checkpoints)) is None:
        raise UserError(f"train.start_from needs the checkpoint of {old.path}, which is gone.")
    if tuple(names) != trainer.data.logit_names and not is_backbone:
        raise UserError(f"With your own module, the classes must be those of {old.path}.")

    state = trainer.initial_state()
    leaves = named_leaves(state)
    carried = [path for path in leaves if path.startswith(_CARRIED)]
    for path in carried:
        if is_backbone and "/classifier/" in path and path in arrays:
            arrays[path] = _by_class(arrays[path], names, leaves[path], trainer.data.logit_names)
    if unlike := [path for path in carried if np.shape(arrays.get(path, ())) != leaves[path].shape]:
        raise UserError(
            f"{old.path} has another network or number of members. These arrays are missing or "
            f"have another shape: {abbreviated(unlike, 3)}."
        )
    leaves |= {path: arrays[path] for path in carried}
    state = jax.tree.unflatten(jax.tree.structure(state), leaves.values())
    return jax.device_get(trainer.with_new_optimizer(state))


def _by_class(
    old: np.ndarray, old_names: Sequence[str], new: np.ndarray, names: Sequence[str]
) -> np.ndarray:
    """The new array of the last layer, with the old columns of the classes that both know."""
    if old.shape[:-1] != new.shape[:-1]:
        return old
    columns = (
        old[..., old_names.index(name)] if name in old_names else new[..., place]
        for place, name in enumerate(names)
    )
    return np.stack(list(columns), axis=-1)
