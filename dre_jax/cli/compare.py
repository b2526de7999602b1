"""Tell whether run B is better than run A; or run a study of several configs and seeds."""

import argparse
from pathlib import Path

from dre_jax import terminal
from dre_jax.cli.tuning import tune_for_training
from dre_jax.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", type=Path, nargs="*", metavar="RUN", help="two finished runs, A and B"
    )
    parser.add_argument("--data", metavar="PATH", help="labelled images; default: B's test split")
    parser.add_argument("--out", type=Path, metavar="FILE.html", help="default: in B's folder")
    parser.add_argument("--config", metavar="STUDY", help="a study's file or name")
    parser.add_argument(
        "--workdir", metavar="DIR", type=Path, help="default: runs/NAME_OF_THE_STUDY"
    )
    parser.add_argument("--small", action="store_true", help="the study's version for a CPU")
    parser.add_argument("--plan", action="store_true", help="only list the runs and their size")
    parser.add_argument("--index", type=int, metavar="N", help="only do this run of the plan")
    parser.set_defaults(overrides={})
    parser.epilog = "A flag such as --config.train.epochs=3 changes every run."


def run(options: argparse.Namespace) -> None:
    is_pair = len(options.runs) == 2 and not (options.config or options.overrides)
    if not is_pair and (options.runs or options.data or options.out or not options.config):
        raise UserError("Give two runs, as in compare RUN_A RUN_B, or a study with --config.")
    tune_for_training()
    if is_pair:
        from dre_jax.jobs.compare import compare_runs

        first, second = options.runs
        terminal.say(f"Pictures: {compare_runs(first, second, options.data, options.out)}")
        return

    from dre_jax.config.study import read_study

    study = read_study(options.config, options.small, options.overrides)

    from dre_jax.studies.compare import compare

    compare(study, options.workdir or Path("runs", study.name), options.index, options.plan)
