"""model.safetensors: a whole ensemble without code. docs/files.md describes the format."""

import collections
import dataclasses
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import flax.linen as nn
import numpy as np
import safetensors
import safetensors.numpy

from dre_jax.calibration import Calibrator, ConformalSets
from dre_jax.calibration.abstention import Abstention
from dre_jax.data.preprocess import Preprocessing
from dre_jax.errors import UserError, abbreviated
from dre_jax.files import atomic_write, check_version, to_json
from dre_jax.inference.ensemble import Ensemble
from dre_jax.inference.packing import pack, unpack
from dre_jax.models.backbones import BACKBONES, Backbone
from dre_jax.models.network import LOGIT_SCALE, Network, Variables

FORMAT_VERSION = 1


def save_model(ensemble: Ensemble, path: Path) -> None:
    with atomic_write(path) as file:
        file.write(serialise(ensemble))


def serialise(ensemble: Ensemble) -> bytes:
    tensors = {
        f"{index}/{name}/{part}": np.ascontiguousarray(array)
        for index, member in enumerate(ensemble.members)
        for name, whole in _named(member).items()
        for part, array in pack(whole).items()
    }
    header = to_json(
        {
            "backbone": ensemble.backbone and ensemble.backbone._asdict(),
            "module": type(ensemble.network.module).__name__,
            "members": len(ensemble.members),
            "shapes": {name: array.shape for name, array in _named(ensemble.members[0]).items()},
            "preprocessing": dataclasses.asdict(ensemble.network.preprocess),
            "class_names": ensemble.class_names,
            "calibrator": ensemble.calibrator.to_dict(),
            "conformal": ensemble.conformal and ensemble.conformal.to_dict(),
            "abstention": ensemble.abstention and ensemble.abstention._asdict(),
        }
    )
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "dre_jax": header,
        "sha256": _checksum(header, tensors),
    }
    return safetensors.numpy.save(tensors, metadata)


def load_model(path: Path, module: nn.Module | None = None) -> Ensemble:
    header, tensors = _read(path)
    backbone = header["backbone"] and Backbone(**header["backbone"])
    if module is None and backbone is None:
        raise UserError(
            f"{path} was trained on your own Flax module, {header['module']}, and holds no code. "
            f"Load it from Python: dre_jax.load(path, module={header['module']}(...))."
        )
    if module is None and backbone.name not in BACKBONES:
        raise UserError(f"{path} needs the backbone {backbone.name!r}. Upgrade dre_jax to open it.")
    stored = header["preprocessing"]
    shape, mean, std = (tuple(stored[key]) for key in ("image_shape", "mean", "std"))
    preprocess = Preprocessing(shape, mean, std, stored["crop_size"])
    class_names = tuple(header["class_names"])
    network = Network(backbone.build() if module is None else module, preprocess, len(class_names))
    shapes = {name: tuple(shape) for name, shape in header["shapes"].items()}
    if module is not None:
        _check_module(network, shapes, path)
    return Ensemble(
        network,
        backbone,
        _members(header["members"], shapes, tensors),
        class_names,
        Calibrator.from_dict(header["calibrator"]),
        header["conformal"] and ConformalSets.from_dict(header["conformal"]),
        header["abstention"] and Abstention(**header["abstention"]),
    )


def _read(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if "dre_jax" not in metadata:
                raise UserError(f"{path} is a safetensors file, but not a dre_jax model.")
            version = metadata.get("format_version", "")
            check_version(path, int(version) if version.isdecimal() else None, FORMAT_VERSION)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(
            f"{path} is truncated, or not a model file ({error}). Copy it again."
        ) from None
    if metadata.get("sha256") != _checksum(metadata["dre_jax"], tensors):
        raise UserError(f"{path} fails its checksum: it was altered or damaged. Copy it again.")
    return json.loads(metadata["dre_jax"]), tensors


def _members(
    count: int, shapes: Mapping[str, tuple[int, ...]], tensors: Mapping[str, np.ndarray]
) -> list[Variables]:
    parts: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)
    for key, array in tensors.items():
        owner, _, part = key.rpartition("/")
        parts[owner][part] = array
    members = [Variables({}, {}) for _ in range(count)]
    for index, member in enumerate(members):
        for name, shape in shapes.items():
            collection, _, path = name.partition("/")
            getattr(member, collection)[path] = unpack(parts[f"{index}/{name}"], shape)
    return members


def _check_module(network: Network, stored: Mapping[str, tuple[int, ...]], path: Path) -> None:
    network.check()
    own = {name: array.shape for name, array in _named(network.shapes).items()}
    names = {*own, *stored} - {f"params/{LOGIT_SCALE}"}
    if differing := sorted(name for name in names if own.get(name) != stored.get(name)):
        raise UserError(
            f"The module is not the one that {path} was trained on. These arrays are missing or "
            f"have another shape: {abbreviated(differing, 5)}."
        )


def _named(member: Variables) -> dict[str, Any]:
    return {
        f"{collection}/{path}": arrays[path]
        for collection, arrays in member._asdict().items()
        for path in arrays
    }


def _checksum(header: str, tensors: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(header.encode())
    for name, array in sorted(tensors.items()):
        digest.update(f"{name} {array.dtype} {array.size}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
