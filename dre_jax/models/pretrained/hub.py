"""A published network's files, from the Hugging Face Hub or a folder."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from dre_jax.errors import UserError

_WEIGHTS = "model.safetensors"
_SHARDS = f"{_WEIGHTS}.index.json"
FAST_NETWORK = "facebook/dinov2-small"
STRONG_NETWORK = "google/siglip2-base-patch16-224"
# The commits that our results were measured with.
_PINNED = {
    FAST_NETWORK: "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    STRONG_NETWORK: "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
}


class Files(NamedTuple):
    name: str  # On the Hub, or a folder's absolute path.
    revision: str  # The Hub's commit, or a digest of a folder's weights.

    def path(self, file: str) -> Path:
        if not is_folder(self.name):
            return _download(self.name, file, self.revision)
        path = Path(self.name, file)
        if not path.is_file():
            raise UserError(f"{self.name} has no {file}, which model.pretrained needs.")
        return path

    def json(self, file: str) -> Any:
        path = self.path(file)
        content = path.read_bytes()
        try:
            return json.loads(content)
        except ValueError as error:
            raise UserError(f"{path} is not JSON: {error}") from None

    def weight_files(self) -> list[Path]:
        try:
            return [self.path(_WEIGHTS)]
        except UserError as error:
            try:
                shards = sorted(set(self.json(_SHARDS)["weight_map"].values()))
            except UserError:
                raise error from None
        return [self.path(Path(shard).name) for shard in shards]

    def tensors(self) -> dict[str, np.ndarray]:
        tensors: dict[str, np.ndarray] = {}
        for path in self.weight_files():
            try:
                with safetensors.safe_open(path, "numpy") as file:
                    wanted = (name for name in file.keys() if not name.startswith("text_model."))  # noqa: SIM118
                    tensors |= {name: file.get_tensor(name) for name in wanted}
            except safetensors.SafetensorError as error:
                raise UserError(
                    f"{path} is truncated or damaged ({error}). Fetch it again."
                ) from None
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
        config = _download(name, "config.json", revision or _PINNED.get(name))
        return Files(name, config.parent.name)
    if not Path(name).is_dir():
        raise UserError(f"model.pretrained takes a folder or a Hub name; {name} is no folder.")
    digest = hashlib.sha256()
    for path in Files(name, "").weight_files():
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    if revision not in (None, digest.hexdigest()[:40]):
        raise UserError(f"The weights in {name} are not those of model.revision, {revision}.")
    return Files(name, digest.hexdigest()[:40])


def _download(name: str, file: str, revision: str | None) -> Path:
    import huggingface_hub  # Runs from scratch do without it.

    try:
        return Path(huggingface_hub.hf_hub_download(name, file, revision=revision))
    except Exception as error:  # Its kinds differ between releases and HTTP libraries.
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise UserError(
            f"{name} is no folder here, and its {file} cannot be had from the Hugging Face Hub "
            f"({cause}). Try again once the Hub answers and HF_HOME can be written; or copy the "
            "network here and set model.pretrained=FOLDER; or train from scratch, far less "
            "accurately, with --config auto."
        ) from None
