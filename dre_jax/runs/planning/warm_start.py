"""`train.start_from`: a new run that begins with an old one's members."""

from collections.abc import Sequence

import jax
import numpy as np

from dre_jax import terminal
from dre_jax.config.schema import Config
from dre_jax.core.algorithm import State
from dre_jax.core.leaves import named_leaves
from dre_jax.data.splitting.groups import History
from dre_jax.errors import UserError, abbreviated
from dre_jax.inference.model_file import FORMAT
from dre_jax.methods.table import method_entry
from dre_jax.runs.folder import RunFolder
from dre_jax.runs.run_data import manifest_of
from dre_jax.training import checkpoints
from dre_jax.training.trainer import Trainer

_CARRIED = ("frozen/", "members/trained/", "members/model_state/", "members/extras/mask/")


def start_history(old: RunFolder, config: Config) -> History:
    """The images that the old run's members have trained on."""
    corrections = old.read_config().data.corrections
    if corrections and not config.data.corrections:
        terminal.say(f"Note: {old.path} had the corrections {corrections}, and this run has none.")
    return manifest_of(old).history


def warmed_state(trainer: Trainer, old: RunFolder, is_backbone: bool) -> State:
    """The trainer's first state, with the old run's members in it. The optimiser starts anew."""
    names = old.read_results()["class_names"]
    old_config = old.read_config()
    method = trainer.config.method.name
    phases = trainer.method.phases
    if len(phases) > 1 or phases[0].finish:
        raise UserError(
            f"train.start_from needs a method of one plain phase, and {method} is none."
        )
    if (
        method_entry(trainer.config.method).trains_weights
        != method_entry(old_config.method).trains_weights
    ):
        raise UserError(f"{method} cannot start from {old_config.method.name}: one trains scores.")
    old_shape = tuple(FORMAT.read(old.model)[0]["preprocessing"]["image_shape"])
    shape = trainer.network.preprocess.image_shape
    if old_shape != shape:
        raise UserError(
            f"{old.path} read images of shape {old_shape}, and this run's have "
            f"{shape}. Set data.image_size and data.channels to match."
        )
    arrays = checkpoints.read(old.checkpoints)
    if arrays is None:
        raise UserError(f"train.start_from needs the checkpoint of {old.path}, which is gone.")
    if tuple(names) != trainer.data.logit_names and not is_backbone:
        raise UserError(f"With your own module, the classes must be those of {old.path}.")

    state = trainer.initial_state()
    leaves = named_leaves(state)
    carried = [path for path in leaves if path.startswith(_CARRIED)]
    for path in carried:
        if is_backbone and "/classifier/" in path and path in arrays:
            arrays[path] = _by_class(arrays[path], names, leaves[path], trainer.data.logit_names)
    unlike = [path for path in carried if np.shape(arrays.get(path, ())) != leaves[path].shape]
    if unlike:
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
