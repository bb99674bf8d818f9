"""The `atomjit` command. Each subcommand's module has `add_arguments(parser)` and `run(arguments)`."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version

from atomjit.cli import export, ipi, models, phonons, predict, relax, serve
from atomjit.support.errors import AtomjitError

COMMANDS = (predict, relax, phonons, serve, ipi, export, models)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="atomjit", description="Fast interatomic potentials.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=version("atomjit"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments)
    except (AtomjitError, OSError) as error:
        print(f"atomjit: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
