"""Make a model from a stopped run, without training on."""

import argparse
from pathlib import Path

from dre_jax import terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the run's folder")
    parser.add_argument("--data", metavar="PATH", help="the run's data, if it has moved")


def run(options: argparse.Namespace) -> None:
    from dre_jax.jobs.finish import finish

    finish(options.run, data=options.data)
    terminal.say(f"Report: {Path(options.run, 'report.html')}")
