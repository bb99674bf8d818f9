"""Answer an i-PI socket with a model's energy, forces and virial."""

import argparse
import sys
from itertools import islice

from atomjit.cli.options import add_compute_options, add_model_option, load_model, positive_int
from atomjit.cli.serve import port_number
from atomjit.support.errors import AtomjitError, StructureError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="gives the elements, in the engine's order, and the periodicity")
    parser.add_argument("--host", help="where the engine listens (default: localhost)")
    parser.add_argument("--port", type=port_number, help="(default: 31415)")
    parser.add_argument("--unix", metavar="NAME", help="use the UNIX socket /tmp/ipi_NAME instead")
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
    from atomjit.files.reading import read_structures

    atoms = next(islice(read_structures(arguments.file), 1), None)
    if atoms is None:
        raise StructureError(f"{arguments.file} holds no structure.")
    atoms.pbc = choose_periodicity(atoms, arguments.pbc)
    potential = load_model(arguments.model, arguments)
    address = Address(arguments.host or "localhost", arguments.port or 31415, arguments.unix)
    print(f"Connecting to {address} for {atoms.get_chemical_formula()}, pbc={atoms.pbc.tolist()}", file=sys.stderr)
    steps = answer_engine(atoms, potential, address, wait=arguments.wait)
    print(f"The engine closed the connection after {steps} steps.", file=sys.stderr)
    return 0
