"""A run's folder: its files, its lock, and whether a config may continue in it."""

import contextlib
import dataclasses
import importlib.metadata
import platform
import shutil
import warnings
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from dre_jax import migrations, xla
from dre_jax.calibration.stage import Recipe
from dre_jax.config.fields import CONFIG_FILE_VERSION, differences, read_config, updated, values_of
from dre_jax.config.schema import Config, EvalConfig, Resolved
from dre_jax.errors import DreWarning, UserError
from dre_jax.files import (
    PathLike,
    read_json,
    read_json_lines,
    remove_partial,
    to_json,
    write_json,
    write_text,
)
from dre_jax.inference.engines import check_engine
from dre_jax.inference.ensemble import Ensemble
from dre_jax.inference.model_file import RUN_MODEL_NAME, is_whole, read_model
from dre_jax.inference.prediction import PARTS
from dre_jax.models.adapters import OwnModule
from dre_jax.models.behaviour import OTHER_OUTPUTS, behaves_alike
from dre_jax.models.network import Network
from dre_jax.optional import reports
from dre_jax.runs.manifest import Manifest
from dre_jax.version import __version__

RESULTS_VERSION = 2

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
_CODE = {
    "data": "data",
    "module": "Flax module",
    "method": "method",
    "optimizer": "optimizer",
    "loss": "loss",
    "teacher": "teacher",
    "slices": "choice of slices",
}
# Resolving may change these even when they are given.
_REWRITTEN = ("data.mean", "data.std", "model.stem")
RECORDED = (  # In the results.
    *("discount_wrong_labels", "false_alarms"),
    *("risk", "catch", "costs", "guarantee"),
)
_ELSEWHERE = "Choose another folder with --workdir."


class OtherData(UserError):
    """The data, or its splits, are not those of the run."""


class _File:
    def __init__(self, name: str, is_of_target: bool = False) -> None:
        self.name = name
        self.is_of_target = is_of_target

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
    manifest = _File("learnt.npz")
    log = _File("log.txt")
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

    def is_finished(self) -> bool:
        return self.results.exists()

    def read_results(self) -> dict[str, Any]:
        results = migrations.results(read_json(self.results, RESULTS_VERSION))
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
        is_ours = "fingerprints" in self.read_config_file()
        return bool(has_trained or self.is_finished() or self.model.exists() or not is_ours)

    def release(self) -> None:
        """Of a run that has no claim, remove what it left."""
        if self.config.exists():
            shutil.rmtree(self.checkpoints, ignore_errors=True)
            for path in (self.metrics, self.manifest, self.config):
                path.unlink(missing_ok=True)

    def lost_stage(self) -> str | None:
        """What must be done again, if a finished run's files were deleted or damaged."""
        if is_whole(self.model):
            files = [part.predictions for part in self.parts()]
            files += [part.mistakes for part in self.parts() if reports()]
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
            raise UserError(
                f"{self.path} holds no finished run: it has no {self.model.name}.{advice}"
            )
        results = self.read_results() if self.is_finished() else None
        return Ensemble(**vars(read_model(self.model, module)), results=results)

    def read_config_file(self) -> dict[str, Any]:
        content = read_json(self.config, CONFIG_FILE_VERSION)
        if "config" not in content:
            raise UserError(f"{self.config} is not a run's config.json.")
        return migrations.run_config(content)

    def read_config(self) -> Resolved:
        return Resolved.of(read_config(self.read_config_file()["config"]))

    def read_choices(self) -> dict[str, Any]:
        """The fields that the run chose when it began."""
        chosen = self.read_config_file()["chosen"]
        return {
            name: value for name, value in values_of(self.read_config()).items() if name in chosen
        }

    def read_fingerprints(self) -> dict[str, Any]:
        return self.read_config_file()["fingerprints"]

    def read_manifest(self) -> Manifest:
        return Manifest.read(self.manifest)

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
        taken = [path.name for path in (*ours, self.results) if path.exists()]
        if taken:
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
        self,
        config: Resolved,
        chosen: Collection[str],
        fingerprints: Mapping[str, Any],
        precision: str,
    ) -> None:
        versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
        origin = {
            "srgb": True,
            "versions": {"dre_jax": __version__, "python": platform.python_version()} | versions,
            "device": xla.device_name(),
            "precision": precision,
        }
        content = {
            "format_version": CONFIG_FILE_VERSION,
            "config": dataclasses.asdict(config),
            "chosen": sorted(chosen),
            "fingerprints": fingerprints,
        }
        write_json(
            self.config, (self.read_config_file() if self.config.exists() else origin) | content
        )

    def read_epochs(self) -> list[dict[str, Any]]:
        return read_json_lines(self.metrics)

    def keep_epochs(self, last: int) -> None:
        """Forget the epochs after ``last``, which are about to be trained again."""
        kept = [record for record in self.read_epochs() if record["epoch"] <= last]
        write_text(self.metrics, "".join(to_json(record) + "\n" for record in kept))

    def _has_checkpoint(self) -> bool:
        from dre_jax.training import checkpoints  # Orbax would slow the start of a prediction.

        return checkpoints.has_any(self.checkpoints)

    def _refuse(self, causes: Iterable[str]) -> None:
        listed = "; ".join(causes)
        if listed:
            raise UserError(f"{self.path} holds a different run: {listed}. {_ELSEWHERE}")


def _settings(results: Mapping[str, Any]) -> dict[str, Any]:
    """The config's fields that results were made with, as far as they say."""
    results = results.get("targets", [results])[0]
    test = results["test"]
    fields = {name: test["ensemble"][name] for name in Recipe._fields} | {"bins": results["bins"]}
    fields |= {"coverage": test["conformal"]["target"]} if test["conformal"] else {}
    fields |= {name: getattr(EvalConfig, name) for name in RECORDED} | results["settings"]
    return {f"eval.{name}": value for name, value in fields.items()}


def _is_same(stored: Any, current: Any) -> bool:
    if not (isinstance(stored, list) and isinstance(current, list)):
        return bool(stored == current)
    return np.allclose(np.array(stored, float), current, rtol=1e-4, atol=0, equal_nan=True)


def load(path: PathLike, *, module: OwnModule | None = None, engine: str = "auto") -> Ensemble:
    """Open a finished run's folder, or a model file.

    Args:
        path: The folder or the ``model.safetensors``.
        module: The Flax module, if the ensemble was trained on your own.
        engine: ``xla``; ``sparse``, which runs on the CPU and touches only kept weights; or
            ``auto`` for the faster of those that can run the model.
    """
    check_engine(engine)
    place = Path(path).expanduser()
    if not place.exists():
        raise UserError(f"There is no run folder or model file {place}.")
    if place.is_dir():
        ensemble = dataclasses.replace(RunFolder(place).read_model(module), engine=engine)
        try:
            RunFolder(place).check_whole()
        except UserError as error:  # The model is whole, whichever it is.
            warnings.warn(str(error), DreWarning, stacklevel=2)
            return dataclasses.replace(ensemble, results=None)
        return ensemble
    return Ensemble(**vars(read_model(place, module)), engine=engine)
