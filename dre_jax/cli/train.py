"""Train an ensemble, or resume training it."""

import argparse
from pathlib import Path

from dre_jax import terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE_OR_PRESET", help="such as digits or cifar10")
    parser.add_argument(
        "--data", metavar="PATH", help="a folder of class folders, a CSV, an .npz, or a set's name"
    )
    parser.add_argument("--workdir", metavar="DIR", help="default: runs/NAME_OF_THE_CONFIG")
    parser.set_defaults(overrides={})
    parser.epilog = "Set any config field with a flag such as --config.train.epochs=3."


def run(options: argparse.Namespace) -> None:
    from dre_jax.config.loading import read_config

    overrides = options.overrides | ({"data.name": options.data} if options.data else {})
    config = read_config(options.config, overrides)
    name = Path(options.config or config.data.name.replace(":", "_")).resolve().stem
    workdir = Path(options.workdir or Path("runs", name))

    from dre_jax.experiment import fitting

    fitting.run(config, workdir)
    terminal.say(f"Report: {workdir / 'report.html'}")
