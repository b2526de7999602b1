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
    from dre_jax import calibration, methods, metrics, pooling
    from dre_jax.apps.audit import audit
    from dre_jax.apps.explain import explain
    from dre_jax.apps.labelling.features import label_next
    from dre_jax.apps.report import plots
    from dre_jax.config.fields import get_config
    from dre_jax.core.algorithm import MEMBER_AXIS, Losses, Rule, ensemble_algorithm
    from dre_jax.core.masking import masked_ensemble
    from dre_jax.inference.ensemble import Ensemble
    from dre_jax.inference.members_file import load_members, save_members
    from dre_jax.inference.onnx.export import export_onnx
    from dre_jax.models.adapters import SharedTrunk, as_module
    from dre_jax.runs.classifier import Classifier
    from dre_jax.runs.evaluate import evaluate
    from dre_jax.runs.fit import distill, finish, fit
    from dre_jax.runs.folder import load
    from dre_jax.runs.studies.compare import compare

# Each public name that is loaded late, and its module.
_HOMES = {
    "Classifier": "runs.classifier",
    "MEMBER_AXIS": "core.algorithm",
    "compare": "runs.studies.compare",
    "methods": "methods",
    "Ensemble": "inference.ensemble",
    "Losses": "core.algorithm",
    "Rule": "core.algorithm",
    "SharedTrunk": "models.adapters",
    "as_module": "models.adapters",
    "audit": "apps.audit",
    "calibration": "calibration",
    "distill": "runs.fit",
    "ensemble_algorithm": "core.algorithm",
    "evaluate": "runs.evaluate",
    "explain": "apps.explain",
    "export_onnx": "inference.onnx.export",
    "finish": "runs.fit",
    "fit": "runs.fit",
    "get_config": "config.fields",
    "label_next": "apps.labelling.features",
    "load": "runs.folder",
    "load_members": "inference.members_file",
    "masked_ensemble": "core.masking",
    "metrics": "metrics",
    "plots": "apps.report.plots",
    "pooling": "pooling",
    "save_members": "inference.members_file",
}
__all__ = [
    "MEMBER_AXIS",
    "Classifier",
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
    "compare",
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
    "methods",
    "metrics",
    "plots",
    "pooling",
    "save_members",
    "topk_mask",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dre_jax' has no attribute {name!r}")
    module = importlib.import_module(f"dre_jax.{_HOMES[name]}")
    return (
        module
        if name in ("calibration", "methods", "metrics", "plots", "pooling")
        else getattr(module, name)
    )


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
