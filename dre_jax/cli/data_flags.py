"""The flags for reading data, which train and audit have in common."""

import argparse
from typing import Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--skip-unreadable", action="store_true", help="leave out damaged images")
    parser.add_argument(
        "--corrections",
        metavar="CSV",
        action="append",
        help="an audit.csv to act on; may be repeated",
    )


def fields(options: argparse.Namespace) -> dict[str, Any]:
    names = ("skip_unreadable", "corrections")
    return {f"data.{name}": value for name in names if (value := getattr(options, name))}
