"""The command line: one thin module a command. Each imports its job only when it runs."""

import argparse
from typing import NoReturn

import dre_jax
from dre_jax.cli import (
    audit,
    calibrate,
    compare,
    distill,
    evaluate,
    explain,
    export,
    finish,
    label,
    predict,
    serve,
    train,
)
from dre_jax.cli.tuning import exit_quickly
from dre_jax.errors import UserError, unknown_name

_COMMANDS = {
    "label": label,
    "audit": audit,
    "train": train,
    "finish": finish,
    "evaluate": evaluate,
    "calibrate": calibrate,
    "predict": predict,
    "explain": explain,
    "export": export,
    "serve": serve,
    "distill": distill,
    "compare": compare,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")


def run_command(arguments: list[str]) -> None:
    parser = _Parser(prog="dre-jax", description="Without a command, it means train.")
    parser.add_argument("--version", action="version", version=dre_jax.__version__)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, command in _COMMANDS.items():
        text = command.__doc__
        command.add_arguments(
            commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        )
    if not arguments:
        parser.print_help()
        return
    if not arguments[0].startswith("-") and arguments[0] not in _COMMANDS:
        raise unknown_name("command", arguments[0], _COMMANDS)
    if arguments[0] not in (*_COMMANDS, "-h", "--help", "--version"):
        arguments = ["train", *arguments]
    arguments, overrides = _split_overrides(arguments)
    options = parser.parse_args(arguments)
    if overrides and not hasattr(options, "overrides"):
        raise UserError(f"{options.command} takes no --config.FIELD flags.")
    options.overrides = overrides
    exit_quickly()
    _COMMANDS[options.command].run(options)


def _split_overrides(arguments: list[str]) -> tuple[list[str], dict[str, str]]:
    """Take out ``--config.a.b=v``, ``--config.a.b v``, and ``--config.a.b`` for true."""
    rest, overrides, waiting = [], {}, list(arguments)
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
