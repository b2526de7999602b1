"""Predict labels and calibrated confidences for images."""

import argparse
from pathlib import Path

_EXTRAS = {
    "probs": "add every class's probability",
    "set": "add the conformal set of classes",
    "disagreement": "add the share of member pairs that disagree",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run folder or model file")
    parser.add_argument("inputs", metavar="INPUT", nargs="+", help="images, folders or .npy arrays")
    parser.add_argument("--out", type=Path, metavar="FILE.csv", help="default: print a table")
    parser.add_argument("--engine", default="auto", help="auto, xla or sparse")
    for name, text in _EXTRAS.items():
        parser.add_argument(f"--{name}", action="store_true", help=text)
    unsure = parser.add_mutually_exclusive_group()
    unsure.add_argument("--risk", type=float, help="flag as unsure so that the rest err this often")
    unsure.add_argument("--coverage", type=float, help="flag as unsure all but this share")
    parser.add_argument("--skip-unreadable", action="store_true", help="leave out damaged images")


def run(options: argparse.Namespace) -> None:
    from dre_jax.runs.load import load
    from dre_jax.runs.predict import predict

    predict(
        load(options.model, engine=options.engine),
        options.inputs,
        options.out,
        [name for name in _EXTRAS if getattr(options, name)],
        risk=options.risk,
        coverage=options.coverage,
        skip_unreadable=options.skip_unreadable,
    )
