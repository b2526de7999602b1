"""A safetensors file with a JSON header, a format version and a checksum."""

import hashlib
import json
from collections.abc import Mapping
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
