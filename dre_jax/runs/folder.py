"""A run's folder: its files, its lock, and whether a config may continue in it."""

import contextlib
import dataclasses
import importlib.metadata
import json
import os
import platform
import shutil
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import jax
import numpy as np

from dre_jax import xla
from dre_jax.calibration.stage import Recipe
from dre_jax.config.fields import differences, updated, values_of
from dre_jax.config.loading import CONFIG_FILE_VERSION, read_config
from dre_jax.config.resolved import Resolved
from dre_jax.config.schema import Config, EvalConfig
from dre_jax.errors import UserError
from dre_jax.evaluation.assessment import SEVERAL_TARGETS_VERSION
from dre_jax.files import (
    PathLike,
    errors_naming,
    read_json,
    remove_partial,
    to_json,
    write_json,
    write_text,
)
from dre_jax.inference.ensemble import Ensemble
from dre_jax.inference.model_file import RUN_MODEL_NAME, is_whole, read_image_shape, read_model
from dre_jax.inference.targets import PARTS
from dre_jax.models.adapters import OwnModule
from dre_jax.models.behaviour import OTHER_OUTPUTS, behaves_alike
from dre_jax.models.network import Network
from dre_jax.runs.learnt_file import LearntFile
from dre_jax.training import hardware
from dre_jax.version import __version__

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
_CODE = {
    "module": "Flax module",
    "optimizer": "optimizer",
    "loss": "loss",
    "teacher": "teacher",
    "slices": "choice of slices",
}
# Resolving may change these even when they are given.
_REWRITTEN = ("data.mean", "data.std", "model.stem")
# What runs did before they had these fields.
_EARLIER = {
    "data.keep_copies_together": False,
    "data.layout": "folders",
    "data.pixel_range": "full",
    "data.decoding": 1,
    "data.splitting": 1,
    "model.tokens": "all",
    "model.trunk_precision": "float32",
    "train.keep": "trained",
}
RECORDED = (  # In the results.
    *("discount_wrong_labels", "false_alarms", "soften_unfamiliar"),
    *("risk", "catch", "costs", "guarantee"),
)
_ELSEWHERE = "Choose another folder with --workdir."


class OtherData(UserError):
    """The data, or its splits, are not those of the run."""


class StoredConfig(NamedTuple):
    config: Resolved
    chosen: list[str]  # The fields that the run chose. Version 1 does not say, so they are derived.

    @property
    def choices(self) -> dict[str, Any]:
        return {name: values_of(self.config)[name] for name in self.chosen}


class _File:
    def __init__(self, name: str, is_of_target: bool = False) -> None:
        self.name, self.is_of_target = name, is_of_target

    def __get__(self, folder: "RunFolder", owner: type) -> Path:
        is_apart = self.is_of_target and folder.part is not None
        return folder.path.joinpath(*[PARTS, str(folder.part)] * is_apart, self.name)


@dataclass(frozen=True)
class RunFolder:
    path: Path
    part: int | None = None  # If set, it stands for that one of a run's several targets.

    config = _File("config.json")
    metrics = _File("metrics.jsonl")
    checkpoints = _File("checkpoints")
    predictions = _File("predictions.npz", is_of_target=True)
    mistakes = _File("mistakes.npz", is_of_target=True)
    examples = _File("examples.csv", is_of_target=True)
    model = _File(RUN_MODEL_NAME)
    first_model = _File("first_model.safetensors")  # Only while the masks train.
    report = _File("report.html", is_of_target=True)
    tensorboard = _File("tensorboard")
    results = _File("results.json")  # Written last: it marks the run as finished.

    @classmethod
    def finished(cls, path: PathLike) -> "RunFolder":
        folder = cls(Path(path).expanduser())
        if not (folder.is_finished() and folder.config.exists()):
            raise UserError(f"{path} is not the folder of a finished run.")
        folder.check_whole()
        return folder

    @property
    def learnt(self) -> LearntFile:
        return LearntFile(self.path / "learnt.npz")

    def is_finished(self) -> bool:
        return self.results.exists()

    def read_results(self) -> dict[str, Any]:
        results = read_json(self.results, SEVERAL_TARGETS_VERSION)
        return results if self.part is None else results["targets"][self.part]

    def write_results(self, results: dict[str, Any]) -> None:
        whole = RunFolder(self.path).read_results() if self.part is not None else results
        if self.part is not None:
            whole["targets"][self.part] = results
        write_json(self.results, whole)

    def parts(self, count: int | None = None) -> list["RunFolder"]:
        """One for each target. A finished run knows their ``count``."""
        count = count or len(self.read_results().get("targets", [None]))
        return [self] if count == 1 else [RunFolder(self.path, at) for at in range(count)]

    def is_trained_in_full(self) -> bool:
        """A run that `finish` cut short has results too."""
        return self.is_finished() and "stopped_at" not in self.read_results().get("training", {})

    def is_claimed(self) -> bool:
        """A run that left nothing but its config gives way to another."""
        if not self.config.exists():
            return False
        has_trained = self.read_epochs() or self._has_checkpoint()
        is_ours = "fingerprints" in self._config_file()
        return bool(has_trained or self.is_finished() or self.model.exists() or not is_ours)

    def release(self) -> None:
        """Of a run that has no claim, remove what it left."""
        if self.config.exists():
            shutil.rmtree(self.checkpoints, ignore_errors=True)
            for path in (self.metrics, self.learnt.path, self.first_model, self.config):
                path.unlink(missing_ok=True)

    def lost_stage(self) -> str | None:
        """What must be done again, if a finished run's files were deleted or damaged."""
        if is_whole(self.model):
            files = (path for part in self.parts() for path in (part.predictions, part.mistakes))
            return None if all(map(zipfile.is_zipfile, files)) else "scoring"
        if not self._has_checkpoint():
            raise UserError(
                f"{self.model} is missing or damaged, and the checkpoint that could rebuild it is "
                f"gone. Restore one of them from a copy. Or train anew: {_ELSEWHERE}"
            )
        return "training"

    def stale_stage(self, config: Config | None = None) -> str | None:
        """The first stage of a finished run that ``config`` changes, or that a stop cut short."""
        # The config is written first and the results last, so a stop leaves the two differing.
        stored = self.read_config()
        measured = updated(stored, _settings(self.read_results()))
        for stage in ("scoring", "calibration", "evaluation"):
            if any(differences(each, config or stored, [stage]) for each in (stored, measured)):
                return stage
        return None

    def check_whole(self) -> None:
        if self.is_finished() and self.config.exists() and (stage := self.stale_stage()):
            raise UserError(
                f"{self.path} was stopped while its {stage} was done again, so its results may not "
                f"be its model's. Run dre-jax finish {self.path}."
            )

    def read_model(self, module: OwnModule | None = None) -> Ensemble:
        if not self.model.exists():
            advice = " Run its command again, or dre-jax finish." if self.config.exists() else ""
            if self.first_model.exists():
                advice += f" Until then, {self.first_model} can be used."
            raise UserError(
                f"{self.path} holds no finished run: it has no {self.model.name}.{advice}"
            )
        results = self.read_results() if self.is_finished() else None
        return Ensemble(**vars(read_model(self.model, module)), results=results)

    def read_image_shape(self) -> tuple[int, ...]:
        return read_image_shape(self.model)

    def read_config(self) -> Resolved:
        self._config_file()  # For its errors: a file of fields is no run's.
        values = values_of(config := read_config(self.config))
        return Resolved.of(
            updated(config, {n: v for n, v in _EARLIER.items() if values[n] is None})
        )

    def read_stored_config(self) -> StoredConfig | None:
        if not self.is_claimed():
            return None
        return StoredConfig(self.read_config(), self._config_file().get("chosen", []))

    def read_fingerprints(self) -> dict[str, Any]:
        return self._config_file()["fingerprints"]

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
            remove_partial(self.path)
            yield
        finally:
            lock.release()

    def check_empty(self) -> None:
        if self.config.exists():
            return
        ours = (self.metrics, self.checkpoints, self.predictions, self.model, self.report)
        if taken := [path.name for path in (*ours, self.results) if path.exists()]:
            raise UserError(f"{self.path} already holds {', '.join(taken)}. {_ELSEWHERE}")

    def check_same_training(self, config: Config) -> None:
        """Fields that are still open are passed over."""
        changed = differences(self.read_config(), config, ["training"])
        is_open = not isinstance(config, Resolved)
        self._refuse(
            f"{name} was {old!r} and is now {new!r}"
            for name, (old, new) in changed.items()
            if not (is_open and (new is None or name in _REWRITTEN))
        )

    def check_same_data(self, fingerprint: str) -> None:
        if self.read_fingerprints()["data"] != fingerprint:
            source = self.read_config().data.name
            self._refuse([f"its images, labels or splits (from {source}) differ"], OtherData)

    def check_same_code(self, fingerprints: Mapping[str, Any], network: Network) -> None:
        stored = self.read_fingerprints()
        self._refuse(
            f"its {_CODE[key]} differs"
            for key in fingerprints.keys() & _CODE
            if not _is_same(stored.get(key), fingerprints[key])
        )
        if not behaves_alike(stored.get("module_outputs"), network):
            self._refuse([f"its Flax module differs. {OTHER_OUTPUTS.rstrip('.')}"])

    def write_config(
        self, config: Resolved, chosen: Collection[str], fingerprints: Mapping[str, Any]
    ) -> None:
        versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
        origin = {
            "versions": {"dre_jax": __version__, "python": platform.python_version()} | versions,
            "device": xla.device_name(),
            "precision": hardware.precision_used(config.train, jax.devices()[0]),
        }
        content = {
            "format_version": CONFIG_FILE_VERSION,
            "config": dataclasses.asdict(config),
            "chosen": sorted(chosen),
            "fingerprints": fingerprints,
        }
        write_json(self.config, (self._config_file() if self.config.exists() else origin) | content)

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
        with errors_naming(self.metrics), self.metrics.open("a", encoding="utf-8") as file:
            file.write(to_json(record) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def _has_checkpoint(self) -> bool:
        from dre_jax.training import checkpoints  # Orbax would slow the start of a prediction.

        return checkpoints.has_any(self.checkpoints)

    def _config_file(self) -> dict[str, Any]:
        return read_json(self.config, CONFIG_FILE_VERSION)

    def _refuse(self, causes: Iterable[str], kind: type[UserError] = UserError) -> None:
        if listed := "; ".join(causes):
            raise kind(f"{self.path} holds a different run: {listed}. {_ELSEWHERE}")


def _settings(results: Mapping[str, Any]) -> dict[str, Any]:
    """The config's fields that results were made with, as far as they say."""
    results = results.get("targets", [results])[0]
    test = results["test"]
    fields = {name: test["ensemble"][name] for name in Recipe._fields} | {"bins": results["bins"]}
    fields |= {"coverage": test["conformal"]["target"]} if test["conformal"] else {}
    fields |= {name: getattr(EvalConfig, name) for name in RECORDED} | results.get("settings", {})
    return {f"eval.{name}": value for name, value in fields.items()}


def _is_same(stored: Any, current: Any) -> bool:
    if not (isinstance(stored, list) and isinstance(current, list)):
        return bool(stored == current)
    return np.allclose(np.array(stored, float), current, rtol=1e-4, atol=0, equal_nan=True)
