"""Reading configs: from files, presets and flat dictionaries such as ``{"train.epochs": 3}``."""

import dataclasses
import functools
import os
import re
import runpy
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
import pydantic
from ml_collections import ConfigDict

from dre_jax import migrations
from dre_jax.config.own_code import users_file
from dre_jax.config.schema import Config, stage_of
from dre_jax.errors import UserError, unknown_name
from dre_jax.files import PathLike, check_version, parse_json

AnyConfig = TypeVar("AnyConfig", bound=Config)
_PLAINER = {
    "a valid integer": "a whole number",
    "a valid boolean": "true or false",
    "a valid tuple": "a list of at least one value",
}
STAGES = ("training", "scoring", "calibration", "evaluation")
CONFIG_FILE_VERSION = 3

ConfigLike: TypeAlias = ConfigDict | Mapping[str, Any] | PathLike | None


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Dotted names for the leaves of nested dictionaries or ConfigDicts."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        if hasattr(value, "items"):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def values_of(config: Config) -> dict[str, Any]:
    return flatten(dataclasses.asdict(config))


DEFAULTS = values_of(Config())


def updated(config: AnyConfig, values: Mapping[str, Any]) -> AnyConfig:
    """``config`` with the named fields set. Values may be text, as on the command line."""
    for name, value in values.items():
        section, _, leaf = name.rpartition(".")
        change = {leaf: checked(name, value)}
        if section:
            change = {section: dataclasses.replace(getattr(config, section), **change)}
        config = dataclasses.replace(config, **change)
    return config


def differences(
    first: Config, second: Config, stages: Collection[str] = STAGES
) -> dict[str, tuple[Any, Any]]:
    """The fields of those stages that differ, with both values."""
    new = values_of(second)
    return {
        name: (old, new[name])
        for name, old in values_of(first).items()
        if old != new[name] and stage_of(name) in stages
    }


def checked(name: str, value: Any) -> Any:
    """``value`` in the type of the field ``name``, if it is in the field's range."""
    return validated(name, _type_of(name), _as_meant(name, value))


def validated(name: str, kind: Any, value: Any) -> Any:
    try:
        return _adapter(kind).validate_python(value)
    except pydantic.ValidationError as failure:
        errors = failure.errors()
    choices = re.findall(r"'(\w+)'", str(errors[-1].get("ctx", {}).get("expected", "")))
    if choices and (len(errors) == 1 or str(value).isalpha()):
        raise unknown_name(name, value, choices)
    wanted = re.sub(r"^(Value error,|Input should be) |, (unable|got) .*", "", errors[0]["msg"])
    raise UserError(f"{name} must be {_PLAINER.get(wanted, wanted)}; got {value!r}.")


def _as_meant(name: str, value: Any) -> Any:
    """Of what the command line, NumPy and pathlib give."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if value is None or (isinstance(value, str) and value.lower() in ("none", "null")):
        return None
    if name == "data.corrections":  # Paths may hold commas.
        paths = tuple(map(str, value if np.ndim(value) else [value]))
        return paths[0] if len(paths) == 1 else paths or None
    kind = str(_type_of(name))
    if isinstance(value, os.PathLike) or (isinstance(value, bool) and "bool" not in kind):
        return str(value)
    if "tuple" in kind and not ("Literal" in kind and str(value).isalpha()):
        items = (
            re.findall(r"[^][(),\s]+", value)
            if isinstance(value, str)
            else np.ravel(value).tolist()
        )
        return items or value
    if "int | float" in kind:  # A size of 1.0 is all examples, and 1 is one.
        return 1.0 if str(value).rstrip("0") == "1." else str(value)
    return value


def _type_of(name: str) -> Any:
    if name not in DEFAULTS:
        section, _, leaf = name.rpartition(".")
        elsewhere = [known for known in DEFAULTS if known.endswith(f".{leaf}")]
        siblings = [known for known in DEFAULTS if known.startswith(f"{section}.")]
        raise unknown_name("config field", name, elsewhere or siblings or DEFAULTS)
    return functools.reduce(lambda kind, part: kind.__annotations__[part], name.split("."), Config)


_adapter = functools.cache(pydantic.TypeAdapter)


def get_config(source: ConfigLike = None) -> ConfigDict:
    """A config with every field, to edit and then pass to `fit` or return from a config file.

    Args:
        source: A preset's name, a config file, a run's ``config.json``, or a dictionary of some
            fields. Fields that it leaves out take their defaults, which make a DRE. The preset
            ``auto`` is the recipe that `fit` uses when no method is chosen.

    >>> config = get_config("cifar10")
    >>> config.method.lams
    (inf, 10.0, 500.0)
    """
    return ConfigDict(dataclasses.asdict(read_config(source)), type_safe=False)


def read_config(source: ConfigLike, overrides: Mapping[str, Any] | None = None) -> Config:
    return updated(Config(), given_fields(source) | dict(overrides or {}))


def given_fields(source: ConfigLike) -> dict[str, Any]:
    """The fields that ``source`` sets, by dotted name and not yet checked."""
    values: Any = {} if source is None else source
    if isinstance(values, str | os.PathLike):
        values = _read_file(locate(os.fspath(values), presets(), "preset"))
    if not hasattr(values, "items"):
        raise UserError(
            f"A config is a ConfigDict, a dictionary, a preset's name or a file; got {values!r}."
        )
    return flatten(values)


def presets(subfolder: str = "") -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # The wheel holds configs/ as presets/; a checkout has it beside the package.
    folder = package / "presets" if (package / "presets").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted((folder / subfolder).glob("[!_]*.py"))}


def locate(name: str, known: Mapping[str, Path], kind: str) -> Path:
    """The file of a known name, or the path itself."""
    path = Path(name).expanduser()
    if name in known:
        return known[name]
    if path.is_file():
        return path
    if path.stem in known and not path.is_dir():
        raise UserError(f"There is no config file {name}. For the {kind}, write {path.stem}.")
    if path.suffix or len(path.parts) > 1:
        raise UserError(f"There is no config file {name}. Built in are: {', '.join(known)}.")
    raise unknown_name(kind, name, known)


def call_config_file(path: Path, **arguments: Any) -> Any:
    """What the file's ``get_config`` returns. Like a script, it may import its neighbours."""
    with users_file(path):
        function = runpy.run_path(str(path)).get("get_config")
        values = function(**arguments) if callable(function) else None
    if values is None:
        raise UserError(f"The config {path} must define get_config() and return a config from it.")
    return values


def _read_file(path: Path) -> Any:
    if path.suffix.lower() != ".json":
        return call_config_file(path)
    content = parse_json(path)
    if not (isinstance(content, dict) and "format_version" in content):
        return content  # The fields themselves.
    check_version(path, content["format_version"], CONFIG_FILE_VERSION)
    if "config" not in content:
        raise UserError(f"{path} is not a run's config.json.")
    return migrations.run_config(content)["config"]
