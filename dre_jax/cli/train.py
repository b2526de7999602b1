"""Train an ensemble, or resume training it."""

import argparse
from pathlib import Path

from dre_jax import terminal
from dre_jax.cli import data_flags, rule_flags
from dre_jax.cli.tuning import tune_for_training


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        metavar="FILE_OR_PRESET",
        help="such as digits or cifar10; default: photos, or auto for small images",
    )
    parser.add_argument(
        "--data", metavar="PATH", help="a folder of class folders, a CSV, an .npz, or a set's name"
    )
    parser.add_argument("--workdir", metavar="DIR", help="default: runs/NAME_OF_THE_CONFIG")
    data_flags.add_arguments(parser)
    parser.add_argument("--verbose", action="store_true", help="also print the tables of metrics")
    rule_flags.add_arguments(parser, "a rule to store in the model")
    several = parser.add_argument_group("one run in several processes")
    several.add_argument("--distributed", action="store_true", help="under Slurm or Open MPI")
    several.add_argument("--coordinator", metavar="HOST:PORT", help="elsewhere: where 0 listens")
    several.add_argument("--processes", type=int, metavar="N", help="how many there are")
    several.add_argument("--process-id", type=int, metavar="I", help="this one, from 0")
    parser.set_defaults(overrides={})
    parser.epilog = "Set any config field with a flag such as --config.train.epochs=3."


def run(options: argparse.Namespace) -> None:
    place = (options.coordinator, options.processes, options.process_id)
    is_one_process = not options.distributed and place == (None, None, None)
    tune_for_training(is_one_process)

    from dre_jax import hosts
    from dre_jax.config.loading import given_fields, read_config

    if not is_one_process:
        hosts.join(*place)
        if not hosts.is_first():
            terminal.silence()
    source = {} if options.data is None else {"data.name": options.data}
    fields = given_fields(options.config) | options.overrides | source | data_flags.fields(options)
    fields |= {f"eval.{name}": value for name, value in rule_flags.given(options).items()}
    fields |= {"eval.verbose": True} if options.verbose else {}
    name = _run_name(options.config, read_config(fields).data.name)
    workdir = Path(options.workdir or Path("runs", name))

    from dre_jax.jobs.fit import fit

    fit(fields, workdir)
    terminal.say(f"Report: {workdir / 'report.html'}")


def _run_name(config: str | None, data: str) -> str:
    path = Path(config or data.replace(":", "_")).resolve()
    return path.name if path.is_dir() else path.stem
