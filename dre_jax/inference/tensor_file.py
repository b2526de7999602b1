"""Safetensors files with a header, a version and a checksum, and arrays packed for them."""

import hashlib
import json
import math
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from dre_jax.errors import UserError
from dre_jax.files import check_version, to_json


class DamagedFile(UserError):
    pass


class TensorFormat(NamedTuple):
    title: str  # For messages.
    key: str  # Of the header in the metadata. It tells one format from another.
    version: int

    def serialise(self, header: Mapping[str, Any], tensors: dict[str, np.ndarray]) -> bytes:
        text = to_json(header)
        metadata = {"format_version": str(self.version), "sha256": checksum(text, tensors)}
        return safetensors.numpy.save(tensors, metadata | {self.key: text})

    def describes(self, path: Path) -> bool:
        """Whether the file says that it has this format."""
        try:
            with safetensors.safe_open(path, "numpy") as file:
                return self.key in (file.metadata() or {})
        except (safetensors.SafetensorError, OSError):
            return False

    def read(self, path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        try:
            with safetensors.safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                if self.key not in metadata:
                    raise UserError(
                        f"{path} is a safetensors file, but not a dre_jax {self.title}."
                    )
                version = metadata.get("format_version", "")
                check_version(path, int(version) if version.isdecimal() else None, self.version)
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (safetensors.SafetensorError, OSError) as error:
            raise DamagedFile(
                f"{path} is truncated, or not a {self.title} ({error}). Copy it again."
            ) from None
        if metadata.get("sha256") != checksum(metadata[self.key], tensors):
            raise DamagedFile(
                f"{path} fails its checksum: it was altered or damaged. Copy it again."
            )
        return json.loads(metadata[self.key]), tensors


def checksum(header: str, tensors: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(header.encode())
    for name, array in sorted(tensors.items()):
        digest.update(f"{name} {array.dtype} {array.size}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def pack(array: np.ndarray, may_halve: bool = False) -> dict[str, np.ndarray]:
    """Lossless parts: ``positions`` if some values are 0, then ``values`` or their ``signs``.

    A kernel of 8 bits has ``steps`` and ``scales`` instead.
    """
    values: np.ndarray = np.asarray(array, np.float32).ravel()
    if may_halve and np.ndim(array) > 1:
        steps, scales = in_8_bits(np.asarray(array))
        if np.array_equal(steps * scales, array):
            return {"steps": steps, "scales": scales}
    parts = {}
    if not values.all():
        # The bits are independent, so Huffman codes alone beat looking for repeats.
        deflate = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
        bits = np.packbits(values != 0).tobytes()
        parts["positions"] = np.frombuffer(deflate.compress(bits) + deflate.flush(), np.uint8)
        values = values[values != 0]
    if values.size > 1 and np.all(np.abs(values) == np.abs(values[0])):
        return parts | {"magnitude": np.abs(values[:1]), "signs": np.packbits(values < 0)}
    if may_halve and np.abs(values).max(initial=0) <= np.finfo(np.float16).max:
        halved = values.astype(np.float16)
        values = halved if np.array_equal(halved, values) else values
    return parts | {"values": values}


def common_array(arrays: Sequence[np.ndarray]) -> np.ndarray | None:
    """An array without zeros of which all these are masked copies, if there is one."""
    common = np.ones_like(arrays[0])
    for array in arrays:
        common = np.where(array != 0, array, common)
    is_common = all(np.all((array == 0) | (array == common)) for array in arrays)
    return common if is_common else None


def kept_places(parts: Mapping[str, np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    if "positions" not in parts:
        return np.ones(shape, bool)
    size = math.prod(shape)
    bits = zlib.decompressobj().decompress(parts["positions"].tobytes(), size // 8 + 1)
    return np.unpackbits(np.frombuffer(bits, np.uint8), count=size).view(bool).reshape(shape)


def unpack(parts: Mapping[str, np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    if "steps" in parts:
        return parts["steps"] * parts["scales"]
    array = np.zeros(shape, np.float32)
    kept = kept_places(parts, shape)
    if "signs" in parts:
        negative = np.unpackbits(parts["signs"], count=int(kept.sum()))
        array[kept] = np.where(negative, -parts["magnitude"], parts["magnitude"])
    else:
        array[kept] = parts["values"]
    return array


def in_8_bits(kernel: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Whole steps, and each output's scale. Their product is near the kernel."""
    scales = np.abs(kernel).max(axis=tuple(range(kernel.ndim - 1)), keepdims=True) / 127
    scales = scales.astype(np.float32).view(np.uint32) & ~np.uint32(255)  # Products are exact.
    scales = scales.view(np.float32)
    return np.round(kernel / np.where(scales, scales, 1)).astype(np.int8), scales
