"""Answer an i-PI socket with a model's energy, forces and virial."""

import argparse
import sys
from pathlib import Path

from atomjit.cli.inputs import first_structures, input_files
from atomjit.cli.messages import about
from atomjit.cli.options import add_compute_options, add_model_option, load_model, positive_int
from atomjit.cli.serve import port_number
from atomjit.support.errors import AtomjitError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="gives the elements, in the engine's order, and the periodicity")
    parser.add_argument("--host", help="where the engine listens (default: localhost)")
    parser.add_argument("--port", type=port_number, help="(default: 31415)")
    parser.add_argument("--unix", metavar="NAME", help="use the UNIX socket PREFIX + NAME instead")
    parser.add_argument(
        "--sockets-prefix",
        "--sockets_prefix",
        "-S",
        default="/tmp/ipi_",
        metavar="PREFIX",
        help="as given to i-PI (default: %(default)s)",
    )
    parser.add_argument(
        "--pbc",
        action=argparse.BooleanOptionalAction,
        help="whether the engine's cell is periodic (default: as FILE says)",
    )
    parser.add_argument(
        "--wait", type=positive_int, default=60, help="seconds to wait for the engine to listen (default: %(default)s)"
    )
    add_model_option(parser)
    add_compute_options(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.unix is not None and (arguments.host is not None or arguments.port is not None):
        raise AtomjitError("--unix names a local socket, so it takes neither --host nor --port.")
    from atomjit.calculator.ipi import Address, answer_engine, choose_periodicity

    [atoms] = first_structures(input_files([Path(arguments.file)]), None, 1)
    atoms.pbc = choose_periodicity(atoms, arguments.pbc)
    potential = load_model(arguments.model, arguments)
    unix = None if arguments.unix is None else arguments.sockets_prefix + arguments.unix
    address = Address(arguments.host or "localhost", arguments.port or 31415, unix)
    print(f"Connecting to {address} for {atoms.get_chemical_formula()}, pbc={atoms.pbc.tolist()}", file=sys.stderr)
    with about(arguments.file):
        steps = answer_engine(atoms, potential, address, wait=arguments.wait)
    print(f"The engine closed the connection after {steps} steps.", file=sys.stderr)
    return 0
