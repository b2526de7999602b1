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
    path = Path(path).expanduser()
    check_export(path)
    from dre_jax.inference.onnx.ensemble_graph import to_onnx

    with atomic_write(path) as file:
        file.write(to_onnx(ensemble))


def check_export(path: Path | None) -> None:
    if importlib.util.find_spec("onnx") is None:
        raise UserError("Exporting needs the onnx extra: pip install onnx.")
    path = path and path.expanduser()
    if path:
        check_output(path, is_replaceable=path.suffix == ".onnx" and path.is_file())


def outputs_of(ensemble: Ensemble) -> dict[str, tuple[int | None, str]]:
    """The graph's by name, in order: a target, or None for all, and one of its answers."""
    outputs: dict[str, tuple[int | None, str]] = {"probs": (None, "probs")}
    outputs |= {name: (0, name) for name in ("unknown", "unknown_score") if ensemble.detector}
    for at, target in enumerate(ensemble.targets):
        rule = target.decision.rule
        prefix = f"{target.name}_" * (len(ensemble.targets) > 1)
        asked = {"unsure": rule.asks_unsure, "flagged": rule.catch, "cheapest": rule.costs}
        outputs |= {prefix + name: (at, name) for name, is_asked in asked.items() if is_asked}
    return outputs
