"""Export a trained ensemble to ONNX."""

import argparse
from pathlib import Path

from dre_jax import terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run folder or model file")
    parser.add_argument(
        "--onnx", type=Path, metavar="FILE", required=True, help="the file to write"
    )


def run(options: argparse.Namespace) -> None:
    from dre_jax.inference.onnx.export import export_onnx
    from dre_jax.runs.load import load

    ensemble = load(options.model)
    export_onnx(ensemble, options.onnx)
    shape = ", ".join(map(str, ensemble.network.preprocess.image_shape))
    terminal.say(
        f"Wrote {options.onnx}: 'images', uint8 (batch, {shape}), to 'probs', float32 (batch, "
        f"{len(ensemble.class_names)})"
    )
