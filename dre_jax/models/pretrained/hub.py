"""A published network's files, from the Hugging Face Hub or a folder."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from dre_jax.errors import UserError

_WEIGHTS = "model.safetensors"
_SHARDS = f"{_WEIGHTS}.index.json"
# The commit of the default network that our results were measured with.
_PINNED = {"facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056"}


class Unreachable(UserError):
    """The Hub does not answer, and its cache on this machine lacks the file."""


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
        content = (path := self.path(file)).read_bytes()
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
                tensors |= safetensors.numpy.load_file(path)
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
        try:
            config = _download(name, "config.json", revision or _PINNED.get(name))
        except UserError:
            if revision or not (other := _cached(name, "config.json", None)):
                raise
            config = other  # Another commit is far better than no network.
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


def _cached(name: str, file: str, revision: str | None) -> Path | None:
    import huggingface_hub  # Runs from scratch do without it.

    try:
        path = huggingface_hub.try_to_load_from_cache(name, file, revision=revision)
    except ValueError:  # No name that the Hub could have.
        return None
    return Path(path) if isinstance(path, str) else None


def _download(name: str, file: str, revision: str | None) -> Path:
    import huggingface_hub as hub

    cached = _cached(name, file, revision)
    if cached and re.fullmatch("[0-9a-f]{40}", revision or ""):
        return cached
    try:
        # A download would try again for half a minute before it gave up.
        hub.get_hf_file_metadata(hub.hf_hub_url(name, file, revision=revision))
        return Path(hub.hf_hub_download(name, file, revision=revision))
    except Exception as error:  # Its kinds differ between releases and HTTP libraries.
        if cached:
            return cached
        lines = (line for line in str(error).splitlines() if not line.startswith(("Please", "If ")))
        cause = " ".join(" ".join(lines).split()) or type(error).__name__
        missing = (hub.errors.RepositoryNotFoundError, hub.errors.RevisionNotFoundError)
        kind = UserError if isinstance(error, missing) else Unreachable
        raise kind(
            f"{name} is no folder here, and its {file}"
            + (f" at the revision {revision}" if revision else "")
            + f" cannot be had from the Hugging Face Hub: {cause}"
        ) from None
