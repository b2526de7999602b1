"""Export a trained ensemble to ONNX, as a web site, or as a model file with a rule."""

import argparse
from pathlib import Path

from dre_jax import terminal
from dre_jax.cli import rule_flags
from dre_jax.errors import UserError, byte_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a run folder or model file")
    parser.add_argument("--onnx", type=Path, metavar="FILE", help="an ONNX file to write")
    parser.add_argument(
        "--web", type=Path, metavar="DIR", help="a site that predicts in the browser"
    )
    parser.add_argument("--model", dest="file", metavar="FILE", help="a model file to write")
    parser.add_argument("--small", action="store_true", help="one merged member, in 8 bits")
    parser.add_argument("--data", metavar="PATH", help="photos for --small; default: the run's")
    parser.add_argument("--target", metavar="NAME", help="only this one of several targets")
    parser.add_argument(
        "--class-shares", metavar="A=0.9,B=0.1", help="how common each class will be"
    )
    rule_flags.add_arguments(parser, "a rule to store, in place of the model's own")


def run(options: argparse.Namespace) -> None:
    if not (options.onnx or options.web or options.file):
        raise UserError("Say what to write: --onnx FILE, --web DIR or --model FILE.")
    if options.data and not options.small:
        raise UserError("--data gives the photos for --small, which is not asked for.")

    from dre_jax.inference.onnx.export import check_export, export_onnx, outputs_of
    from dre_jax.jobs.load import load
    from dre_jax.serving.site import export_site, site_files

    ensemble = load(options.model)
    if options.target:
        ensemble = ensemble.target(options.target)
    if rule := rule_flags.given(options):
        ensemble = ensemble.with_rule(**rule)
    if options.onnx or options.web:
        check_export(options.onnx)
    if options.web:
        site_files(ensemble, options.web)
    if options.small:
        from dre_jax.jobs.shrink import shrink

        ensemble = shrink(ensemble, options.model.expanduser(), options.data)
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
            f"Wrote {options.onnx}, of {byte_size(options.onnx.expanduser().stat().st_size)}: "
            f"'images', uint8 (batch, {shape}), to 'probs', float32 (batch, "
            f"{len(ensemble.class_names)})" + (f", then {others}" if others else "")
        )
    if options.web:
        export_site(ensemble, options.web, options.model.resolve().stem)
        size = byte_size(sum(path.stat().st_size for path in options.web.iterdir()))
        terminal.say(
            f"Wrote {options.web}, of {size}. Put it on any web host, or try it with: python -m "
            f"http.server --bind 127.0.0.1 --directory {options.web}"
        )
