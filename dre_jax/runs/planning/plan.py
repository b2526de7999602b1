"""Everything that a run needs, with every choice made and checked."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import psutil

from dre_jax.calibration.decision import Decision
from dre_jax.config.fields import updated, values_of
from dre_jax.config.own_code import imported, is_code
from dre_jax.config.schema import Config, Resolved
from dre_jax.data.cache import key_of
from dre_jax.data.dataset import TrainingData
from dre_jax.data.decoding.images import ImageForm
from dre_jax.data.transforms.preprocess import Preprocessing
from dre_jax.errors import FROM_PYTHON, UserError, counted
from dre_jax.inference.ensemble import Ensemble
from dre_jax.inference.prediction import FittedTarget
from dre_jax.methods.table import method_entry
from dre_jax.models.backbones import Backbone, learns_affine
from dre_jax.models.network import Network, Variables
from dre_jax.models.pretrained.backbone import Pretrained, configured, load_network
from dre_jax.runs.folder import RunFolder
from dre_jax.runs.manifest import Manifest
from dre_jax.runs.planning.checks import check_combinations
from dre_jax.runs.planning.own_code import check_own_code, code_fingerprints
from dre_jax.runs.planning.resolve import Requested, resolved_config
from dre_jax.runs.planning.warm_start import start_history
from dre_jax.runs.run_data import new_splits, own_splits
from dre_jax.training.batches import trunk_cache, with_class_weights
from dre_jax.training.trainer import CODE_FIELDS, OwnCode, Trainer


class Teacher(NamedTuple):
    fingerprint: str
    metrics: dict[str, Any]  # For results.json.


@dataclass(frozen=True)
class Plan:
    trainer: Trainer
    backbone: Backbone | Pretrained | None  # None for a user's own module.
    chosen: frozenset[str] = frozenset()  # The config's fields that the run chose.
    manifest: Manifest | None = None
    source: str = ""  # The fingerprint of its data.
    teacher: Teacher | None = None

    @property
    def config(self) -> Resolved:
        return self.trainer.config

    def ensemble(self, members: Sequence[Variables]) -> Ensemble:
        """Of trained members, with nothing fitted yet, and all the logits as one target."""
        network = self.trainer.network
        names = self.trainer.data.logit_names
        target = FittedTarget("", names, decision=Decision.unfitted(len(members), len(names)))
        return Ensemble(network, self.backbone, members, [target])

    @functools.cached_property
    def fingerprints(self) -> dict[str, Any]:
        teacher = self.teacher.fingerprint if self.teacher else None
        of_code = code_fingerprints(self.trainer)
        if self.config.method.robust_over == "slices":
            of_code["slices"] = key_of(self.trainer.data.train.examples["slice"].tolist())
        return {"data": self.source, "teacher": teacher} | of_code

    def choosing(self, fields: Mapping[str, Any]) -> "Plan":
        trainer = dataclasses.replace(self.trainer, config=updated(self.config, fields))
        return dataclasses.replace(self, trainer=trainer, chosen=self.chosen.union(fields))


def make_plan(
    requested: Requested,
    data: Any = None,
    code: OwnCode = OwnCode(),  # noqa: B008
    *,
    begun: RunFolder | None = None,
    devices: Sequence[Any] | None = None,
    trains: bool = True,
) -> Plan:
    """``begun`` is the run to resume."""
    config = requested.config
    if begun:
        found = own_splits(begun, config, data)._replace(source=begun.read_fingerprints()["data"])
    else:
        start = config.train.start_from
        found = new_splits(
            config, data, start_history(RunFolder.finished(start), config) if start else None
        )
    plan = plan_for(found.config, found.splits, code, devices, trains)
    return dataclasses.replace(
        plan, chosen=requested.chosen, manifest=found.manifest, source=found.source
    )


def plan_for(
    requested: Config,
    splits: TrainingData,
    code: OwnCode = OwnCode(),  # noqa: B008
    devices: Sequence[Any] | None = None,
    trains: bool = True,
) -> Plan:
    config = resolved_config(requested, splits)
    code = _with_named_code(code, config, trains)
    check_combinations(config, splits)
    with_class_weights(splits.train, config.train.class_weights, splits.targets)

    devices = devices or jax.devices()
    backbone, network = _networks(config, splits, code, devices[0].platform == "cpu")
    _check_memory(network, config.method.members)
    trunk_cache(network, config.data, len(splits.examples))  # For its errors.
    trainer = Trainer(config, splits, network, devices, code)
    trainer.method  # noqa: B018 (it is built now, for its errors)
    check_own_code(trainer)
    return Plan(trainer, backbone)


def _with_named_code(code: OwnCode, config: Config, trains: bool) -> OwnCode:
    """Without training, only the module is needed."""
    values = values_of(config)
    found = code._asdict()
    for argument, field in [*zip(found, CODE_FIELDS, strict=True)][: None if trains else 1]:
        if found[argument] is None and is_code(values[field]):
            found[argument] = imported(values[field])
        if found[argument] is None and values[field] == FROM_PYTHON:
            raise UserError(
                f"This config's {field} was given in Python, and no file holds it. Pass "
                f"{argument}= again, or set {field} anew."
            )
    return OwnCode(**found)


def _check_memory(network: Network, members: int) -> None:
    """Against the least that the host holds: the frozen weights, and two arrays of each member."""
    weights = sum(leaf.size for leaf in network.shapes.params.values())
    needed = 4 * weights * (1 + 2 * members)
    there = psutil.virtual_memory().total
    if needed > there:
        raise UserError(
            f"{counted(members, 'member')} of {weights:,} weights would need over "
            f"{needed / 1e9:,.0f} GB of memory, and this machine has {there / 1e9:.0f} GB. Lower "
            "model.width or method.members."
        )


def _networks(
    config: Resolved, data: TrainingData, code: OwnCode, on_cpu: bool
) -> tuple[Backbone | Pretrained | None, Network]:
    model = config.model
    classes = len(data.logit_names)
    form = data.form or ImageForm(data.train.image_shape)
    crop = config.augment.resized_crop
    preprocess = Preprocessing(
        form.shape, config.data.mean, config.data.std, crop, *form[1:], model.mirror
    )
    if model.pretrained:
        published = configured(model)
        network = load_network(published, preprocess, classes)
        return published, dataclasses.replace(network, on_cpu=on_cpu)
    if code.module is not None:
        return None, Network.of_own(code.module, preprocess, classes, on_cpu=on_cpu)
    assert model.name is not None
    is_learned = config.method.learned_affine and learns_affine(model.name)
    affine = method_entry(config.method).trains_weights or is_learned
    backbone = Backbone(model.name, classes, affine, model.width, model.stem)
    return backbone, _network(backbone, preprocess, on_cpu)


@functools.lru_cache(maxsize=32)
def _network(backbone: Backbone, preprocess: Preprocessing, on_cpu: bool) -> Network:
    # A study's runs share few networks, and tracing a deep one takes seconds.
    return Network(backbone.build(), preprocess, backbone.classes, on_cpu=on_cpu)
