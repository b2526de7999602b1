"""Whether a run gets a pretrained network, and the fields that follow from that network."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from dre_jax import terminal
from dre_jax.config.default_recipe import SMALLEST_PHOTO, from_scratch_fields
from dre_jax.config.fields import values_of
from dre_jax.config.loading import given_fields, read_config
from dre_jax.config.schema import Config
from dre_jax.data.locating import ARRAYS, locate
from dre_jax.data.named.catalogue import is_named
from dre_jax.data.reading import source_shape
from dre_jax.data.request import Request
from dre_jax.errors import UserError, abbreviated
from dre_jax.methods.table import METHODS
from dre_jax.models.pretrained import hub
from dre_jax.models.pretrained.backbone import check_side, describe, published_preprocessing

# A member sees about this many images, within a range of epochs.
_SHOWN = {"all": 5000, "class": 4000}
_EPOCHS = (1, 10)
_LONGEST = 6  # Times as long as wide.


def gets_photo_recipe(given: Mapping[str, Any], data: Any) -> bool:
    """For a new run whose config names no pretrained network."""
    config, blocking = read_config(given), from_scratch_fields(given)
    is_meant = (
        any(n.startswith("model.") for n in blocking) or given_fields("auto").keys() <= given.keys()
    )
    if is_meant or (data is None and config.data.name == ARRAYS):
        return False
    source = locate(config.data.name if data is None else data)
    # A mere warning must not use up an iterator of images, or prepare a public set.
    if blocking and (is_named(source) if isinstance(source, str) else _has_iterator(source)):
        return False
    if source_shape(source, Request(config.data, config.seed))[0] < SMALLEST_PHOTO:
        return False
    name = str(read_config("photos").model.pretrained)
    if blocking:
        terminal.say(
            f"Warning: because of {abbreviated(blocking, 3)}, these photos get a small network "
            "from scratch, which is usually far less accurate. To keep the pretrained one, add "
            f"--config.model.pretrained={name}."
        )
        return False
    try:
        files = hub.locate(name, config.model.revision)
        published_preprocessing(describe(files, config.model.depth))
        files.weight_files()
    except hub.Unreachable as error:
        if config.model.revision:
            raise
        terminal.say(
            f"Warning: photos are best served by a pretrained network, but {error}\nThis run "
            "trains from scratch, and will be far less accurate. Once online, start again in a new "
            "--workdir."
        )
        return False
    return True


def _has_iterator(arrays: Any) -> bool:
    parts = (
        arrays.values() if type(arrays) is dict else arrays if type(arrays) in (tuple, list) else ()
    )
    return any(isinstance(part, Iterator) for part in parts)


def network_fields(config: Config, given: Collection[str]) -> dict[str, Any]:
    """The revision, and what the config leaves open of the preprocessing and the members."""
    model = config.model
    if model.pretrained is None:
        return {}
    _check_combinations(config)
    backbone = describe(hub.locate(model.pretrained, model.revision), model.depth)
    pixels, values = published_preprocessing(backbone), values_of(config)
    for side in (config.data.image_size, config.data.image_width):
        check_side(backbone, side or pixels.side)
    is_transformer = backbone.family == "transformer"
    if model.tokens == "class" and not (is_transformer and model.depth):
        raise UserError("model.tokens=class is for a transformer's last block. Drop it.")
    fields = {
        "data.image_size": pixels.side,
        "data.channels": 3,
        "data.mean": pixels.mean,
        "data.std": pixels.std,
        "data.resample": pixels.resample,
        "model.tokens": "class"
        if is_transformer and not _asks_for_blocks(config, given)
        else "all",
        "model.trunk_precision": "int16" if is_transformer else "float32",
    }
    fields = {name: value for name, value in fields.items() if values[name] is None}
    return fields | {"model.revision": backbone.revision}


def _asks_for_blocks(config: Config, given: Collection[str]) -> bool:
    recipe = read_config("photos")
    # A config that lists every field has a depth that nobody chose.
    has_depth = "model.depth" in given and "model.tokens" not in given
    return (
        has_depth
        or config.model.depth != recipe.model.depth
        or config.augment.patch_share != recipe.augment.patch_share
        or METHODS[config.method.name].trains_weights
    )


def whole_picture_fields(config: Config, data: Any) -> dict[str, Any]:
    """`picture_fields` of a new run's data."""
    if config.model.pretrained is None or (data is None and config.data.name == ARRAYS):
        return {}
    _check_combinations(config)
    source = locate(config.data.name if data is None else data)
    if config.data.image_size or (
        is_named(source) if isinstance(source, str) else _has_iterator(source)
    ):
        return {}
    return picture_fields(config, source_shape(source, Request(config.data, config.seed))[1])


def picture_fields(config: Config, ratio: float) -> dict[str, Any]:
    """Unless a size is given: those proportions at the network's usual area, and no cropping."""
    model, ratio = config.model, np.clip(ratio, 1 / _LONGEST, _LONGEST)
    if config.data.image_size or config.data.image_width:
        return {}
    backbone = describe(hub.locate(str(model.pretrained), model.revision), model.depth)
    side, step = published_preprocessing(backbone).side, backbone.module().side_step
    height, width = (step * max(1, round(side * ratio**power / step)) for power in (-0.5, 0.5))
    sides = {"data.image_size": height, "data.image_width": width} if height != width else {}
    return sides | {"data.stretch": True}


def schedule_fields(config: Config, examples: int) -> dict[str, Any]:
    """``examples`` is what one member learns from."""
    batch_size = config.train.batch_size or min(32, examples)
    return {
        "model.name": "pretrained",
        "augment.pad": 0,
        "train.batch_size": batch_size,
        "train.epochs": min(
            max(math.ceil(_SHOWN[str(config.model.tokens)] / examples), _EPOCHS[0]), _EPOCHS[1]
        ),
        # A last partial batch would cost a second compilation.
        "train.epoch_steps": max(1, examples // batch_size),
    }


def _check_combinations(config: Config) -> None:
    if METHODS[config.method.name].adapt is None:
        able = ", ".join(name for name, entry in METHODS.items() if entry.adapt)
        raise UserError(f"{config.method.name} trains from scratch. model.pretrained takes {able}.")
    if config.model.name not in (None, "pretrained"):
        raise UserError("model.name and model.pretrained each choose the network. Drop one.")
    if config.augment.resized_crop or config.data.channels == 1:
        raise UserError(
            "A pretrained network reads whole images in three channels, grey ones too. Drop "
            "augment.resized_crop and data.channels."
        )
