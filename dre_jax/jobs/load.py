"""`load`: the ensemble of a run folder or a model file."""

import dataclasses
import warnings
from pathlib import Path

from dre_jax.errors import DreWarning, UserError
from dre_jax.files import PathLike
from dre_jax.inference.engines import check_engine
from dre_jax.inference.ensemble import Ensemble
from dre_jax.inference.model_file import read_model
from dre_jax.models.adapters import OwnModule
from dre_jax.runs.folder import RunFolder


def load(path: PathLike, *, module: OwnModule | None = None, engine: str = "auto") -> Ensemble:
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
    if place.is_dir():
        ensemble = dataclasses.replace(RunFolder(place).read_model(module), engine=engine)
        try:
            RunFolder(place).check_whole()
        except UserError as error:  # The model is whole, whichever it is.
            warnings.warn(str(error), DreWarning, stacklevel=2)
            return dataclasses.replace(ensemble, results=None)
        return ensemble
    return Ensemble(**vars(read_model(place, module)), engine=engine)
