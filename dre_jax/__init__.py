"""Small image classifiers whose confidence can be trusted.

Importing the package loads only JAX. The rest loads when it is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from dre_jax.dro import dro_cross_entropy, dro_loss, dro_weights
from dre_jax.errors import DreWarning, TrainingError, UserError
from dre_jax.sparsity.masks import topk_mask

if TYPE_CHECKING:
    from dre_jax import calibration, metrics, pooling
    from dre_jax.config.loading import get_config
    from dre_jax.deploy.ensemble import Ensemble
    from dre_jax.experiment.distilling import distill
    from dre_jax.experiment.evaluating import evaluate
    from dre_jax.experiment.fitting import fit
    from dre_jax.experiment.shipping import export_onnx, load
    from dre_jax.report import plots

__version__ = "0.1.0"
__all__ = [
    "DreWarning",
    "Ensemble",
    "TrainingError",
    "UserError",
    "calibration",
    "distill",
    "dro_cross_entropy",
    "dro_loss",
    "dro_weights",
    "evaluate",
    "export_onnx",
    "fit",
    "get_config",
    "load",
    "metrics",
    "plots",
    "pooling",
    "topk_mask",
]

_LAZY_MODULES = {
    "calibration": "calibration",
    "metrics": "metrics",
    "plots": "report.plots",
    "pooling": "pooling",
}
_LAZY_NAMES = {
    "Ensemble": "deploy.ensemble",
    "distill": "experiment.distilling",
    "export_onnx": "experiment.shipping",
    "evaluate": "experiment.evaluating",
    "fit": "experiment.fitting",
    "get_config": "config.loading",
    "load": "experiment.shipping",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return importlib.import_module(f"dre_jax.{_LAZY_MODULES[name]}")
    if name in _LAZY_NAMES:
        return getattr(importlib.import_module(f"dre_jax.{_LAZY_NAMES[name]}"), name)
    raise AttributeError(f"module 'dre_jax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
