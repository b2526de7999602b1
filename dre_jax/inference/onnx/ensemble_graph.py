"""The whole ensemble as one ONNX graph, from uint8 images to calibrated probabilities."""

import functools
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from onnx import TensorProto, helper

from dre_jax.calibration.query import Query
from dre_jax.calibration.stage import Answers
from dre_jax.calibration.thresholds import RISKS
from dre_jax.calibration.unknown import SIGNALS
from dre_jax.errors import UserError
from dre_jax.inference.ensemble import Ensemble
from dre_jax.inference.fusion import fuse
from dre_jax.inference.graph import Unsupported, trace
from dre_jax.inference.model_file import common_arrays
from dre_jax.inference.onnx.export import outputs_of
from dre_jax.inference.onnx.primitives import INPUT, Writer, translate
from dre_jax.inference.prediction import FittedTarget
from dre_jax.models.pretrained.backbone import Pretrained

_OPSET = 18
_IR_VERSION = 8
_KINDS = {"f": TensorProto.FLOAT, "b": TensorProto.BOOL, "i": TensorProto.INT64}
_MOST_BYTES = 2_000_000_000  # Protobuf's limit.


def to_onnx(ensemble: Ensemble) -> bytes:
    network = ensemble.network
    is_pretrained = isinstance(ensemble.backbone, Pretrained)
    is_shared = is_pretrained and len(ensemble.members) > 1
    write = Writer([*common_arrays(ensemble.members).values()] if is_shared else ())
    # Fusing would multiply a pretrained network's kernels, which then need all their bits.
    joined_layers: Any = list if is_pretrained else fuse
    shape = network.preprocess.image_shape
    size = 4 * len(ensemble.members) * sum(leaf.size for leaf in network.shapes.params.values())
    size += 4 * network.trunk_parameters
    if size > _MOST_BYTES:
        raise UserError(
            f"ONNX stores weights densely: {size / 1e9:.1f} GB here, over its 2 GB limit."
        )
    try:
        inputs = translate(write, joined_layers(trace(network.inputs, shape, np.uint8)), INPUT)
        tops = (functools.partial(_top, ensemble, slot) for slot in range(len(ensemble.members)))
        graphs = (joined_layers(trace(top, network.input_shape, np.float32)) for top in tops)
        joined = [translate(write, nodes, inputs) for nodes in graphs]
    except Unsupported as error:
        raise UserError(f"The model uses {error}, which the ONNX export does not cover.") from None
    stacked = write("Concat", *joined, axis=1)
    outputs = [_output(write, ensemble, stacked, name) for name in outputs_of(ensemble)]
    images = helper.make_tensor_value_info(INPUT, TensorProto.UINT8, ["batch", *shape])
    graph = helper.make_graph(
        write.nodes, "dre_jax", [images], outputs, [*write.constants.values()]
    )
    model = helper.make_model(
        graph,
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", _OPSET)],
        producer_name="dre_jax",
    )
    helper.set_model_props(model, _metadata(ensemble))
    return model.SerializeToString()


def _top(ensemble: Ensemble, slot: int, inputs: jax.Array) -> jax.Array:
    """A member's logits, and beside them the signals for any detector."""
    logits, features = ensemble.network.outputs(jax.device_get(ensemble.members[slot]), inputs)
    first = ensemble.targets[0]
    clusters = first.decision.clusters[slot:][:1]
    signals = [each.signals(logits[:, first.columns], features) for each in clusters]
    return jnp.hstack([logits, *signals])


def _output(write: Writer, ensemble: Ensemble, stacked: str, name: str) -> Any:
    """One of the decision's answers, from every member's `_top` side by side."""
    at, field = outputs_of(ensemble)[name]
    targets = ensemble.targets
    classes = ensemble.network.classes
    has_signals = bool(targets[0].decision.clusters)
    # An isotonic map can be steep between close knots, which needs float64.
    dtype = np.float64 if "irova" in targets[0].decision.calibrator.calibrator else np.float32

    def of_target(target: FittedTarget, tops: jax.Array) -> jax.Array:
        signals = tops[..., classes:].mean(axis=1) if has_signals else None
        answers = Answers(tops[..., target.columns].transpose(1, 0, 2), signals)
        return getattr(target.decision.apply(answers, target.decision.rule), field)

    def answer(tops: jax.Array) -> jax.Array:
        tops = tops.astype(dtype).reshape(len(tops), len(ensemble.members), -1)
        if at is None and len(targets) > 1:
            return jnp.hstack([of_target(each, tops)[:, each.shown] for each in targets])
        return of_target(targets[at or 0], tops)

    width = len(ensemble.members) * (classes + SIGNALS * has_signals)
    with jax.enable_x64(dtype == np.float64):
        nodes = trace(answer, (width,), np.float32)
    kind = _KINDS[np.dtype(nodes[-1].dtype).kind]
    write.nodes.append(
        helper.make_node("Cast", [translate(write, nodes, stacked)], [name], to=kind)
    )
    return helper.make_tensor_value_info(name, kind, ["batch", *nodes[-1].shape[1:]])


def _metadata(ensemble: Ensemble) -> dict[str, str]:
    notes: dict[str, Any] = {"class_names": ensemble.class_names}
    detector = ensemble.detector
    if detector:
        notes |= {"unknown_threshold": detector.threshold, "false_alarms": detector.false_alarms}
    first, *others = ensemble.targets
    if others or first.kind != "class":
        notes["targets"] = [target.description for target in ensemble.targets]
    thresholds = first.decision.thresholds
    if thresholds and not others:
        # No confidence reaches 2, and JSON has no infinity.
        notes["risk_thresholds"] = {r: min(thresholds.least_confidence(Query(r)), 2) for r in RISKS}
    if not all(target.decision.rule.is_empty for target in ensemble.targets):
        notes["rules"] = [target.decision.rule._asdict() for target in ensemble.targets]
    form = ensemble.network.preprocess.form
    notes |= {"pixel_range": form.pixel_range, "stretch": form.stretch, "srgb": form.srgb}
    texts = {name: json.dumps(value) for name, value in notes.items()}
    return texts | {"resample": form.resample}
