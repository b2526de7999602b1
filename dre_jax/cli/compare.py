"""Run a study of several configs and seeds, and tabulate it."""

import argparse
from pathlib import Path

from dre_jax.cli.tuning import tune_for_training


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="STUDY", required=True, help="a study's file or name")
    parser.add_argument(
        "--workdir", metavar="DIR", type=Path, help="default: runs/NAME_OF_THE_STUDY"
    )
    parser.add_argument("--small", action="store_true", help="the study's version for a CPU")
    parser.add_argument("--plan", action="store_true", help="only list the runs and their size")
    parser.add_argument("--index", type=int, metavar="N", help="only do this run of the plan")
    parser.set_defaults(overrides={})
    parser.epilog = "A flag such as --config.train.epochs=3 changes every run."


def run(options: argparse.Namespace) -> None:
    tune_for_training()

    from dre_jax.config.study import read_study

    study = read_study(options.config, options.small, options.overrides)

    from dre_jax.studies.compare import compare

    compare(study, options.workdir or Path("runs", study.name), options.index, options.plan)
