"""The job of ``dre-jax predict``."""

import dataclasses
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from dre_jax import terminal
from dre_jax.calibration.decision import FIXED_SHARES
from dre_jax.calibration.query import Numbers
from dre_jax.calibration.unknown import Detector
from dre_jax.data.decoding.formats import has_image_suffix
from dre_jax.errors import UserError, abbreviated, collected_warnings
from dre_jax.files import check_output
from dre_jax.inference.ensemble import Ensemble
from dre_jax.inference.prediction import NO_DETECTOR, Prediction, unknown_warning
from dre_jax.report.prediction_rows import add_column, rows, show_rows, write_csv

_MOST_LISTED = 20
_FEW_IMAGES = 32  # XLA is done with so many before the sparse engine is ready.


def predict(
    ensemble: Ensemble,
    inputs: Sequence[str],
    out: Path | None,
    extras: Collection[str],
    class_shares: Numbers | None,
    **options: Any,
) -> None:
    """``options`` are those of `Ensemble.predict`."""
    if "set" in extras and ensemble.targets[0].decision.conformal is None:
        raise UserError("Prediction sets are fixed on validation data, and this run had none.")
    if "unknown" in extras and ensemble.detector is None:
        raise UserError(NO_DETECTOR)
    asked = {name: value for name, value in options.items() if name != "skip_unreadable"}
    queries = ensemble.checked_queries(**asked)
    if class_shares and queries[0].asks_unsure:
        raise UserError(FIXED_SHARES)
    columns = [
        [*extras, *["unsure"] * q.asks_unsure, *["flagged"] * bool(q.catch)] for q in queries
    ]
    if ensemble.engine == "auto" and _are_few(inputs):
        ensemble = dataclasses.replace(ensemble, engine="xla")
    if out is not None:
        check_output(out, is_replaceable=_holds_predictions(out))
    if class_shares == "estimate":
        skip = options["skip_unreadable"]
        class_shares = ensemble.estimate_class_shares(inputs, skip_unreadable=skip)
        listed = (f"{name} {share:.1%}" for name, share in class_shares.items())
        terminal.say(f"Estimated class shares: {abbreviated(listed, _MOST_LISTED)}")
    if class_shares:
        ensemble = ensemble.with_class_shares(class_shares)
    unknown: list[bool] = []  # Unless a column says it.

    def noted(batches: Iterable[list[Prediction]]) -> Iterator[list[Prediction]]:
        for batch in batches:
            unknown.extend(
                batch[0].unknown if ensemble.detector and "unknown" not in extras else ()
            )
            yield batch

    with collected_warnings() as warned:
        batches = noted(ensemble.predictions(inputs, **options))
        table = rows(batches, ensemble.specs, columns)
        if out is None:
            marks = ("unknown" * any(unknown[at - 1 : at]) for at in itertools.count())
            show_rows([*row, mark] for row, mark in zip(table, marks, strict=False))
        else:
            terminal.say(f"Wrote {write_csv(out, table):,} predictions to {out}")
    if out is not None and any(unknown):
        _mark_unknown(out, unknown, ensemble.detector)
    for message in warned:
        terminal.warn(message)


def _mark_unknown(out: Path, unknown: Sequence[bool], detector: Detector | None) -> None:
    """Programs rely on the columns, so a few images that chance explains do not add one."""
    if detector and unknown_warning(sum(unknown), len(unknown), detector):
        add_column(out, "unknown", (str(each).lower() for each in unknown))
    else:
        terminal.say(f"Unlike the training images: {sum(unknown):,}. --unknown marks them.")


def _are_few(inputs: Sequence[str]) -> bool:
    return len(inputs) <= _FEW_IMAGES and all(
        path.is_file() and has_image_suffix(path.name) for path in map(Path, inputs)
    )


def _holds_predictions(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        header = file.readline(1000)
    return not header or bool(re.match(rb"input,(label,confidence|(.+),\2_confidence)", header))
