"""Small image classifiers whose confidence can be trusted.

Importing the package loads only JAX. The rest loads when it is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from dre_jax.core.masks import topk_mask
from dre_jax.core.robust_loss import dro_cross_entropy, dro_loss, dro_weights
from dre_jax.errors import DreWarning, TrainingError, UserError
from dre_jax.version import __version__ as __version__

if TYPE_CHECKING:
    from dre_jax import calibration, metrics, pooling
    from dre_jax.config.loading import get_config
    from dre_jax.core.algorithm import Losses, Rule, ensemble_algorithm
    from dre_jax.core.masking import masked_ensemble
    from dre_jax.inference.ensemble import Ensemble
    from dre_jax.inference.members_file import load_members, save_members
    from dre_jax.inference.onnx.export import export_onnx
    from dre_jax.jobs.audit import audit
    from dre_jax.jobs.distill import distill
    from dre_jax.jobs.evaluate import evaluate
    from dre_jax.jobs.explain import explain
    from dre_jax.jobs.finish import finish
    from dre_jax.jobs.fit import fit
    from dre_jax.jobs.load import load
    from dre_jax.labelling.choice import label_next
    from dre_jax.models.adapters import SharedTrunk, as_module
    from dre_jax.report import plots

__all__ = [
    "DreWarning",
    "Ensemble",
    "Losses",
    "Rule",
    "SharedTrunk",
    "TrainingError",
    "UserError",
    "as_module",
    "audit",
    "calibration",
    "distill",
    "dro_cross_entropy",
    "dro_loss",
    "dro_weights",
    "ensemble_algorithm",
    "evaluate",
    "explain",
    "export_onnx",
    "finish",
    "fit",
    "get_config",
    "label_next",
    "load",
    "load_members",
    "masked_ensemble",
    "metrics",
    "plots",
    "pooling",
    "save_members",
    "topk_mask",
]

_LAZY_MODULES = {
    "calibration": "calibration",
    "metrics": "metrics",
    "plots": "report.plots",
    "pooling": "pooling",
}
_LAZY_NAMES = {
    "Ensemble": "inference.ensemble",
    "SharedTrunk": "models.adapters",
    "as_module": "models.adapters",
    "finish": "jobs.finish",
    "Losses": "core.algorithm",
    "Rule": "core.algorithm",
    "ensemble_algorithm": "core.algorithm",
    "load_members": "inference.members_file",
    "save_members": "inference.members_file",
    "masked_ensemble": "core.masking",
    "audit": "jobs.audit",
    "explain": "jobs.explain",
    "distill": "jobs.distill",
    "export_onnx": "inference.onnx.export",
    "evaluate": "jobs.evaluate",
    "fit": "jobs.fit",
    "get_config": "config.loading",
    "load": "jobs.load",
    "label_next": "labelling.choice",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return importlib.import_module(f"dre_jax.{_LAZY_MODULES[name]}")
    if name in _LAZY_NAMES:
        return getattr(importlib.import_module(f"dre_jax.{_LAZY_NAMES[name]}"), name)
    raise AttributeError(f"module 'dre_jax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
