"""The whole ensemble as one ONNX graph, from uint8 images to calibrated probabilities."""

import functools
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from onnx import TensorProto, helper

from dre_jax.calibration import Calibrator
from dre_jax.calibration.abstention import RISKS
from dre_jax.calibration.maps import TIE_BREAK, Map
from dre_jax.calibration.softening import BEND
from dre_jax.errors import UserError
from dre_jax.inference.ensemble import Ensemble
from dre_jax.inference.fusion import fuse
from dre_jax.inference.graph import Unsupported, trace
from dre_jax.inference.onnx.primitives import INPUT, Writer, translate
from dre_jax.pooling import dropped_from_each_end

_OPSET, _IR_VERSION = 18, 8
_MOST_BYTES = 2_000_000_000  # Protobuf's limit.
_TINY = np.float64(1e-300)


def to_onnx(ensemble: Ensemble) -> bytes:
    network, write = ensemble.network, Writer()
    shape = network.preprocess.image_shape
    size = 4 * len(ensemble.members) * sum(leaf.size for leaf in network.shapes.params.values())
    size += 4 * network.trunk_parameters
    if size > _MOST_BYTES:
        raise UserError(
            f"ONNX stores weights densely: {size / 1e9:.1f} GB here, over its 2 GB limit."
        )
    try:
        inputs = translate(write, fuse(trace(network.inputs, shape, np.uint8)), INPUT)
        tops = (functools.partial(_top, ensemble, slot) for slot in range(len(ensemble.members)))
        graphs = (fuse(trace(top, network.input_shape, np.float32)) for top in tops)
        joined = [translate(write, nodes, inputs) for nodes in graphs]
    except Unsupported as error:
        raise UserError(f"The model uses {error}, which the ONNX export does not cover.") from None
    logits, outputs = joined, []

    def output(name: str, value: str, kind: int, *widths: int) -> None:
        write.nodes.append(helper.make_node("Cast", [value], [name], to=kind))
        outputs.append(helper.make_tensor_value_info(name, kind, ["batch", *widths]))

    if detector := ensemble.detector:
        logits = [write("Slice", own, [0], [network.classes], [1]) for own in joined]
        signals = write("Slice", write("Mean", *joined), [network.classes], [2**62], [1])
        centred = write("Sub", signals, np.array(detector.centre, np.float32))
        score = write("MatMul", centred, np.array(detector.weights, np.float32))
        if softening := detector.softening:
            rise = write("MatMul", signals, np.float32(BEND * np.array(softening.slopes)[:, None]))
            bent = write("Softplus", write("Add", rise, np.float32(BEND * softening.offset)))
            factors = write("Exp", write("Div", bent, np.float32(-BEND)))
            logits = [write("Mul", own, factors) for own in logits]
    probs = _calibrated(write, logits, ensemble.calibrator)
    output("probs", probs, TensorProto.FLOAT, network.classes)
    if detector:
        output("unknown", write("Greater", score, np.float32(detector.threshold)), TensorProto.BOOL)
        output("unknown_score", score, TensorProto.FLOAT)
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
    if ensemble.detector is None:
        return logits
    return jnp.hstack([logits, ensemble.detector.clusters[slot].signals(logits, features, jnp)])


def _metadata(ensemble: Ensemble) -> dict[str, str]:
    notes: dict[str, Any] = {"class_names": ensemble.class_names}
    if detector := ensemble.detector:
        notes |= {"unknown_threshold": detector.threshold, "false_alarms": detector.false_alarms}
    if curve := ensemble.abstention_if_known or ensemble.abstention:
        # No confidence reaches 2, and JSON has no infinity.
        notes["risk_thresholds"] = {r: min(curve.least_confidence(r, None), 2) for r in RISKS}
    form = ensemble.network.preprocess.form
    notes |= {"pixel_range": form.pixel_range, "stretch": form.stretch}
    texts = {name: json.dumps(value) for name, value in notes.items()}
    return texts | {"resample": form.resample}


def _calibrated(write: Writer, logits: list[str], calibrator: Calibrator) -> str:
    # An isotonic map can be steep between close knots, which needs float64.
    kind: Any = np.float64 if "irova" in calibrator.recipe.calibrator else np.float32
    members = [
        write("Unsqueeze", _mapped(write, _cast(write, own, kind), each, kind), [0])
        for own, each in zip(logits, calibrator.before or [Map()] * len(logits), strict=True)
    ]
    stacked, pooling = write("Concat", *members, axis=0), calibrator.recipe.pooling
    if dropped := dropped_from_each_end(pooling, len(members)):
        stacked = write("TopK", stacked, [len(members) - dropped], outputs=2, axis=0)
        stacked = write("Slice", stacked, [dropped], [len(members)], [0])
    reduction = "ReduceMean" if pooling == "logit_mean" else "ReduceLogSumExp"
    pooled = write(reduction, stacked, [0], keepdims=0)
    log_probs = _mapped(write, pooled, calibrator.after, kind)
    if calibrator.shares is None:
        return write("Exp", log_probs)
    return write("Softmax", write("Add", log_probs, calibrator.class_offsets.astype(kind)))


def _cast(write: Writer, value: str, kind: Any) -> str:
    return write("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(kind)))


def _mapped(write: Writer, logits: str, each: Map, kind: Any) -> str:
    """The log-probabilities of `Map.__call__`."""
    log_probs = write("LogSoftmax", write("Div", logits, kind(each.temperature)))
    if each.mixture is None and each.knots is None:
        return log_probs
    probs = write("Exp", log_probs)
    if each.mixture is not None:
        scaled, unscaled, uniform = map(kind, each.mixture)
        classes = _cast(write, write("Shape", logits, start=1), kind)
        mixed = write("Add", write("Mul", probs, scaled), write("Div", uniform, classes))
        mixed = write("Add", mixed, write("Mul", write("Softmax", logits), unscaled))
    else:
        mixed = write("Add", _isotonic(write, probs, each), write("Mul", probs, kind(TIE_BREAK)))
    return write("LogSoftmax", write("Log", write("Max", mixed, np.finfo(kind).tiny)))


def _isotonic(write: Writer, probs: str, each: Map) -> str:
    """Each class's piecewise linear function, as a sum of clipped ramps."""
    assert each.knots is not None
    longest = max(2, *(len(x) for x, _ in each.knots))
    x, y = np.stack(
        [np.pad(knots, ((0, 0), (0, longest - len(knots[0]))), "edge") for knots in each.knots], 1
    )
    along = write("Sub", write("Unsqueeze", probs, [2]), x[:, :-1])
    ramps = write("Div", along, np.maximum(np.diff(x), _TINY))
    ramps = write("Min", write("Max", ramps, np.float64(0)), np.float64(1))
    return write(
        "Add", write("ReduceSum", write("Mul", ramps, np.diff(y)), [2], keepdims=0), y[:, 0]
    )
