"""Export a trained ensemble to ONNX, or to a model file with a rule."""

import argparse
from pathlib import Path

from dre_jax import terminal
from dre_jax.cli import rule_flags
from dre_jax.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run folder or model file")
    parser.add_argument("--onnx", type=Path, metavar="FILE", help="an ONNX file to write")
    parser.add_argument("--model", dest="file", metavar="FILE", help="a model file to write")
    parser.add_argument("--target", metavar="NAME", help="only this one of several targets")
    parser.add_argument(
        "--class-shares", metavar="A=0.9,B=0.1", help="how common each class will be"
    )
    rule_flags.add_arguments(parser, "a rule to store, in place of the model's own")


def run(options: argparse.Namespace) -> None:
    if not (options.onnx or options.file):
        raise UserError("Say what to write: --onnx FILE or --model FILE.")

    from dre_jax.inference.onnx.export import export_onnx, outputs_of
    from dre_jax.jobs.load import load

    ensemble = load(options.model)
    if options.target:
        ensemble = ensemble.target(options.target)
    if rule := rule_flags.given(options):
        ensemble = ensemble.with_rule(**rule)
    if options.class_shares:
        ensemble = ensemble.with_class_shares(options.class_shares)
    if options.file:
        ensemble.save(options.file)
        terminal.say(f"Wrote {options.file}")
    if options.onnx:
        export_onnx(ensemble, options.onnx)
        shape = ", ".join(map(str, ensemble.network.preprocess.image_shape))
        others = ", ".join(map(repr, [*outputs_of(ensemble)][1:]))
        terminal.say(
            f"Wrote {options.onnx}: 'images', uint8 (batch, {shape}), to 'probs', float32 (batch, "
            f"{len(ensemble.class_names)})" + (f", then {others}" if others else "")
        )
