"""Predict labels and calibrated confidences for images."""

import argparse
from pathlib import Path

from dre_jax.cli import rule_flags
from dre_jax.cli.tuning import cache_compilations

_EXTRAS = {
    "probs": "add every class's probability",
    "set": "add the conformal set of classes",
    "disagreement": "add the share of member pairs that disagree",
    "unknown": "add whether the image is unlike the training images, and its score",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run folder or model file")
    parser.add_argument(
        "inputs", metavar="INPUT", nargs="+", help="images, folders, CSV or .npy files"
    )
    parser.add_argument("--out", type=Path, metavar="FILE.csv", help="default: print a table")
    parser.add_argument("--target", metavar="NAME", help="only this one of several targets")
    parser.add_argument("--engine", default="auto", help="auto, xla or sparse")
    for name, text in _EXTRAS.items():
        parser.add_argument(f"--{name}", action="store_true", help=text)
    rule = rule_flags.add_arguments(parser, "a rule, in place of the model's own")
    rule.add_argument("--coverage", type=float, help="flag as unsure all but this share")
    parser.add_argument(
        "--set-kind",
        choices=("threshold", "by_class"),
        help="add the smallest sets, or those that cover each class",
    )
    parser.add_argument(
        "--class-shares",
        metavar="A=0.9,B=0.1",
        help="how common each class is among the inputs, or 'estimate'",
    )
    parser.add_argument("--skip-unreadable", action="store_true", help="leave out damaged images")


def run(options: argparse.Namespace) -> None:
    from dre_jax.jobs.load import load
    from dre_jax.jobs.predict import predict

    cache_compilations()
    options.set |= options.set_kind is not None
    ensemble = load(options.model, engine=options.engine)
    predict(
        ensemble.target(options.target) if options.target else ensemble,
        options.inputs,
        options.out,
        [name for name in _EXTRAS if getattr(options, name)],
        options.class_shares,
        coverage=options.coverage,
        **rule_flags.given(options),
        set_kind=options.set_kind,
        skip_unreadable=options.skip_unreadable,
    )
