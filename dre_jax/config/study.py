"""A study: named rows of configs, and seeds. docs/studies.md describes its file."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dre_jax.config.fields import checked, updated
from dre_jax.config.loading import call_config_file, locate, presets, read_config
from dre_jax.config.schema import Config
from dre_jax.errors import UserError, unknown_name


@dataclass(frozen=True)
class Row:
    name: str
    # The runs whose members are put together. Equal configs share one run.
    configs: tuple[Config, ...]
    published: str = ""
    # How to read the saved logits. None is as the first run does.
    pooling: str | None = None
    order: str | None = None
    calibrator: str | None = None
    member: int | None = None  # This member alone.
    members: tuple[int, ...] = ()  # Only these members.
    each_member: bool = False  # Every member alone, in turn.
    size: int | None = None  # Random subsets of this many members.
    val_size: int | None = None  # Random subsets of the validation split.
    draws: int = 1
    refit: bool = False  # Each head fitted again, on held-out examples with even slices.
    # Where to plot the row: (row, column) of a heat map, or (curve's name, x).
    cell: tuple[float, float] | None = None
    point: tuple[str, float] | None = None
    panel: str = ""  # Rows of another panel get plots of their own.


@dataclass(frozen=True)
class Study:
    name: str
    rows: tuple[Row, ...] = ()
    seeds: tuple[int, ...] = (0,)
    axes: tuple[str, ...] = ("", "")  # The titles for `cell`, or the first for `point`.
    shift: str | None = None
    corrupted: int = 0  # Test images to try under one synthetic corruption each.
    open_set: str | None = None
    open_set_classes: tuple[str, ...] = ()
    # Settings of the multi-view model, which trains on no images and has no rows.
    multi_view: Mapping[str, Any] = field(default_factory=dict)


def studies() -> dict[str, Path]:
    return presets("studies")


def read_study(
    source: str, small: bool = False, overrides: Mapping[str, Any] | None = None
) -> Study:
    path = locate(source, studies(), "study")
    content = call_config_file(path, **({"small": True} if small else {}))
    content = _known_keys(content, Study, f"The study {path}")
    rows = tuple(_row(each, overrides or {}) for each in content.pop("rows", ()))
    study = Study(**{"name": path.stem + "_small" * small} | content, rows=rows)  # type: ignore[arg-type]
    names, seeds = [row.name for row in rows], [checked("seed", seed) for seed in study.seeds]
    if not (rows or study.multi_view) or not seeds:
        raise UserError(f"The study {path} needs rows and at least one seed.")
    if len(set(names)) != len(names) or len(set(seeds)) != len(seeds):
        raise UserError(f"The study {path} has a row's name or a seed twice.")
    if not (isinstance(study.corrupted, int) and study.corrupted >= 0):
        raise UserError(f"In the study {path}, corrupted must be a count of test images.")
    if "seed" in (overrides or {}):
        raise UserError("A study sets its own seeds; change them in its file.")
    return dataclasses.replace(study, seeds=tuple(seeds))


def _row(content: Any, overrides: Mapping[str, Any]) -> Row:
    if hasattr(content, "items") and "config" in content:
        content = {key: content[key] for key in content if key != "config"} | {
            "configs": [content["config"]]
        }
    content = _known_keys(content, Row, "A study's row")
    if "name" not in content or not content.get("configs"):
        raise UserError(f"Each row of a study needs a name and a config; one has {list(content)}.")
    try:
        content["configs"] = tuple(updated(read_config(c), overrides) for c in content["configs"])
        for key in ("pooling", "order", "calibrator"):
            if content.get(key) is not None:
                checked(f"eval.{key}", content[key])
        for key, least in (("member", 0), ("size", 1), ("val_size", 1), ("draws", 1)):
            if key in content and not (isinstance(content[key], int) and content[key] >= least):
                raise UserError(f"{key} must be a whole number, {least} or more.")
        if content.get("each_member") and content.keys() & {"member", "size"}:
            raise UserError("each_member cannot be combined with member or size.")
        if "members" in content:
            content["members"] = _members(content)
    except UserError as error:
        raise UserError(f"Row {content['name']!r}: {error}") from None
    return Row(**content | {"name": str(content["name"])})


def _members(row: Mapping[str, Any]) -> tuple[int, ...]:
    is_list = isinstance(row["members"], Iterable)
    members = tuple(row["members"]) if is_list else ()
    are_places = all(isinstance(each, int) and each >= 0 for each in members)
    if not (is_list and are_places and len(set(members)) == len(members)):
        raise UserError("members must list distinct places, such as (0, 1, 2). A count is size.")
    if "member" in row:
        raise UserError("Give member or members, not both.")
    return members


def _known_keys(content: Any, kind: type, owner: str) -> dict[str, Any]:
    if not hasattr(content, "items"):
        raise UserError(f"{owner} must be a dictionary; got {type(content).__name__}.")
    known = [each.name for each in dataclasses.fields(kind)]
    for key in content:
        if key not in known:
            raise unknown_name(f"key of a {kind.__name__.lower()}", key, known)
    return dict(content.items())
