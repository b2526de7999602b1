"""model.safetensors: a whole ensemble without code. docs/files.md describes the format."""

import collections
import dataclasses
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dre_jax import migrations
from dre_jax.calibration.decision import Decision
from dre_jax.core.leaves import take
from dre_jax.data.transforms.preprocess import Preprocessing
from dre_jax.errors import UserError, abbreviated
from dre_jax.files import atomic_write
from dre_jax.inference.prediction import FittedTarget
from dre_jax.inference.tensor_file import (
    DamagedFile,
    TensorFormat,
    common_array,
    kept_places,
    pack,
    unpack,
)
from dre_jax.models.adapters import Function, OwnModule
from dre_jax.models.backbones import BACKBONES, Backbone
from dre_jax.models.behaviour import OTHER_OUTPUTS, behaves_alike, module_outputs
from dre_jax.models.network import LOGIT_SCALE, Network, Variables
from dre_jax.models.pretrained.backbone import FAMILIES, Pretrained

FORMAT = TensorFormat("model file", "dre_jax", version=4)
RUN_MODEL_NAME = "model.safetensors"
_TRUNK = "trunk"
_COMMON = "common"
_DETECTOR = "detector"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """What the file holds."""

    network: Network
    backbone: Backbone | Pretrained | None  # None for a user's own module.
    members: Sequence[Variables]
    targets: Sequence[FittedTarget]  # They share one detector.

    @property
    def class_names(self) -> tuple[str, ...]:
        """Of the probabilities' columns. Beside other targets, a yes or no has only the one."""
        if len(self.targets) == 1:
            return self.targets[0].class_names
        return tuple(name for t in self.targets for name in t.qualified_names[t.shown])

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
    trunk = model.network.trunk
    is_pretrained = isinstance(model.backbone, Pretrained)
    members = [_named(member) for member in model.members]
    common = common_arrays(model.members) if members[1:] else {}
    # A member's own signs take less room than all of them.
    common = {name: a for name, a in common.items() if "signs" not in pack(members[0][name])}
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
        "targets": [
            {**vars(t), "decision": None, **t.decision.to_stored()[0]} for t in model.targets
        ],
    }
    return FORMAT.serialise(header, tensors)


def read_model(path: Path, module: OwnModule | None = None) -> Model:
    header, tensors = FORMAT.read(path)
    try:
        return _model(path, migrations.model_header(header), tensors, module)
    except UserError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, zlib.error) as error:
        raise UserError(f"{path} is not laid out as dre_jax writes models: {error!r}.") from error


def _model(
    path: Path, header: dict[str, Any], tensors: dict[str, np.ndarray], module: OwnModule | None
) -> Model:
    backbone = _backbone(path, header, module)
    stored = header["preprocessing"].items()
    fields: Any = {name: tuple(v) if type(v) is list else v for name, v in stored}
    preprocess = Preprocessing(**fields)
    classes = header["logits"]
    parts = _parts(tensors)
    members = [_variables(i, header["shapes"], parts) for i in range(header["members"])]
    trunk = _variables(_TRUNK, header["trunk_shapes"] or {}, parts)
    if isinstance(backbone, Pretrained):
        network = backbone.network(preprocess, classes, trunk)
        members = [Variables(migrations.with_wider_heads(each.params), {}) for each in members]
    elif backbone:
        network = Network(backbone.build(), preprocess, classes)
    else:
        network = Network.of_own(module, preprocess, classes)
        mistake = f"The module is not the one that {path} was trained on."
        check_shapes(network.shapes, members[0], mistake)
        check_shapes(
            network.trunk.variables if network.trunk else Variables({}, {}), trunk, mistake
        )
        if not behaves_alike(header["module_outputs"], network):
            raise UserError(f"{mistake} {OTHER_OUTPUTS}")
    if network.trunk:
        network = dataclasses.replace(network, trunk=network.trunk._replace(variables=trunk))
    targets = [_target(each, parts[_DETECTOR]) for each in header["targets"]]
    return Model(dataclasses.replace(network, example=members[0]), backbone, members, targets)


def _target(header: dict[str, Any], clusters: Mapping[str, np.ndarray]) -> FittedTarget:
    decision = Decision.from_stored(header, clusters)
    return FittedTarget(
        header["name"],
        tuple(header["class_names"]),
        header["kind"],
        decision=decision,
        start=header["start"],
    )


def is_whole(path: Path) -> bool:
    try:
        return bool(FORMAT.read(path))
    except DamagedFile:
        return False


def check_shapes(expected: Variables, given: Variables, mistake: str) -> None:
    ours = _shapes(expected)
    theirs = _shapes(given)
    names = {*ours, *theirs} - {f"params/{LOGIT_SCALE}"}
    differing = sorted(name for name in names if ours.get(name) != theirs.get(name))
    if differing:
        raise UserError(
            f"{mistake} These arrays are missing or have another shape: "
            f"{abbreviated(differing, 5)}."
        )


def _backbone(
    path: Path, header: Mapping[str, Any], module: OwnModule | None
) -> Backbone | Pretrained | None:
    if header["pretrained"]:
        published = Pretrained(**header["pretrained"])
        if published.family not in FAMILIES:
            raise UserError(f"{path} holds a {published.family}. Upgrade dre_jax to open it.")
        return published
    backbone = header["backbone"] and Backbone(**header["backbone"])
    if module is None and backbone is None:
        raise UserError(
            f"{path} was trained on your own Flax module, {header['module']}, and holds no code. "
            f"Give it with --module FILE.py:{header['module']}, or in Python with module=."
        )
    if backbone and backbone.name not in BACKBONES:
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
        stored = parts[f"{owner}/{name}"]
        common = parts[f"{_COMMON}/{name}"]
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


def imported_model(
    module: OwnModule,
    params: Any,
    class_names: Sequence[Any],
    image_shape: Sequence[int],
    mean: Any,
    std: Any,
) -> Model:
    if len(image_shape) != 3 or image_shape[-1] not in (1, 3):
        raise UserError(f"image_shape must be (height, width, 1 or 3); got {image_shape}.")
    mean, std = (
        tuple(np.resize(each, image_shape[-1]).astype(float).tolist()) for each in (mean, std)
    )
    names = tuple(map(str, class_names))
    network = Network.of_own(module, Preprocessing(tuple(image_shape), mean, std), len(names))
    stacked = jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), _flat(network, params))
    counts = {leaf.shape[:1] for leaf in jax.tree.leaves(stacked)}
    mistake = "params must be like the module's variables, with a leading member axis."
    if len(counts) != 1 or () in counts:
        raise UserError(mistake)
    members = [take(stacked, slot) for slot in range(counts.pop()[0])]
    check_shapes(network.shapes, members[0], mistake)
    return Model(
        network,
        None,
        members,
        [FittedTarget("", names, decision=Decision.unfitted(len(members), len(names)))],
    )


def _flat(network: Network, params: Any) -> Variables:
    if isinstance(network.module, Function):
        return Variables(network.module.parameters(params), {})
    if not isinstance(params, Mapping):
        raise UserError("A Linen module's params are a dictionary. For others, use as_module.")
    return Variables.of(params if "params" in params else {"params": params})
