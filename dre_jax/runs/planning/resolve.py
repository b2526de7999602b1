"""From the fields that the user gave to a config without open ones.

Later layers win: the schema's defaults; a preset, or the run to start from; what a resumed run
chose when it began; the user's fields. The data then decides what is still open.
"""

import functools
import math
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dre_jax import terminal, xla
from dre_jax.config import own_code
from dre_jax.config.fields import DEFAULTS, checked, given_fields, read_config, updated, values_of
from dre_jax.config.own_code import import_named, is_code
from dre_jax.config.schema import Config, ModelConfig, Resolved, stage_of
from dre_jax.data.dataset import TrainingData
from dre_jax.data.loading import SMALLEST_PHOTO, source_shape
from dre_jax.data.named.catalogue import is_named
from dre_jax.data.transforms.preprocess import channel_statistics
from dre_jax.errors import UserError, abbreviated, counted
from dre_jax.methods.table import member_count, method_entry
from dre_jax.models.backbones import has_stem
from dre_jax.models.pretrained import hub
from dre_jax.models.pretrained.backbone import check_side, describe, published_preprocessing
from dre_jax.models.pretrained.hub import absolute_name
from dre_jax.runs.folder import RunFolder
from dre_jax.runs.planning.checks import check_names

# Each of these asks for a method, and so turns the default recipe off.
_METHOD_FIELDS = ("method.name", "method.lams", "method.lam_schedule", "method.stop_gradient")
# These say that the user has a network from scratch in mind.
_FROM_SCRATCH = re.compile(
    r"model\.(?!depth|tokens|revision|trunk_precision).*|method\.(?!members|first_member|robust_over).*"
    r"|data\.(image_size|image_width|channels|mean|std)|augment\.resized_crop|train\.(optimizer|learning_rate)"
)
_INHERITED = re.compile(
    r"(model|method|augment)\..*|eval\.(pooling|calibrator)"
    r"|data\.(mean|std|image_size|image_width|channels|resample|pixel_range|stretch|out_of_fold)"
    r"|train\.(optimizer|learning_rate|schedule|momentum|nesterov|weight_decay)"
)
# Defaults for data of any size: about this many steps, within a range of epochs.
_STEPS = 3000
_EPOCHS = (10, 100)
_MANY_EXAMPLES = 100_000
_MANY_CLASSES = 20
_WHITENED_SIDES = range(24, 48)  # Where whitened_net has been compared with resnet8.
_IMAGES_A_CORE_MINUTE = 5000  # That can be learnt twice, with the time for predictions.
_ADAMW_RATE = 3e-3
# A member sees about this many images, in at most so many epochs.
_SHOWN = {"all": 5000, "class": 4000}
_MOST_EPOCHS = 10
_LONGEST = 6  # Times as long as wide.


class Requested(NamedTuple):
    config: Config
    chosen: frozenset[str]  # The fields that the user left to the run.


def requested_config(
    given: Mapping[str, Any],
    earlier: Mapping[str, Any] | None = None,
    data: Any = None,
) -> Requested:
    """All that is known before the images are decoded. ``earlier`` is a resumed run's choices."""
    given = {name: _absolute(name, checked(name, value)) for name, value in given.items()}
    plain = read_config(given)
    shape = functools.cache(lambda: source_shape(plain, data))
    start = plain.train.start_from
    if start:
        old = {} if earlier else values_of(RunFolder.finished(start).read_config())
        preset = {name: value for name, value in old.items() if _INHERITED.fullmatch(name)}
    elif plain.model.pretrained or (
        earlier.get("model.pretrained") if earlier else _are_photos(given, shape)
    ):
        given = _without_untouched(given)
        preset = _preset("photos", given)
        if not (xla.on_cpu() or any(name.startswith("model.") for name in given)):
            preset["model.pretrained"] = hub.STRONG_NETWORK
    else:
        preset = {} if given.keys() & _METHOD_FIELDS else _preset("auto", given)
        preset |= {"train.learning_rate": _ADAMW_RATE} if plain.train.optimizer == "adamw" else {}
    own = {name: value for name, value in given.items() if value is not None}
    # With a time budget, given epochs are only the most that the run may choose.
    if (
        earlier
        and plain.train.minutes
        and earlier.get("train.epochs", math.inf) <= own.get("train.epochs", 0)
    ):
        del own["train.epochs"]
    chosen = preset | {name: value for name, value in (earlier or {}).items() if stage_of(name)}
    config = read_config(chosen | own)
    check_names(config)
    if config.model.pretrained:
        is_new = not (earlier or start or config.data.image_size)
        chosen |= network_fields(config, given, shape()[1] if is_new else None)
        config = read_config(chosen | own | {"model.revision": chosen["model.revision"]})
    left_open = {name for name, value in values_of(config).items() if value is None}
    return Requested(config, frozenset(left_open.union(chosen) - own.keys()))


def resolved_config(config: Config, data: TrainingData) -> Resolved:
    side = config.augment.resized_crop or min(data.train.image_shape[:2])
    batch_size = config.train.batch_size or _batch_size(len(data.train))
    epochs = round(_STEPS / math.ceil(len(data.train) / batch_size))
    choices = _backbone_fields(config, data, side) | {
        "augment.pad": 0 if config.augment.resized_crop else side // 16,
        "model.tokens": "all",
        "model.trunk_precision": "float32",
        "method.members": member_count(config),
        "train.batch_size": batch_size,
        "train.epochs": np.clip(epochs, *_EPOCHS),
        "train.keep": "trained",
        "eval.pooling": method_entry(config.method).pooling,
        "eval.order": "pool_then_calibrate" if data.calibration_examples else "pool",
    }
    if config.model.pretrained:
        choices |= schedule_fields(config, data.member_examples)
    values = values_of(config)
    config = updated(
        config, {name: value for name, value in choices.items() if values[name] is None}
    )
    if not has_stem(str(config.model.name)):
        config = updated(config, {"model.stem": None})
    return Resolved.of(updated(config, _normalisation(config, data)))


def _absolute(name: str, value: Any) -> Any:
    if name in own_code.FIELDS and is_code(value):
        return import_named(value)
    if value and name == "model.pretrained":
        return absolute_name(value)
    if value and name in ("data.corrections", "data.images", "train.start_from"):
        paths = [str(Path(path).expanduser().absolute()) for path in np.atleast_1d(value)]
        return paths[0] if len(paths) == 1 else paths
    return value


def _preset(name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    has_method = given.keys() & _METHOD_FIELDS
    fields = {
        field: value
        for field, value in given_fields(name).items()
        if field not in given and not (has_method and field.startswith("method."))
    }
    terminal.detail(
        f"Recipe: {name}, which sets {', '.join(f'{n}={v}' for n, v in fields.items())}"
    )
    return fields


def _without_untouched(given: dict[str, Any]) -> dict[str, Any]:
    """A config from `get_config` lists every field, and its SGD would ruin a pretrained network."""
    untouched = {name for name, value in given.items() if value == DEFAULTS[name]}
    is_listing = untouched >= {"train.optimizer", "train.learning_rate"}
    left_out = untouched - {*_METHOD_FIELDS} if is_listing else ()
    return {name: value for name, value in given.items() if name not in left_out}


def _are_photos(given: Mapping[str, Any], shape: Callable[[], tuple[int, float]]) -> bool:
    blocking = [*filter(_FROM_SCRATCH.fullmatch, given)]
    if (
        any(name.startswith("model.") for name in blocking)
        or given_fields("auto").keys() <= given.keys()
    ):
        return False
    if (blocking and is_named(given.get("data.name", ""))) or shape()[0] < SMALLEST_PHOTO:
        return False
    if blocking:
        terminal.say(
            f"Warning: because of {abbreviated(blocking, 3)}, these photos get a small network "
            "from scratch, which is usually far less accurate. To keep the pretrained one, add "
            f"--config.model.pretrained={read_config('photos').model.pretrained}."
        )
    return not blocking


def _backbone_fields(config: Config, data: TrainingData, side: int) -> dict[str, Any]:
    model = config.model
    is_small = len(data.train) < _MANY_EXAMPLES
    is_crowded = len(data.class_names) > _MANY_CLASSES
    is_open = not (model.width or model.stem)  # A config that gives either has a ResNet in mind.
    narrow = {"model.name": "whitened_net", "model.width": 32, "model.stem": "strided"}
    if (
        is_open
        and not model.name
        and is_small
        and config.method.learned_affine
        and side in _WHITENED_SIDES
    ):
        return narrow | {"model.width": 64 if is_crowded else 32}
    if is_open and model.name == "whitened_net" and _is_hurried(config, data):
        return narrow
    name = model.name or ("resnet8" if is_small else "resnet18")
    # The small ResNet has one stage fewer, and so must shrink its input sooner.
    strided_from = 24 if name == "resnet8" else 48
    stem = "cifar" if side < strided_from else "strided" if side < 2 * strided_from else "imagenet"
    return {
        "model.name": name,
        "model.width": 64 if is_crowded and name == "resnet8" else None,
        "model.stem": stem,
    }


def _is_hurried(config: Config, data: TrainingData) -> bool:
    """Whether a CPU's time budget would give masks over the full whitened_net under two epochs."""
    if not (config.train.minutes and xla.on_cpu()) or method_entry(config.method).trains_weights:
        return False
    images = len(data.train) * member_count(config)
    return images > _IMAGES_A_CORE_MINUTE * config.train.minutes * xla.cores()


def _normalisation(config: Config, data: TrainingData) -> dict[str, tuple[float, ...]]:
    given = (config.data.mean, config.data.std)
    channels = data.train.image_shape[-1]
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


def network_fields(config: Config, given: Collection[str], ratio: float | None) -> dict[str, Any]:
    """The revision, the preprocessing and the kind of member.

    With the photos' width over height, they keep those proportions at the network's usual area.
    """
    model = config.model
    backbone = describe(hub.locate(str(model.pretrained), model.revision), model.depth)
    pixels = published_preprocessing(backbone)
    for side in filter(None, (config.data.image_size, config.data.image_width)):
        check_side(backbone, side)
    step = backbone.module().side_step
    is_transformer = backbone.family == "transformer"
    if model.tokens == "class" and not (is_transformer and model.depth):
        raise UserError("model.tokens=class is for a transformer's last block. Drop it.")
    # A config that lists every field has a depth that nobody chose.
    has_depth = (
        "model.depth" in given and "model.tokens" not in given
    ) or model.depth != ModelConfig.depth
    has_blocks = has_depth or not is_transformer or method_entry(config.method).trains_weights
    fields = {
        "data.image_size": pixels.side // step * step,
        "data.channels": 3,
        "data.mean": pixels.mean,
        "data.std": pixels.std,
        "data.resample": pixels.resample,
        "model.tokens": "all" if has_blocks else "class",
        "model.trunk_precision": "int16" if is_transformer else "float32",
    }
    values = values_of(config)
    fields = {name: value for name, value in fields.items() if values[name] is None}
    if ratio and not config.data.image_width:
        stretch = np.clip(ratio, 1 / _LONGEST, _LONGEST) ** 0.5
        height, width = (
            step * max(1, round(pixels.side * by / step)) for by in (1 / stretch, stretch)
        )
        fields["data.stretch"] = True
        fields |= {"data.image_size": height, "data.image_width": width} if height != width else {}
    return fields | {"model.revision": backbone.revision}


def schedule_fields(config: Config, examples: int) -> dict[str, Any]:
    """``examples`` is what one member learns from."""
    batch_size = config.train.batch_size or min(32, examples)
    return {
        "model.name": "pretrained",
        "model.width": None,
        "augment.pad": 0,
        "train.keep": "best" if config.method.name == "sne" else "trained",
        "train.batch_size": batch_size,
        "train.epochs": min(math.ceil(_SHOWN[str(config.model.tokens)] / examples), _MOST_EPOCHS),
        # A last partial batch would cost a second compilation.
        "train.epoch_steps": max(1, examples // batch_size),
    }
