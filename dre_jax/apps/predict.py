"""``dre-jax predict``: predictions as rows, for the terminal or a CSV file."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.cells import cell_len

from dre_jax import terminal
from dre_jax.calibration.decision import FIXED_SHARES
from dre_jax.calibration.query import Numbers
from dre_jax.data.decoding.formats import has_image_suffix
from dre_jax.data.listing.csv_files import listed_subjects
from dre_jax.data.listing.layout import is_listable
from dre_jax.data.splitting.groups import named_in_paths
from dre_jax.data.targets import Target
from dre_jax.errors import UserError, abbreviated, collected_warnings
from dre_jax.files import check_output, write_csv
from dre_jax.inference.ensemble import Ensemble
from dre_jax.inference.prediction import NO_DETECTOR, Prediction, prediction_columns

_FEW_IMAGES = 32  # XLA is done with so many before the sparse engine is ready.
_ROWS_MEASURED = 64


def predict(
    ensemble: Ensemble,
    inputs: Sequence[str],
    out: Path | None,
    extras: Collection[str],
    class_shares: Numbers | None,
    skip_unreadable: bool = False,
    group_by: str | None = None,
    **asked: Any,
) -> None:
    """``asked`` are options of `Ensemble.predict`, and ``extras`` name further columns."""
    if "set" in extras and ensemble.targets[0].decision.conformal is None:
        raise UserError("Prediction sets are fixed on validation data, and this run had none.")
    if "unknown" in extras and ensemble.detector is None:
        raise UserError(NO_DETECTOR)
    if ensemble.checked_queries(**asked)[0].asks_unsure and class_shares:
        raise UserError(FIXED_SHARES)
    are_few = len(inputs) <= _FEW_IMAGES and all(map(has_image_suffix, inputs))
    if ensemble.engine == "auto" and are_few:
        ensemble = dataclasses.replace(ensemble, engine="xla")
    if out is not None:
        check_output(out, is_replaceable=_holds_predictions(out))
    if class_shares == "estimate":
        class_shares = ensemble.estimate_class_shares(inputs, skip_unreadable=skip_unreadable)
        listed = (f"{name} {share:.1%}" for name, share in class_shares.items())
        terminal.say(f"Estimated class shares: {abbreviated(listed, 20)}")
    if class_shares:
        ensemble = ensemble.with_class_shares(class_shares)
    if group_by:
        asked["groups"] = _subjects(inputs, group_by)
        if all(target.decision.subjects for target in ensemble.targets):
            terminal.say("Each row is a subject, and its confidence was calibrated as such.")
    with collected_warnings() as warned:
        table = _rows(
            ensemble.predictions(inputs, skip_unreadable, **asked), ensemble.targets, extras
        )
        if out is None:
            _show(table)
        else:
            counter = itertools.count(-1)
            write_csv(out, (row for row, _ in zip(table, counter, strict=False)))
            terminal.say(f"Wrote {next(counter):,} predictions to {out}")
    for message in warned:
        terminal.warn(message)


def _subjects(inputs: Sequence[str], group_by: str) -> Callable[[str], str]:
    """From an image's path: by that column of the tables, or else by that pattern."""
    if not all(is_listable(Path(each)) and Path(each).is_file() for each in inputs):
        return lambda path: named_in_paths([path], Path(), group_by, "group")[path]
    tables = (listed_subjects(Path(each), group_by) for each in inputs)
    return {path: subject for table in tables for path, subject in table}.__getitem__


def _rows(
    batches: Iterable[Sequence[Prediction]], targets: Sequence[Target], extras: Collection[str]
) -> Iterator[Sequence[str]]:
    """The header, then a row an input."""
    for number, batch in enumerate(batches):
        columns = prediction_columns(batch, targets, extras)
        if not number:
            yield list(columns)
        yield from zip(*(_cells(name, column) for name, column in columns.items()), strict=True)


def _cells(name: str, column: np.ndarray) -> list[str]:
    if column.dtype == bool:
        return [str(flag).lower() for flag in column]
    if column.dtype.kind != "f":
        return [*map(str, column)]
    form = ".6f" if name.endswith("confidence") else ".6g" if name.startswith("p_") else ".3f"
    return ["" if np.isnan(value) else f"{value:{form}}" for value in column]


def _show(table: Iterable[Sequence[str]]) -> None:
    """Print the rows as they come, in columns as wide as the first few need."""
    safe = ([terminal.printable(cell).replace("\n", "\\n") for cell in row] for row in table)
    first = list(itertools.islice(safe, _ROWS_MEASURED))
    widths = [max(map(cell_len, column)) for column in zip(*first, strict=True)]
    for row in itertools.chain(first, safe):
        cells = (cell + " " * (w - cell_len(cell)) for cell, w in zip(row, widths, strict=True))
        terminal.say("  ".join(cells).rstrip())


def _holds_predictions(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        header = file.readline(1000)
    return not header or bool(
        re.match(rb"input,(.*decision,)?(label,confidence|(.+),\3_confidence)", header)
    )
