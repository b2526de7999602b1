"""Answer over HTTP, with a page for dropping photos."""

import argparse
import os
from pathlib import Path

from dre_jax.cli import rule_flags
from dre_jax.cli.tuning import cache_compilations


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run folder or model file")
    parser.add_argument(
        "--port", type=int, default=8000, metavar="N", help="default: 8000; 0 is any free one"
    )
    parser.add_argument(
        "--host", default="127.0.0.1", help="default: this machine alone; 0.0.0.0 is everyone"
    )
    parser.add_argument("--token", help="that requests must give; default: $DRE_TOKEN, or none")
    rule_flags.add_arguments(parser, "a rule, in place of the model's own")


def run(options: argparse.Namespace) -> None:
    from dre_jax.jobs.load import load
    from dre_jax.serving.service import serve

    cache_compilations()
    ensemble = load(options.model)
    if rule := rule_flags.given(options):
        ensemble = ensemble.with_rule(**rule)
    token = options.token or os.environ.get("DRE_TOKEN")
    serve(ensemble, Path(options.model).resolve().stem, options.host, options.port, token)
