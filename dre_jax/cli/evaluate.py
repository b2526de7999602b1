"""Evaluate a finished run on new data, under shift, or on unknown classes."""

import argparse
from pathlib import Path

from dre_jax import terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = "NAME_OR_PATH"
    parser.add_argument("run", metavar="RUN", help="the run's folder")
    parser.add_argument(
        "--data", metavar=source, help="labelled data; default: the run's test split"
    )
    parser.add_argument(
        "--shift", metavar=source, help="synthetic, cifar10_c, cifar100_c, or a folder like theirs"
    )
    parser.add_argument("--open-set", metavar=source, help="images of classes the model lacks")
    parser.add_argument(
        "--open-set-classes",
        metavar="A,B",
        type=lambda text: [name.strip() for name in text.split(",") if name.strip()],
        default=(),
        help="use only these classes of the open set",
    )
    parser.add_argument("--bins", metavar="N", help="of the ECE; default: the run's")
    parser.add_argument("--test-size", metavar="N", help="use only this many examples of each set")
    parser.add_argument("--data-dir", metavar="DIR", help="where named sets live")
    parser.add_argument("--skip-unreadable", action="store_true", help="leave out damaged images")


def run(options: argparse.Namespace) -> None:
    from dre_jax.jobs.evaluate import evaluate

    evaluate(
        **{
            key: value
            for key, value in vars(options).items()
            if key not in ("command", "overrides")
        }
    )
    terminal.say(f"Report: {Path(options.run, 'report.html')}")
