"""The flags that say how answers are acted on, which several commands have in common."""

import argparse
from typing import Any

_NAMES = ("risk", "catch", "costs", "guarantee")


def add_arguments(parser: argparse.ArgumentParser, title: str) -> Any:
    """Gives the flags' group."""
    group = parser.add_argument_group(title)
    group.add_argument(
        "--catch",
        metavar="CLASS=0.95",
        action="append",
        help="flag enough images to catch this share of the class",
    )
    group.add_argument(
        "--cost",
        "--costs",
        dest="costs",
        metavar="CLASS=20",
        action="append",
        help="answer at the least expected cost, if missing the class costs this and other "
        "mistakes 1; TRUTH:ANSWER=20 prices one confusion",
    )
    group.add_argument(
        "--risk", type=float, metavar="SHARE", help="flag as unsure so that the rest err this often"
    )
    group.add_argument(
        "--guarantee",
        type=float,
        metavar="SHARE",
        help="make --risk and --catch bounds that hold with this confidence, such as 0.9",
    )
    return group


def given(options: argparse.Namespace) -> dict[str, Any]:
    values = {name: getattr(options, name) for name in _NAMES}
    return {n: ",".join(v) if type(v) is list else v for n, v in values.items() if v is not None}
