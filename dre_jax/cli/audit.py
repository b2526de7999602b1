"""Find duplicates, doubtful labels, outliers and rare classes in a data set."""

import argparse
from pathlib import Path

from dre_jax import terminal
from dre_jax.cli import data_flags
from dre_jax.cli.tuning import tune_for_training


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", metavar="PATH", required=True, help="as for train")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", required=True, help="for audit.html and audit.csv"
    )
    parser.add_argument("--config", metavar="FILE_OR_PRESET", help="as for train")
    data_flags.add_arguments(parser)
    parser.set_defaults(overrides={})
    parser.epilog = "Set any config field with a flag such as --config.data.group_by=patient."


def run(options: argparse.Namespace) -> None:
    tune_for_training()

    from dre_jax.config.loading import given_fields
    from dre_jax.jobs.audit import audit

    fields = given_fields(options.config) | options.overrides | data_flags.fields(options)
    audit(options.data, options.out, config=fields)
    terminal.say(f"Report: {options.out / 'audit.html'}")
