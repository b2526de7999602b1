"""Between a checked `Config` and flat dictionaries such as ``{"train.epochs": 3}``."""

import dataclasses
import numbers
import os
import re
import typing
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal

import numpy as np

from dre_jax.config.schema import Config
from dre_jax.errors import UserError, unknown_name

AnyConfig = typing.TypeVar("AnyConfig", bound=Config)

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_KIND_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def _walk(section: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field]]:
    for field in dataclasses.fields(section):
        if dataclasses.is_dataclass(field.type):
            yield from _walk(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field


FIELDS = dict(_walk(Config))
STAGES = ("training", "scoring", "calibration", "evaluation")


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Dotted names for the leaves of nested dictionaries or ConfigDicts."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        if hasattr(value, "items"):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def updated(config: AnyConfig, values: Mapping[str, Any]) -> AnyConfig:
    """``config`` with the named fields set. Values may be text, as on the command line."""
    for name, value in values.items():
        if name not in FIELDS:
            raise _unknown_field(name)
        section, _, leaf = name.rpartition(".")
        change = {leaf: checked(name, value)}
        if section:
            change = {section: dataclasses.replace(getattr(config, section), **change)}
        config = dataclasses.replace(config, **change)
    return config


def values_of(config: Config) -> dict[str, Any]:
    return flatten(dataclasses.asdict(config))


def differences(
    first: Config, second: Config, stages: Collection[str] = STAGES
) -> dict[str, tuple[Any, Any]]:
    """The fields of those stages that differ."""
    old, new = values_of(first), values_of(second)
    return {
        name: (old[name], new[name])
        for name, field in FIELDS.items()
        if field.metadata["stage"] in stages and old[name] != new[name]
    }


def checked(name: str, value: Any) -> Any:
    """``value`` in the type of the field ``name``, if it is in the field's range."""
    field = FIELDS[name]
    is_union = typing.get_origin(field.type) not in (None, Literal, tuple)
    kinds = list(typing.get_args(field.type)) if is_union else [field.type]
    if type(None) in kinds:
        if value is None or (isinstance(value, str) and value.lower() in ("none", "null")):
            return None
        kinds.remove(type(None))
    if kinds == [int, float] and str(value).rstrip("0") == "1.":  # A share of all, not one example.
        return 1.0
    if tuple[str, ...] in kinds:  # Paths, which may hold commas.
        paths = tuple(_convert(name, v, [str]) for v in (value if np.ndim(value) else [value]))
        return paths[0] if len(paths) == 1 else paths or None
    converted = _convert(name, value, kinds)
    within = field.metadata["within"]
    items = converted if isinstance(converted, tuple) else (converted,)
    if within and not all(map(within.holds, items)):
        raise UserError(f"{name} must be {within.description}; got {value}.")
    return converted


def _convert(name: str, value: Any, kinds: list[Any]) -> Any:
    if typing.get_origin(kinds[-1]) is Literal and isinstance(value, str) and value.isalpha():
        kinds = kinds[-1:]
    if typing.get_origin(kinds[0]) is Literal:
        if not isinstance(value, str) or value not in typing.get_args(kinds[0]):
            raise unknown_name(name, value, typing.get_args(kinds[0]))
        return value
    if typing.get_origin(kinds[0]) is tuple:
        return tuple(_convert(name, item, [float]) for item in _items(name, value))
    for kind in kinds:
        try:
            return _scalar(value, kind)
        except (ValueError, KeyError, OverflowError):
            continue
    raise UserError(f"{name} must be {_KIND_NAMES[kinds[-1]]}; got {value!r}.")


def _items(name: str, value: Any) -> list[Any]:
    if isinstance(value, str):
        items = [item for item in re.split(r"[,\s]+", value.strip("()[] ")) if item]
    else:
        items = list(value) if np.ndim(value) else [value]
    if not items:
        raise UserError(f"{name} needs at least one number.")
    return items


def _scalar(value: Any, kind: type) -> Any:
    if kind is bool:
        return _BOOLEANS[str(value).lower()]
    if kind is str:
        if isinstance(value, str | os.PathLike):
            return os.fspath(value)
    elif isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        number = float(value)
        if kind is float or number == int(number):
            return kind(number)
    raise ValueError(value)


def _unknown_field(name: str) -> UserError:
    section = name.partition(".")[0]
    elsewhere = [known for known in FIELDS if known.endswith("." + name.rpartition(".")[2])]
    siblings = [known for known in FIELDS if known.startswith(section + ".")]
    return unknown_name("config field", name, elsewhere or siblings or FIELDS)
