"""A study: named rows of configs, and seeds. docs/own_code.md describes its file."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dre_jax.config.fields import (
    call_config_file,
    locate,
    presets,
    read_config,
    validated,
)
from dre_jax.config.schema import Calibration, Config, Count, Order, Pooling, Seed, Whole
from dre_jax.errors import UserError, unknown_name


@dataclass(frozen=True)
class Row:
    name: str
    # The runs whose members are put together. Equal configs share one run.
    configs: tuple[Config, ...] = ()
    # In their place: gives the metrics of a seed, by the keys of `table.COLUMNS`.
    measure: Callable[[int], Mapping[str, Any]] | None = None
    published: str = ""
    # How to read the saved logits. None is as the first run does.
    pooling: Pooling | None = None
    order: Order | None = None
    calibrator: Calibration | None = None
    member: Whole | None = None  # This member alone.
    members: tuple[Whole, ...] = ()  # Only these members.
    each_member: bool = False  # Every member alone, in turn.
    size: Count | None = None  # Random subsets of this many members.
    val_size: Count | None = None  # Random subsets of the validation split.
    draws: Count = 1
    # Where to plot the row: (row, column) of a heat map, or (curve's name, x).
    cell: tuple[float, float] | None = None
    point: tuple[str, float] | None = None
    panel: str = ""  # Rows of another panel get plots of their own.


@dataclass(frozen=True)
class Study:
    name: str
    rows: tuple[Row, ...] = ()
    seeds: tuple[Seed, ...] = (0,)
    axes: tuple[str, ...] = ("", "")  # The titles for `cell`, or the first for `point`.
    shift: Any = None
    corrupted: Whole = 0  # Test images to try under one synthetic corruption each.
    open_set: Any = None
    open_set_classes: tuple[str, ...] = ()
    open_set_share: float | None = None


def read_study(
    source: Any, small: bool = False, overrides: Mapping[str, Any] | None = None
) -> Study:
    """``source`` is a study's name, its file, or what such a file's ``get_config`` returns."""
    name = "study"
    if not isinstance(source, Mapping):
        path = locate(os.fspath(source), presets("studies"), "study")
        source = call_config_file(path, **({"small": True} if small else {}))
        name = path.stem + "_small" * small
    fields: Any = {"name": name} | _checked(source, Study, f"The study {name}", "rows")
    study = Study(
        **fields | {"rows": tuple(_row(r, overrides or {}) for r in source.get("rows", ()))}
    )
    if not (study.rows and study.seeds):
        raise UserError(f"The study {name} needs rows and at least one seed.")
    if _has_repeats([row.name for row in study.rows]) or _has_repeats(study.seeds):
        raise UserError(f"The study {name} has a row's name or a seed twice.")
    if "seed" in (overrides or {}):
        raise UserError("A study sets its own seeds; change them in its file.")
    return study


def _row(content: Any, overrides: Mapping[str, Any]) -> Row:
    fields = _checked(content, Row, "A study's row", "config", "configs")
    configs = [content["config"]] if "config" in content else content.get("configs", ())
    if "name" not in fields or not (configs or "measure" in fields):
        raise UserError(f"Each row of a study needs a name and a config; one has {list(content)}.")
    try:
        row = Row(**fields, configs=tuple(read_config(each, overrides) for each in configs))
        if row.each_member and fields.keys() & {"member", "size"}:
            raise UserError("each_member cannot be combined with member or size.")
        if _has_repeats(row.members) or (row.members and "member" in fields):
            raise UserError("members must list distinct places, and cannot stand beside member.")
    except UserError as error:
        raise UserError(f"Row {fields['name']!r}: {error}") from None
    return row


def _checked(content: Any, kind: type, owner: str, *passed: str) -> dict[str, Any]:
    """The values in the types of the dataclass's fields, but for the keys that are passed over."""
    if not hasattr(content, "items"):
        raise UserError(f"{owner} must be a dictionary; got {type(content).__name__}.")
    types = kind.__annotations__
    for key in content.keys() - {*types, *passed}:
        raise unknown_name(f"key of a {kind.__name__.lower()}", key, types)
    return {
        key: validated(key, types[key], str(value) if types[key] is str else value)
        for key, value in content.items()
        if key not in passed
    }


def _has_repeats(items: Sequence[Any]) -> bool:
    return len(set(items)) < len(items)
