"""`export_onnx`. The module that needs the onnx extra loads only when it is called."""

import importlib.util
from pathlib import Path

from dre_jax import xla
from dre_jax.errors import UserError
from dre_jax.files import PathLike, atomic_write, check_output
from dre_jax.inference.ensemble import Ensemble


@xla.in_32_bits
def export_onnx(ensemble: Ensemble, path: PathLike) -> None:
    """Write one ONNX graph: uint8 ``images`` (N, H, W, C) in, and ``probs`` first out."""
    if importlib.util.find_spec("onnx") is None:
        raise UserError("Exporting needs the onnx extra: pip install onnx.")
    from dre_jax.inference.onnx.ensemble_graph import to_onnx

    path = Path(path).expanduser()
    check_output(path, is_replaceable=path.suffix == ".onnx" and path.is_file())
    with atomic_write(path) as file:
        file.write(to_onnx(ensemble))


def output_names(ensemble: Ensemble) -> list[str]:
    """The graph's, in order. Each is one of the decision's answers."""
    has_detector, rule = ensemble.detector is not None, ensemble.decision.rule
    given = {"probs": True, "unknown": has_detector, "unknown_score": has_detector}
    given |= {"unsure": rule.asks_unsure, "flagged": bool(rule.catch), "cheapest": bool(rule.costs)}
    return [name for name, is_given in given.items() if is_given]
