"""Export a trained ensemble to ONNX."""

import argparse
from pathlib import Path

from dre_jax import terminal
from dre_jax.cli import class_shares


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run folder or model file")
    parser.add_argument(
        "--onnx", type=Path, metavar="FILE", required=True, help="the file to write"
    )
    parser.add_argument(
        "--class-shares",
        type=class_shares.stated,
        metavar="A=0.9,B=0.1",
        help="how common each class will be",
    )


def run(options: argparse.Namespace) -> None:
    from dre_jax.inference.onnx.export import export_onnx
    from dre_jax.jobs.load import load

    ensemble = load(options.model)
    if options.class_shares:
        ensemble = ensemble.with_class_shares(options.class_shares)
    export_onnx(ensemble, options.onnx)
    shape = ", ".join(map(str, ensemble.network.preprocess.image_shape))
    terminal.say(
        f"Wrote {options.onnx}: 'images', uint8 (batch, {shape}), to 'probs', float32 (batch, "
        f"{len(ensemble.class_names)})"
        + (", then 'unknown' and 'unknown_score'" if ensemble.detector else "")
    )
