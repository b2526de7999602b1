"""A run's own images, found again."""

import contextlib
from typing import Any

import numpy as np

from dre_jax import terminal
from dre_jax.config.schema import Config
from dre_jax.data.dataset import TrainingData
from dre_jax.data.loading import load_training_data
from dre_jax.data.named.catalogue import is_named
from dre_jax.data.splitting.learnt import Past
from dre_jax.errors import UserError
from dre_jax.methods.table import folded_members
from dre_jax.runs.folder import OtherData, RunFolder
from dre_jax.runs.learnt_file import sketches_of


def own_splits(folder: RunFolder, config: Config, data: Any = None) -> TrainingData:
    """The run's splits, made again from ``data`` or from where its data was."""
    past, members = folder.learnt.read_past(), folded_members(config)
    config, splits, _ = load_training_data(config, data, past, members)
    if splits.fingerprint != folder.read_fingerprints()["data"]:
        raise OtherData(f"{config.data.name} has changed since training.")
    return splits if folder.part is None else splits.of_target(folder.part)


def own_sketches(folder: RunFolder) -> np.ndarray:
    """Of the images that the run saw. Earlier releases kept none, so the data must tell."""
    if (stored := folder.learnt.read("sketches")) is not None:
        return stored
    if not is_named((config := folder.read_config()).data.name):
        with contextlib.suppress(UserError), terminal.silenced():
            return sketches_of(own_splits(RunFolder(folder.path), config))
    return Past().sketches
