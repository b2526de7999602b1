"""`load`: the ensemble of a run folder or a model file."""

import dataclasses
from pathlib import Path

import flax.linen as nn

from dre_jax.errors import UserError
from dre_jax.files import PathLike
from dre_jax.inference.engines import check_engine
from dre_jax.inference.ensemble import Ensemble
from dre_jax.inference.model_file import load_model
from dre_jax.runs.folder import RunFolder


def load(path: PathLike, *, module: nn.Module | None = None, engine: str = "auto") -> Ensemble:
    """Open a finished run's folder, or a model file.

    Args:
        path: The folder or the ``model.safetensors``.
        module: The Flax module, if the ensemble was trained on your own.
        engine: ``xla``; ``sparse``, which runs on the CPU and touches only kept weights; or
            ``auto`` for the faster of those that can run the model.
    """
    check_engine(engine)
    place = Path(path).expanduser()
    if not place.exists():
        raise UserError(f"There is no run folder or model file {place}.")
    ensemble = RunFolder(place).read_model(module) if place.is_dir() else load_model(place, module)
    return dataclasses.replace(ensemble, engine=engine)
