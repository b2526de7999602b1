"""A run's folder: its files, its lock, and whether a config may continue in it."""

import contextlib
import dataclasses
import importlib.metadata
import json
import os
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import flax.linen as nn

import dre_jax
from dre_jax.config.fields import differences
from dre_jax.config.loading import CONFIG_FILE_VERSION, read_config
from dre_jax.config.schema import Config
from dre_jax.errors import UserError
from dre_jax.evaluation.figures import RESULTS_VERSION
from dre_jax.files import PathLike, read_json, to_json, write_json, write_text
from dre_jax.inference.ensemble import Ensemble
from dre_jax.inference.model_file import load_model
from dre_jax.training import hardware

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
_ELSEWHERE = "Choose another folder with --workdir."


class _File:
    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, folder: "RunFolder", owner: type) -> Path:
        return folder.path / self.name


@dataclass(frozen=True)
class RunFolder:
    path: Path

    config = _File("config.json")
    metrics = _File("metrics.jsonl")
    checkpoints = _File("checkpoints")
    predictions = _File("predictions.npz")
    mistakes = _File("mistakes.npz")
    model = _File("model.safetensors")
    report = _File("report.html")
    tensorboard = _File("tensorboard")
    results = _File("results.json")  # Written last: it marks the run as finished.

    @classmethod
    def finished(cls, path: PathLike) -> "RunFolder":
        folder = cls(Path(path).expanduser())
        if not (folder.is_finished() and folder.config.exists()):
            raise UserError(f"{path} is not the folder of a finished run.")
        return folder

    def is_finished(self) -> bool:
        return self.results.exists()

    def read_results(self) -> dict[str, Any]:
        return read_json(self.results, RESULTS_VERSION)

    def read_model(self, module: nn.Module | None = None) -> Ensemble:
        if not self.model.exists():
            advice = " Run its command again to finish it." if self.config.exists() else ""
            raise UserError(
                f"{self.path} holds no finished run: it has no {self.model.name}.{advice}"
            )
        results = self.read_results() if self.is_finished() else None
        return dataclasses.replace(load_model(self.model, module), results=results)

    def read_config(self) -> Config:
        return read_config(self.config)

    def read_fingerprints(self) -> dict[str, str | None]:
        return read_json(self.config, CONFIG_FILE_VERSION)["fingerprints"]

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder. The system drops the lock when its process dies."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / ".lock", blocking=False)
            lock.acquire()
        except filelock.Timeout:
            raise UserError(
                f"Another run is live in {self.path}. Wait for it, or stop it. {_ELSEWHERE}"
            ) from None
        except OSError as error:
            raise UserError(
                f"Cannot write in {self.path}: {error.strerror}. {_ELSEWHERE}"
            ) from None
        try:
            yield
        finally:
            lock.release()

    def check_same_run(self, config: Config, fingerprints: dict[str, str | None]) -> None:
        """Refuse a folder that holds anything but this very run."""
        if not self.config.exists():
            ours = (self.metrics, self.checkpoints, self.predictions, self.model, self.report)
            if taken := [path.name for path in (*ours, self.results) if path.exists()]:
                raise UserError(f"{self.path} already holds {', '.join(taken)}. {_ELSEWHERE}")
            return
        stored, stored_config = self.read_fingerprints(), self.read_config()
        causes = [
            f"{name} was {old!r} and is now {new!r}"
            for name, (old, new) in differences(stored_config, config).items()
        ]
        if stored["data"] != fingerprints["data"]:
            # Other data changes the measured normalisation too, which would only distract.
            causes = [cause for cause in causes if not cause.startswith(("data.mean", "data.std"))]
            causes.append(f"its images, labels or splits (from {stored_config.data.name}) differ")
        for key, title in (("module", "Flax module"), ("teacher", "teacher")):
            if stored.get(key) != fingerprints[key]:
                causes.append(f"its {title} differs")
        if causes:
            raise UserError(f"{self.path} holds a different run: {'; '.join(causes)}. {_ELSEWHERE}")

    def write_config(self, config: Config, fingerprints: dict[str, str | None]) -> None:
        versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
        content = {
            "format_version": CONFIG_FILE_VERSION,
            "config": dataclasses.asdict(config),
            "fingerprints": fingerprints,
            "versions": {"dre_jax": dre_jax.__version__, "python": platform.python_version()}
            | versions,
            "device": hardware.device_name(),
            "precision": hardware.compute_dtype(config.train.precision).name,
        }
        write_json(self.config, content)

    def read_epochs(self) -> list[dict[str, Any]]:
        records = []
        for line in self.metrics.read_bytes().splitlines() if self.metrics.exists() else []:
            with contextlib.suppress(ValueError):  # A crash can leave half a line.
                records.append(json.loads(line))
        return records

    def keep_epochs(self, last: int) -> None:
        """Forget the epochs after ``last``, which are about to be trained again."""
        kept = [record for record in self.read_epochs() if record["epoch"] <= last]
        write_text(self.metrics, "".join(to_json(record) + "\n" for record in kept))

    def append_epoch(self, record: dict[str, Any]) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(to_json(record) + "\n")
            file.flush()
            os.fsync(file.fileno())
