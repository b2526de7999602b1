"""Show the regions that decided an answer, where members differ, and similar training photos."""

import argparse
from pathlib import Path

from dre_jax import terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run folder or model file")
    parser.add_argument(
        "inputs", metavar="INPUT", nargs="+", help="images, folders, CSV or .npy files"
    )
    parser.add_argument("--out", type=Path, metavar="DIR", required=True, help="for explain.html")
    parser.add_argument("--data", metavar="PATH", help="the run's data, if it has moved")


def run(options: argparse.Namespace) -> None:
    from dre_jax.jobs.explain import explain

    explain(options.model, options.inputs, options.out, data=options.data)
    terminal.say(f"Report: {options.out / 'explain.html'}")
