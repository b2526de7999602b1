"""Members that were trained elsewhere, such as by `masked_ensemble`, as a model."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from dre_jax.calibration.decision import Decision
from dre_jax.core.leaves import take
from dre_jax.data.transforms.preprocess import Preprocessing
from dre_jax.errors import UserError
from dre_jax.inference.model_file import Model, check_shapes
from dre_jax.inference.targets import Target
from dre_jax.models.adapters import Function, OwnModule
from dre_jax.models.network import Network, Variables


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
        network, None, members, [Target(names, Decision.unfitted(len(members), len(names)))]
    )


def _flat(network: Network, params: Any) -> Variables:
    if isinstance(network.module, Function):
        return Variables(network.module.parameters(params), {})
    if not isinstance(params, Mapping):
        raise UserError("A Linen module's params are a dictionary. For others, use as_module.")
    return Variables.of(params if "params" in params else {"params": params})
