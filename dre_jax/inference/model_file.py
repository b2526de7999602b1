"""model.safetensors: a whole ensemble without code. docs/files.md describes the format."""

import collections
import dataclasses
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dre_jax.calibration.decision import Decision
from dre_jax.data.transforms.preprocess import Preprocessing
from dre_jax.errors import UserError, abbreviated
from dre_jax.files import atomic_write
from dre_jax.inference.packing import common_array, kept_places, pack, unpack
from dre_jax.inference.targets import Target
from dre_jax.inference.tensor_file import DamagedFile, TensorFormat
from dre_jax.models.adapters import OwnModule
from dre_jax.models.backbones import BACKBONES, Backbone
from dre_jax.models.behaviour import OTHER_OUTPUTS, behaves_alike, module_outputs
from dre_jax.models.network import LOGIT_SCALE, Network, Variables
from dre_jax.models.pretrained.backbone import FAMILIES, Pretrained

# Version 2 adds trunks, pretrained networks, other ways to read images, the detector and more.
# Version 3 adds mirrored views, the rules of decoding, a calibrator's depth, rules and targets.
FORMAT = TensorFormat("model file", "dre_jax", version=3)
RUN_MODEL_NAME = "model.safetensors"
_OF_A_TARGET = ("name", "kind", "start")
_TRUNK, _COMMON, _DETECTOR = "trunk", "common", "detector"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """What the file holds."""

    network: Network
    backbone: Backbone | Pretrained | None  # None for a user's own module.
    members: Sequence[Variables]
    targets: Sequence[Target]  # They share one detector.

    @property
    def class_names(self) -> tuple[str, ...]:
        """Of the probabilities' columns. Beside other targets, a yes or no has only the one."""
        if len(self.targets) == 1:
            return self.targets[0].class_names
        return tuple(name for t in self.targets for name in t.spec.qualified_names[t.spec.shown])

    @property
    def decision(self) -> Decision:
        if len(self.targets) > 1:
            names = abbreviated(repr(target.name) for target in self.targets)
            raise UserError(
                f"That is for one target, and this model has {names}. Choose one with "
                "ensemble.target(name), or the flag --target."
            )
        return self.targets[0].decision


def save_model(model: Model, path: Path) -> None:
    with atomic_write(path) as file:
        file.write(serialise(model))


def serialise(model: Model) -> bytes:
    trunk, is_pretrained = model.network.trunk, isinstance(model.backbone, Pretrained)
    members = [_named(member) for member in model.members]
    common = common_arrays(model.members) if is_pretrained else {}
    owners = dict(enumerate(members)) | {
        _COMMON: common,
        _TRUNK: _named(trunk.variables) if trunk else {},
    }
    backbone = model.backbone and model.backbone._asdict()
    tensors = {
        f"{owner}/{name}/{part}": np.ascontiguousarray(array)
        for owner, arrays in owners.items()
        for name, whole in arrays.items()
        for part, array in pack(whole, is_pretrained).items()
        # Of an array that is common to all, a member stores only where it has it.
        if part == "positions" or not (isinstance(owner, int) and name in common)
    }
    clusters = model.targets[0].decision.to_stored()[1]
    tensors |= {f"{_DETECTOR}/{name}": array for name, array in clusters.items()}
    header = {
        "backbone": None if is_pretrained else backbone,
        "pretrained": backbone if is_pretrained else None,
        "module": type(model.network.module).__name__,
        "module_outputs": None if model.backbone else module_outputs(model.network),
        "members": len(model.members),
        "shapes": _shapes(model.members[0]),
        "trunk_shapes": trunk and _shapes(trunk.variables),
        "preprocessing": dataclasses.asdict(model.network.preprocess),
        "logits": model.network.classes,
        "other_targets": [*map(_header_of, model.targets[1:])],
    }
    return FORMAT.serialise(header | _header_of(model.targets[0]), tensors)


def _header_of(target: Target) -> dict[str, Any]:
    """The file keeps the softening inside the detector, and the thresholds' curves apart."""
    stages = target.decision.to_stored()[0]
    curves, detector = stages.get("thresholds", {}), stages.get("detector")
    softening = list(stages["softening"].values()) if "softening" in stages else None
    return {
        **{name: getattr(target, name) for name in ("class_names", *_OF_A_TARGET)},
        "calibrator": stages["calibrator"],
        **{name: stages.get(name) for name in ("conformal", "catching", "rule")},
        "abstention": curves.get("of_all"),
        "abstention_if_known": curves.get("of_known"),
        "detector": detector and detector | {"softening": softening},
    }


def _stages_of(header: dict[str, Any]) -> dict[str, Any]:
    curves = {"of_all": header["abstention"], "of_known": header.get("abstention_if_known")}
    softening = (header.get("detector") or {}).get("softening")
    return header | {
        "thresholds": header["abstention"] and curves,
        "softening": softening and {"offset": softening[0], "slopes": softening[1]},
    }


def read_model(path: Path, module: OwnModule | None = None) -> Model:
    header, tensors = FORMAT.read(path)
    try:
        return _model(path, header, tensors, module)
    except UserError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, zlib.error) as error:
        raise UserError(f"{path} is not laid out as dre_jax writes models: {error!r}.") from error


def _model(
    path: Path, header: dict[str, Any], tensors: dict[str, np.ndarray], module: OwnModule | None
) -> Model:
    backbone = _backbone(path, header, module)
    stored = header["preprocessing"]
    shape, mean, std = (tuple(stored[key]) for key in ("image_shape", "mean", "std"))
    levels = stored.get("pixel_range") and tuple(stored["pixel_range"])
    reading = (stored.get("resample", "bilinear"), levels, stored.get("stretch", False))
    mirror = stored.get("mirror", False)
    preprocess = Preprocessing(
        shape, mean, std, stored["crop_size"], *reading, stored.get("decoding", 1), mirror
    )
    classes, parts = header.get("logits", len(header["class_names"])), _parts(tensors)
    members = [_variables(i, header["shapes"], parts) for i in range(header["members"])]
    trunk = _variables(_TRUNK, header.get("trunk_shapes") or {}, parts)
    if isinstance(backbone, Pretrained):
        network = backbone.network(preprocess, classes, trunk)
    elif module is None:
        assert backbone is not None
        network = Network(backbone.build(), preprocess, classes)
    else:
        network = Network.of_own(module, preprocess, classes)
        mistake = f"The module is not the one that {path} was trained on."
        check_shapes(network.shapes, members[0], mistake)
        check_shapes(
            network.trunk.variables if network.trunk else Variables({}, {}), trunk, mistake
        )
        if not behaves_alike(header.get("module_outputs"), network):
            raise UserError(f"{mistake} {OTHER_OUTPUTS}")
    if network.trunk:
        network = dataclasses.replace(network, trunk=network.trunk._replace(variables=trunk))
    targets = [
        _target(each, parts[_DETECTOR]) for each in (header, *header.get("other_targets", ()))
    ]
    return Model(dataclasses.replace(network, example=members[0]), backbone, members, targets)


def _target(header: dict[str, Any], clusters: Mapping[str, np.ndarray]) -> Target:
    decision = Decision.from_stored(_stages_of(header), clusters)
    named = {name: header[name] for name in _OF_A_TARGET if name in header}
    return Target(tuple(header["class_names"]), decision, **named)


def read_image_shape(path: Path) -> tuple[int, ...]:
    return tuple(FORMAT.read(path)[0]["preprocessing"]["image_shape"])


def is_whole(path: Path) -> bool:
    try:
        return bool(FORMAT.read(path))
    except DamagedFile:
        return False


def check_shapes(expected: Variables, given: Variables, mistake: str) -> None:
    ours, theirs = _shapes(expected), _shapes(given)
    names = {*ours, *theirs} - {f"params/{LOGIT_SCALE}"}
    if differing := sorted(name for name in names if ours.get(name) != theirs.get(name)):
        raise UserError(
            f"{mistake} These arrays are missing or have another shape: "
            f"{abbreviated(differing, 5)}."
        )


def _backbone(
    path: Path, header: Mapping[str, Any], module: OwnModule | None
) -> Backbone | Pretrained | None:
    if header.get("pretrained"):
        published = Pretrained(**header["pretrained"])
        if published.family not in FAMILIES:
            raise UserError(f"{path} holds a {published.family}. Upgrade dre_jax to open it.")
        return published
    backbone = header["backbone"] and Backbone(**header["backbone"])
    if module is None and backbone is None:
        raise UserError(
            f"{path} was trained on your own Flax module, {header['module']}, and holds no code. "
            f"Load it from Python: dre_jax.load(path, module={header['module']}(...))."
        )
    if module is None and backbone.name not in BACKBONES:
        raise UserError(f"{path} needs the backbone {backbone.name!r}. Upgrade dre_jax to open it.")
    return backbone


def common_arrays(variables: Sequence[Variables]) -> dict[str, np.ndarray]:
    """Those of which each member has a masked copy."""
    members = [*map(_named, variables)]
    shared = {
        name: common_array([np.asarray(member[name]) for member in members]) for name in members[0]
    }
    return {name: array for name, array in shared.items() if array is not None}


def _parts(tensors: Mapping[str, np.ndarray]) -> dict[str, dict[str, np.ndarray]]:
    parts: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)
    for key, array in tensors.items():
        owner, _, part = key.rpartition("/")
        parts[owner][part] = array
    return parts


def _variables(owner: object, shapes: Mapping[str, Any], parts: Mapping[str, Any]) -> Variables:
    variables = Variables({}, {})
    for name, shape in shapes.items():
        collection, _, path = name.partition("/")
        stored, common = parts[f"{owner}/{name}"], parts[f"{_COMMON}/{name}"]
        if common and owner != _TRUNK:
            array = unpack(common, tuple(shape)) * kept_places(stored, tuple(shape))
        else:
            array = unpack(stored, tuple(shape))
        getattr(variables, collection)[path] = array
    return variables


def _shapes(variables: Variables) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in _named(variables).items()}


def _named(member: Variables) -> dict[str, Any]:
    return {
        f"{collection}/{path}": arrays[path]
        for collection, arrays in member._asdict().items()
        for path in arrays
    }
