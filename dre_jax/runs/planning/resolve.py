"""From the fields that the user gave to a config without open ones. `photos` helps to choose.

Later layers win: the schema's defaults; the default recipe, or the run to start from; what a run
that is resumed chose when it began; the given fields. What is still open follows from the data.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dre_jax import xla
from dre_jax.calibration.catching import check_examples
from dre_jax.calibration.decision import COSTS_AND_RISK
from dre_jax.calibration.query import Query
from dre_jax.config.default_recipe import from_scratch_fields, photo_fields, recipe_fields
from dre_jax.config.fields import FIELDS, checked, updated, values_of
from dre_jax.config.loading import read_config
from dre_jax.config.resolved import Resolved
from dre_jax.config.schema import Config
from dre_jax.data.dataset import TrainingData
from dre_jax.data.decoding.formats import DECODING
from dre_jax.data.slices import MOST_CELLS
from dre_jax.data.splitting.splits import SPLITTING
from dre_jax.data.transforms.preprocess import channel_statistics
from dre_jax.errors import UserError, counted, unknown_name
from dre_jax.inference.targets import queries, rule_names
from dre_jax.methods.table import METHODS, is_robust, member_count
from dre_jax.metrics.sampling import independent_count
from dre_jax.models.backbones import BACKBONES, has_stem
from dre_jax.models.pretrained.hub import absolute_name
from dre_jax.runs.folder import RunFolder, StoredConfig
from dre_jax.runs.planning import photos
from dre_jax.runs.planning.warm_start import inherited_fields

# Defaults for data of any size: about this many steps, within a range of epochs.
_STEPS = 3000
_EPOCHS = (10, 100)
_MANY_EXAMPLES = 100_000
_MANY_CLASSES = 20
_WHITENED_SIDES = range(24, 48)  # Where whitened_net has been compared with resnet8.
_IMAGES_A_CORE_MINUTE = 5000  # That can be learnt twice, with the time for predictions.
_ADAMW_RATE = 3e-3
# A run that has begun goes on by the rules of then. The mean says in how many channels it reads.
_RULES_OF_THEN = (
    "data.keep_copies_together",
    "data.layout",
    "data.pixel_range",
    "data.decoding",
    "data.splitting",
    "data.mean",
    "data.stretch",
    "data.image_width",
    "model.tokens",
    "model.trunk_precision",
    "train.keep",
)


class Requested(NamedTuple):
    config: Config
    chosen: frozenset[str]  # The fields that the user left to the run.


def requested_config(
    given: Mapping[str, Any],
    stored: StoredConfig | None = None,
    data: Any = None,
    has_own_code: bool = False,
) -> Requested:
    """All that is known before the images are decoded."""
    plain = read_config(given)
    given = {name: checked(name, value) for name, value in given.items()}
    set_fields = {name for name, value in given.items() if value is not None}
    if name := plain.model.pretrained:
        given["model.pretrained"] = absolute_name(name)
    for field in set_fields & {"data.corrections", "data.images"}:
        paths = [str(Path(path).expanduser().absolute()) for path in np.atleast_1d(given[field])]
        given[field] = paths[0] if len(paths) == 1 else paths
    if start := plain.train.start_from:
        given["train.start_from"] = str(Path(start).expanduser().absolute())
        # A run that is resumed has its own record of these, and the old one may be gone.
        base = stored.choices if stored else inherited_fields(RunFolder.finished(start))
    elif name or (not has_own_code and _gets_photo_recipe(given, stored, data)):
        base = photo_fields(given)
        set_fields -= base.keys()
    else:
        base = recipe_fields(given, stored.config if stored else None)
    if plain.train.optimizer == "adamw" and base.get("train.optimizer") != "adamw" and not name:
        base["train.learning_rate"] = _ADAMW_RATE
    base = {"data.decoding": DECODING, "data.splitting": SPLITTING} | base
    base |= {"data.keep_copies_together": True}
    if stored:
        base |= {name: values_of(stored.config)[name] for name in _RULES_OF_THEN}
        if not stored.chosen:  # Version 1 does not say that it chose its network.
            base["model.name"] = stored.config.model.name
    config = read_config(base | {name: given[name] for name in set_fields})
    _check_names(config)
    if not (stored or start):
        whole = photos.whole_picture_fields(config, data)
        base |= (whole := {name: value for name, value in whole.items() if name not in set_fields})
        config = updated(config, whole)
    left_open = {name for name, value in values_of(config).items() if value is None}
    chosen = frozenset((base.keys() | left_open) - set_fields)
    if stored:
        earlier = _earlier_choices(config, chosen, stored)
        config, chosen = updated(config, earlier), chosen.union(earlier)
    return Requested(updated(config, photos.network_fields(config, given)), chosen)


def resolved_config(config: Config, data: TrainingData) -> Resolved:
    entry, (height, width, _) = METHODS[config.method.name], data.train.image_shape
    side, examples = config.augment.resized_crop or min(height, width), len(data.train)
    batch_size = config.train.batch_size or _batch_size(examples)
    epochs = round(_STEPS / math.ceil(examples / batch_size))
    backbone, is_masked = _backbone_fields(config, data, side), config.method.name == "sne"
    choices = backbone | {
        "augment.pad": 0 if config.augment.resized_crop else side // 16,
        "model.tokens": "all",
        "model.trunk_precision": "float32",
        "method.members": member_count(config),
        "train.batch_size": batch_size,
        "train.epochs": min(max(epochs, _EPOCHS[0]), _EPOCHS[1]),
        "train.keep": "best" if config.model.pretrained and is_masked else "trained",
        "eval.pooling": entry.pooling,
        "eval.order": "pool_then_calibrate" if data.calibration_examples else "pool",
    }
    if config.model.pretrained:
        choices |= photos.schedule_fields(config, data.member_examples) | {"model.width": None}
    values = values_of(config)
    choices = {name: value for name, value in choices.items() if values[name] is None}
    if config.model.pretrained or not has_stem(backbone["model.name"]):
        choices["model.stem"] = None
    resolved = Resolved.of(updated(config, choices | _normalisation(config, data)))
    _check_combinations(resolved, data)
    names = rule_names(data.specs)
    for at, rule in enumerate(queries(data.specs, **resolved.eval.rule)):
        _check_rule(rule, data.of_target(at), names[at])
    return resolved


def _backbone_fields(config: Config, data: TrainingData, side: int) -> dict[str, Any]:
    model, is_small = config.model, len(data.train) < _MANY_EXAMPLES
    is_crowded = len(data.class_names) > _MANY_CLASSES
    # A config that gives a width or a stem has a ResNet in mind.
    is_open = not (model.name or model.width or model.stem)
    if is_open and is_small and config.method.learned_affine and side in _WHITENED_SIDES:
        name, width, stem = "whitened_net", 64 if is_crowded else 32, "strided"
        return {"model.name": name, "model.width": width, "model.stem": stem}
    if (
        model.name == "whitened_net"
        and not (model.width or model.stem)
        and _is_hurried(config, data)
    ):
        return {"model.name": model.name, "model.width": 32, "model.stem": "strided"}
    name = model.name or ("resnet8" if is_small else "resnet18")
    wider = 64 if is_crowded and name == "resnet8" else None
    return {"model.name": name, "model.width": wider, "model.stem": _stem(name, side)}


def _is_hurried(config: Config, data: TrainingData) -> bool:
    """Whether a CPU's time budget would give masks over the full whitened_net under two epochs."""
    if not (config.train.minutes and xla.on_cpu()) or METHODS[config.method.name].trains_weights:
        return False
    images = len(data.train) * member_count(config)
    return images > _IMAGES_A_CORE_MINUTE * config.train.minutes * xla.cores()


def _gets_photo_recipe(given: Mapping[str, Any], stored: StoredConfig | None, data: Any) -> bool:
    if stored:
        return stored.config.model.pretrained is not None and not from_scratch_fields(given)
    return photos.gets_photo_recipe(given, data)


def _earlier_choices(
    config: Config, chosen: frozenset[str], stored: StoredConfig
) -> dict[str, Any]:
    """Of the fields left to the run both then and now, so that newer rules do not change it."""
    earlier = values_of(stored.config)
    kept = set(chosen).intersection(stored.chosen)
    # With a time budget, given epochs are only the most that the run may choose.
    is_within = earlier["train.epochs"] <= (config.train.epochs or 0)
    if config.train.minutes and is_within and "train.epochs" in stored.choices:
        kept.add("train.epochs")
    return {name: earlier[name] for name in kept if FIELDS[name].metadata["stage"]}


def _check_names(config: Config) -> None:
    for kind, name, table in (
        ("method.name", config.method.name, METHODS),
        ("model.name", None if config.model.pretrained else config.model.name, BACKBONES),
    ):
        if name is not None and name not in table:
            raise unknown_name(kind, name, table)


def _check_combinations(config: Resolved, data: TrainingData) -> None:
    method = config.method
    if is_robust(method) and len(method.lams) != method.members:
        raise UserError(
            f"method.members is {method.members}, but method.lams has {len(method.lams)} values. "
            "The robust loss takes one lam a member."
        )
    if data.folds is not None and method.members > max(len(data.train), 5):
        raise UserError(
            f"method.members is {method.members:,}, but each member leaves out a fold, and there "
            f"are only {len(data.train):,} training images. Lower it, or set data.val_size."
        )
    if config.augment.mixup and not METHODS[method.name].allows_mixup:
        raise UserError(
            f"{method.name} weighs single examples, and augment.mixup blends them. Drop one."
        )
    if len(data.targets) > 1 and not METHODS[method.name].allows_mixup:
        raise UserError(
            f"{method.name} weighs examples by one class, and the data has several targets."
        )
    if method.robust_over != "examples":
        _check_slices(config, data)
    if config.eval.soften_unfamiliar and not data.calibration_examples:
        raise UserError("eval.soften_unfamiliar fits on validation data. Set data.val_size.")
    if config.eval.order != "pool" and not data.calibration_examples:
        raise UserError(
            f"eval.order={config.eval.order} fits on validation data, and this run has none. Set "
            "data.val_size, or eval.order=pool."
        )


def _check_slices(config: Resolved, data: TrainingData) -> None:
    name = config.method.name
    if config.augment.mixup or not METHODS[name].allows_mixup:
        other = (
            "augment.mixup blends examples" if config.augment.mixup else f"{name} weighs examples"
        )
        raise UserError(f"method.robust_over weighs slices, and {other}. Drop one.")
    if config.method.robust_over == "clusters":
        return
    if (slices := data.train.slices) is None:
        raise UserError(
            "method.robust_over=slices needs data.slice_by or data.slice_pattern to name them. "
            "If they are not known, use method.robust_over=clusters."
        )
    if (count := len(set(slices))) * len(data.class_names) > MOST_CELLS:
        raise UserError(
            f"{count:,} slices of {len(data.class_names):,} classes pass the limit of "
            f"{MOST_CELLS:,} combinations. A slice is a camera or a site, and not a subject."
        )
    if len(set(zip(slices, data.train.labels, strict=True))) == count:
        raise UserError(
            "Each slice holds one class alone, so no training can tell the class from the slice. "
            "Add images of other classes to the slices."
        )


def _check_rule(rule: Query, data: TrainingData, names: tuple[str, ...]) -> None:
    if data.targets and not (
        len(data.tested_rows)
        and (data.val is None or data.val)
        and (data.folds is None or data.calibration_examples)
    ):
        raise UserError(
            f"{data.specs[0].name} is unknown for all held-out images. Label more of it."
        )
    if rule.asks_unsure and rule.costs:
        raise UserError(COSTS_AND_RISK)
    if (rule.asks_unsure or rule.catch) and not data.calibration_examples:
        raise UserError("A risk or catch is fixed on validation data. Set data.val_size.")
    for catch in rule.catch:
        rows = data.calibration_rows[data.labels[data.calibration_rows] == catch.label]
        groups = data.examples["group"][rows]
        count = independent_count(groups) if groups.any() else len(rows)
        check_examples(catch, count, names)


def _normalisation(config: Config, data: TrainingData) -> dict[str, tuple[float, ...]]:
    given, channels = (config.data.mean, config.data.std), data.train.image_shape[-1]
    measured = ((), ()) if all(given) else channel_statistics(data.train)
    fields = {}
    for name, stated, estimate in zip(("data.mean", "data.std"), given, measured, strict=True):
        values = stated or estimate
        if len(values) not in (1, channels):
            raise UserError(
                f"{name} has {len(values)} values, but the images have "
                f"{counted(channels, 'channel')}. Set it to None to have it measured."
            )
        fields[name] = values * (channels // len(values))
    return fields


def _batch_size(examples: int) -> int:
    # A last batch of a few images would be a full step in a nearly random direction.
    usual = 32 if examples < 5000 else 64
    sizes = sorted(range(usual // 2, 2 * usual), key=lambda size: abs(size - usual))
    return next((size for size in sizes if -examples % size <= size // 2), usual)


def _stem(model: str, side: int) -> str:
    # The small ResNet has one stage fewer, and so must shrink its input sooner.
    strided_from = 24 if model == "resnet8" else 48
    return "cifar" if side < strided_from else "strided" if side < 2 * strided_from else "imagenet"
