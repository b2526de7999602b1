"""The command line."""

import argparse
from typing import NoReturn

import dre_jax
from dre_jax.cli import commands
from dre_jax.cli.flags import FLAGS, WITH_FIELDS
from dre_jax.cli.tuning import exit_quickly
from dre_jax.errors import UserError, unknown_name


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")


def run_command(arguments: list[str]) -> None:
    parser = _Parser(prog="dre-jax", description="Without a command, it means train.")
    parser.add_argument("--version", action="version", version=dre_jax.__version__)
    parsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, flags in FLAGS.items():
        text = getattr(commands, name).__doc__
        epilog = (
            "Set a config field with a flag such as --config.data.group_by=patient."
            if name in WITH_FIELDS
            else None
        )
        command = parsers.add_parser(
            name, help=text, description=text, epilog=epilog, allow_abbrev=False
        )
        for spellings, settings in flags.items():
            command.add_argument(*spellings.split(), **settings)
    if not arguments:
        parser.print_help()
        return
    if not arguments[0].startswith("-") and arguments[0] not in FLAGS:
        raise unknown_name("command", arguments[0], FLAGS)
    if arguments[0] not in (*FLAGS, "-h", "--help", "--version"):
        arguments = ["train", *arguments]
    arguments, overrides = _split_overrides(arguments)
    options = parser.parse_args(arguments)
    if overrides and options.command not in WITH_FIELDS:
        raise UserError(f"{options.command} takes no --config.FIELD flags.")
    options.fields = overrides
    exit_quickly()
    getattr(commands, options.command)(options)


def _split_overrides(arguments: list[str]) -> tuple[list[str], dict[str, str]]:
    """Take out ``--config.a.b=v``, ``--config.a.b v``, and ``--config.a.b`` for true."""
    rest = []
    overrides = {}
    waiting = list(arguments)
    while waiting:
        argument = waiting.pop(0)
        if not argument.startswith("--config."):
            rest.append(argument)
            continue
        name, equals, value = argument.removeprefix("--config.").partition("=")
        if not equals:
            value = waiting.pop(0) if waiting and not waiting[0].startswith("--") else "true"
        overrides[name] = value
    return rest, overrides
