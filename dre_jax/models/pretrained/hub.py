"""A published network's files, from the Hugging Face Hub or a folder."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from dre_jax.errors import UserError

WEIGHTS = "model.safetensors"


class Unreachable(UserError):
    """The Hub gives no such file, and its cache on this machine has none."""


class Files(NamedTuple):
    name: str  # On the Hub, or a folder's absolute path.
    revision: str  # The Hub's commit, or a digest of a folder's weights.

    def path(self, file: str) -> Path:
        if not is_folder(self.name):
            return _download(self.name, file, self.revision)
        if not (path := Path(self.name, file)).is_file():
            raise UserError(f"{self.name} has no {file}, which model.pretrained needs.")
        return path

    def json(self, file: str) -> Any:
        try:
            return json.loads((path := self.path(file)).read_bytes())
        except ValueError as error:
            raise UserError(f"{path} is not JSON: {error}") from None

    def tensors(self) -> dict[str, np.ndarray]:
        try:
            tensors = safetensors.numpy.load_file(path := self.path(WEIGHTS))
        except safetensors.SafetensorError as error:
            raise UserError(f"{path} is truncated or damaged ({error}). Fetch it again.") from None
        return {name: tensor.astype(np.float32, copy=False) for name, tensor in tensors.items()}


def is_folder(name: str) -> bool:
    return Path(name).is_absolute()


def absolute_name(name: str) -> str:
    """A folder's absolute path. Any other name is the Hub's."""
    path = Path(name).expanduser()
    return str(path.absolute()) if path.exists() or name.startswith((".", "~")) else name


def locate(name: str, revision: str | None = None) -> Files:
    """``revision`` is a branch, tag or commit on the Hub. A folder has only what it holds."""
    if not is_folder(name):
        return Files(name, _download(name, "config.json", revision).parent.name)
    if not Path(name).is_dir():
        raise UserError(f"model.pretrained takes a folder or a Hub name; {name} is no folder.")
    with Files(name, "").path(WEIGHTS).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:40]
    if revision not in (None, digest):
        raise UserError(f"The weights in {name} are not those of model.revision, {revision}.")
    return Files(name, digest)


def _download(name: str, file: str, revision: str | None) -> Path:
    import huggingface_hub  # Runs from scratch do without it.

    try:
        return Path(huggingface_hub.hf_hub_download(name, file, revision=revision))
    except Exception as error:  # Its kinds differ between releases and HTTP libraries.
        cause = str(error).strip().partition("\n")[0]
        raise Unreachable(
            f"model.pretrained is {name}, which is no folder here, and its {file} cannot be had "
            f"from the Hugging Face Hub: {cause}"
        ) from None
