"""The job of ``dre-jax predict``."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from dre_jax import terminal
from dre_jax.calibration.decision import FIXED_SHARES
from dre_jax.data.decoding.formats import has_image_suffix
from dre_jax.errors import UserError, abbreviated, collected_warnings
from dre_jax.files import check_output
from dre_jax.inference.ensemble import Ensemble
from dre_jax.inference.prediction import NO_DETECTOR
from dre_jax.report.prediction_rows import FIRST_COLUMNS, rows, show_rows, write_csv

_MOST_LISTED = 20
_FEW_IMAGES = 32  # XLA is done with so many before the sparse engine is ready.


def predict(
    ensemble: Ensemble,
    inputs: Sequence[str],
    out: Path | None,
    extras: Collection[str],
    class_shares: Mapping[str, float] | Literal["estimate"] | None,
    **options: Any,
) -> None:
    """``options`` are those of `Ensemble.predict`."""
    if "set" in extras and ensemble.conformal is None:
        raise UserError("Prediction sets are fixed on validation data, and this run had none.")
    if "unknown" in extras and ensemble.detector is None:
        raise UserError(NO_DETECTOR)
    if options["risk"] is not None or options["coverage"] is not None:
        extras = [*extras, "unsure"]
        if class_shares:
            raise UserError(FIXED_SHARES)
    if ensemble.engine == "auto" and _are_few(inputs):
        ensemble = dataclasses.replace(ensemble, engine="xla")
    if out is not None:
        check_output(out, is_replaceable=_holds_predictions(out))
    if class_shares == "estimate":
        skip = options["skip_unreadable"]
        class_shares = ensemble.estimate_class_shares(inputs, skip_unreadable=skip)
        listed = (f"{name} {share:.1%}" for name, share in class_shares.items())
        terminal.say(f"Estimated class shares: {abbreviated(listed, _MOST_LISTED)}")
    if isinstance(class_shares, Mapping):
        ensemble = ensemble.with_class_shares(class_shares)
    with collected_warnings() as warned:
        table = rows(ensemble.predict_batches(inputs, **options), ensemble.class_names, extras)
        if out is None:
            show_rows(table)
        else:
            terminal.say(f"Wrote {write_csv(out, table):,} predictions to {out}")
    for message in warned:
        terminal.warn(message)


def _are_few(inputs: Sequence[str]) -> bool:
    return len(inputs) <= _FEW_IMAGES and all(
        path.is_file() and has_image_suffix(path.name) for path in map(Path, inputs)
    )


def _holds_predictions(path: Path) -> bool:
    if not path.is_file():
        return False
    header = ",".join(FIRST_COLUMNS).encode()
    with path.open("rb") as file:
        return file.read(len(header)) in (header, b"")
