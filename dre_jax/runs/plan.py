"""From a config to everything that a run needs, with every choice made and checked."""

import functools
import hashlib
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax

from dre_jax.calibration.calibrator import Recipe
from dre_jax.config.fields import updated, with_defaults
from dre_jax.config.schema import Config
from dre_jax.data.dataset import TrainingData
from dre_jax.data.preprocess import Preprocessing, channel_statistics
from dre_jax.errors import UserError, unknown_name
from dre_jax.methods.interface import Setup
from dre_jax.methods.table import METHODS
from dre_jax.models.backbones import BACKBONES, Backbone, has_stem, keeps_norms
from dre_jax.models.network import Network
from dre_jax.runs.datasets import load_training_data
from dre_jax.training.loop import Trainer

# Defaults for data of any size: about this many steps, within a range of epochs.
_STEPS = 3000
_EPOCHS = (10, 100)
_MANY_EXAMPLES = 100_000
_MANY_CLASSES = 20


class Teacher(NamedTuple):
    fingerprint: str
    figures: dict[str, Any]  # For results.json.


@dataclass(frozen=True)
class Plan:
    trainer: Trainer
    backbone: Backbone | None  # None for a user's own module.
    recipe: Recipe
    teacher: Teacher | None = None

    @functools.cached_property
    def fingerprints(self) -> dict[str, str | None]:
        return {
            "data": self.trainer.data.fingerprint(),
            "module": None if self.backbone else _module_fingerprint(self.trainer.network),
            "teacher": self.teacher.fingerprint if self.teacher else None,
        }


def make_plan(config: Config, data: Any = None, module: nn.Module | None = None) -> Plan:
    for kind, name, table in (
        ("method.name", config.method.name, METHODS),
        ("model.name", config.model.name, BACKBONES),
    ):
        if name is not None and name not in table:
            raise unknown_name(kind, name, table)
    entry = METHODS[config.method.name]
    members = entry.members or len(config.method.lams)
    config = with_defaults(config, {"method.members": members, "eval.pooling": entry.pooling})
    config, splits = load_training_data(config, data)
    config = _completed(config, splits)
    recipe = Recipe(str(config.eval.pooling), str(config.eval.order), config.eval.calibrator)
    recipe.check()

    classes, preprocess, model = (
        len(splits.class_names),
        _preprocessing(config, splits),
        config.model,
    )
    if module is None:
        name = str(model.name)
        affine = entry.trains_weights or (config.method.learned_affine and keeps_norms(name))
        backbone = Backbone(name, classes, affine, model.width, model.stem)
        network = _network(backbone, preprocess)
    else:
        backbone, network = None, Network(module, preprocess, classes)
        network.check()
    method = entry.build(Setup(config, network, len(splits.train)))
    return Plan(Trainer(config, splits, network, method), backbone, recipe)


@functools.lru_cache(maxsize=32)
def _network(backbone: Backbone, preprocess: Preprocessing) -> Network:
    # A study's runs share few networks, and tracing a deep one takes seconds.
    return Network(backbone.build(), preprocess, backbone.classes)


def _completed(config: Config, data: TrainingData) -> Config:
    """The config with the fields that were left open chosen from the data."""
    height, width, _ = data.train.image_shape
    side = config.augment.resized_crop or min(height, width)
    examples = len(data.train)
    batch_size = config.train.batch_size or _batch_size(examples)
    epochs = round(_STEPS / math.ceil(examples / batch_size))
    model = config.model.name or ("resnet8" if examples < _MANY_EXAMPLES else "resnet18")
    is_crowded = model == "resnet8" and len(data.class_names) > _MANY_CLASSES
    is_given = config.data.mean and config.data.std
    mean, std = (None, None) if is_given else channel_statistics(data.train)
    config = with_defaults(
        config,
        {
            "data.mean": mean,
            "data.std": std,
            "augment.pad": 0 if config.augment.resized_crop else side // 16,
            "model.name": model,
            "model.width": 64 if is_crowded else None,
            "model.stem": _stem(model, side),
            "train.batch_size": batch_size,
            "train.epochs": min(max(epochs, _EPOCHS[0]), _EPOCHS[1]),
            "eval.order": "pool" if data.val is None else "pool_then_calibrate",
        },
    )
    if not has_stem(model):
        config = updated(config, {"model.stem": None})
    if config.eval.order != "pool" and data.val is None:
        raise UserError(
            f"eval.order={config.eval.order} fits on validation data, and this run has none. Set "
            "data.val_size, or eval.order=pool."
        )
    channels = data.train.image_shape[-1]
    for name in ("mean", "std"):
        values = getattr(config.data, name)
        if len(values) not in (1, channels):
            raise UserError(
                f"data.{name} has {len(values)} values, but the images have {channels} channel(s). "
                "Set it to None to have it measured."
            )
        config = updated(config, {f"data.{name}": values * (channels // len(values))})
    return config


def _batch_size(examples: int) -> int:
    # A last batch of a few images would be a full step in a nearly random direction.
    usual = 32 if examples < 5000 else 64
    sizes = sorted(range(usual // 2, 2 * usual), key=lambda size: abs(size - usual))
    return next((size for size in sizes if -examples % size <= size // 2), usual)


def _stem(model: str, side: int) -> str:
    # The small ResNet has one stage fewer, and so must shrink its input sooner.
    strided_from = 24 if model == "resnet8" else 48
    return "cifar" if side < strided_from else "strided" if side < 2 * strided_from else "imagenet"


def _preprocessing(config: Config, data: TrainingData) -> Preprocessing:
    assert config.data.mean is not None
    assert config.data.std is not None
    return Preprocessing(
        data.train.image_shape, config.data.mean, config.data.std, config.augment.resized_crop
    )


def _module_fingerprint(network: Network) -> str:
    shapes = jax.tree.map(lambda leaf: str(leaf.shape), network.shapes)
    # Functions among the attributes have no stable text, so only plain values count.
    plain = {
        name: value
        for name, value in sorted(vars(network.module).items())
        if isinstance(value, bool | int | float | str) and not name.startswith("_")
    }
    return hashlib.sha256(ascii((tuple(shapes), plain)).encode()).hexdigest()
