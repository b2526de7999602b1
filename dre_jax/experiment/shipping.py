"""Using a trained ensemble: `load`, and the jobs of ``predict`` and ``export``."""

import dataclasses
import importlib.util
from collections.abc import Collection, Sequence
from pathlib import Path

import flax.linen as nn

from dre_jax import terminal
from dre_jax.deploy.engines import check_engine
from dre_jax.deploy.ensemble import Ensemble
from dre_jax.deploy.model_file import load_model
from dre_jax.errors import UserError
from dre_jax.experiment.run_folder import RunFolder
from dre_jax.files import PathLike, atomic_write, make_writable
from dre_jax.report.prediction_rows import FIRST_COLUMNS, rows, show_rows, write_csv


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


def export_onnx(ensemble: Ensemble, path: PathLike) -> None:
    """Write the ensemble as one ONNX graph: uint8 ``images`` (N, H, W, C) in, ``probs`` out."""
    if importlib.util.find_spec("onnx") is None:
        raise UserError("Exporting needs the onnx extra: pip install onnx.")
    from dre_jax.deploy.onnx.export import to_onnx

    path = Path(path).expanduser()
    _check_output(path, is_replaceable=path.suffix == ".onnx" and path.is_file())
    with atomic_write(path) as file:
        file.write(to_onnx(ensemble))


def predict(
    ensemble: Ensemble,
    inputs: Sequence[str],
    out: Path | None,
    extras: Collection[str],
    *,
    risk: float | None,
    coverage: float | None,
    skip_unreadable: bool,
) -> None:
    if "set" in extras and ensemble.conformal is None:
        raise UserError("Prediction sets are fixed on validation data, and this run had none.")
    if risk is not None or coverage is not None:
        extras = [*extras, "unsure"]
    batches = ensemble.predict_batches(
        inputs, risk=risk, coverage=coverage, skip_unreadable=skip_unreadable
    )
    table = rows(batches, ensemble.class_names, extras)
    if out is None:
        show_rows(table)
        return
    _check_output(out, is_replaceable=_holds_predictions(out))
    terminal.say(f"Wrote {write_csv(out, table):,} predictions to {out}")


def _holds_predictions(path: Path) -> bool:
    if not path.is_file():
        return False
    header = ",".join(FIRST_COLUMNS).encode()
    with path.open("rb") as file:
        return file.read(len(header)) in (header, b"")


def _check_output(path: Path, is_replaceable: bool) -> None:
    if path.exists() and not is_replaceable:
        raise UserError(f"{path} exists, and is no earlier output of this command. Name another.")
    make_writable(path.parent)
