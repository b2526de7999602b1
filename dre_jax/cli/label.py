"""Label photos in a local page, which asks for those that teach most."""

import argparse
import sys
from pathlib import Path

from dre_jax.cli.tuning import cache_compilations


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, metavar="PATH", help="a folder or table of photos")
    parser.add_argument("--port", type=int, default=0, metavar="N", help="default: any free one")
    parser.add_argument(
        "--workdir",
        type=Path,
        metavar="DIR",
        help="for its numbered runs; default: runs/NAME_labelled",
    )
    parser.add_argument("--no-browser", action="store_true", help="only print the address")
    parser.add_argument("--config", metavar="FILE_OR_PRESET", help="as for train")
    parser.set_defaults(overrides={})
    parser.epilog = "Set any config field with a flag such as --config.data.label_column=kind."


def run(options: argparse.Namespace) -> None:
    cache_compilations()

    from dre_jax.config.loading import given_fields
    from dre_jax.labelling.server import label

    source = options.data.expanduser()
    workdir = options.workdir or Path("runs", f"{source.resolve().stem}_labelled")
    opens = sys.stdout.isatty() and not options.no_browser
    label(source, given_fields(options.config) | options.overrides, options.port, workdir, opens)
