"""Train one sparse network on a finished run's calibrated predictions."""

import argparse
from pathlib import Path

from dre_jax import terminal
from dre_jax.cli.tuning import tune_for_training


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the teacher's run folder")
    parser.add_argument("--workdir", metavar="DIR", required=True, help="the student's run folder")
    parser.set_defaults(overrides={})
    parser.epilog = "Change the student with flags such as --config.method.density=0.1."


def run(options: argparse.Namespace) -> None:
    tune_for_training()

    from dre_jax.jobs.distill import distill

    distill(options.run, options.workdir, config=options.overrides)
    terminal.say(f"Report: {Path(options.workdir, 'report.html')}")
