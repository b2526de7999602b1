"""The job of ``dre-jax predict``."""

from collections.abc import Collection, Sequence
from pathlib import Path

from dre_jax import terminal
from dre_jax.errors import UserError
from dre_jax.files import check_output
from dre_jax.inference.ensemble import Ensemble
from dre_jax.report.prediction_rows import FIRST_COLUMNS, rows, show_rows, write_csv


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
    check_output(out, is_replaceable=_holds_predictions(out))
    terminal.say(f"Wrote {write_csv(out, table):,} predictions to {out}")


def _holds_predictions(path: Path) -> bool:
    if not path.is_file():
        return False
    header = ",".join(FIRST_COLUMNS).encode()
    with path.open("rb") as file:
        return file.read(len(header)) in (header, b"")
