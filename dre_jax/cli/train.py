"""Train an ensemble, or resume training it."""

import argparse
import dataclasses
from pathlib import Path

from dre_jax import terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE_OR_PRESET", help="such as digits or cifar10")
    parser.add_argument(
        "--data", metavar="PATH", help="a folder of class folders, a CSV, an .npz, or a set's name"
    )
    parser.add_argument("--workdir", metavar="DIR", help="default: runs/NAME_OF_THE_CONFIG")
    parser.add_argument("--skip-unreadable", action="store_true", help="leave out damaged images")
    parser.set_defaults(overrides={})
    parser.epilog = "Set any config field with a flag such as --config.train.epochs=3."


def run(options: argparse.Namespace) -> None:
    from dre_jax.config.loading import read_config

    flags = {"data.name": options.data, "data.skip_unreadable": options.skip_unreadable or None}
    given = {name: value for name, value in flags.items() if value is not None}
    config = read_config(options.config, options.overrides | given)
    workdir = Path(options.workdir or Path("runs", _run_name(options.config, config.data.name)))

    from dre_jax.experiment.fitting import fit

    fit(dataclasses.asdict(config), workdir)
    terminal.say(f"Report: {workdir / 'report.html'}")


def _run_name(config: str | None, data: str) -> str:
    path = Path(config or data.replace(":", "_")).resolve()
    return path.name if path.is_dir() else path.stem
