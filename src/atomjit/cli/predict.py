"""Energy, forces and stress of each structure in some files."""

import argparse
import functools
import json
from typing import TYPE_CHECKING

from atomjit.cli.inputs import add_input_arguments, input_files, read_inputs
from atomjit.cli.messages import say, warn_about
from atomjit.cli.options import add_compute_options, add_model_option, load_model

if TYPE_CHECKING:
    from ase import Atoms

    from atomjit.files.reading import Entry
    from atomjit.structures.result import Result

_ROW = "{:<16} {:>6} {:>14} {:>10} {:>16} {:>14}  {}"
_HEADER = _ROW.format("formula", "atoms", "energy (eV)", "eV/atom", "max force (eV/Å)", "pressure (GPa)", "file")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument("--json", action="store_true", help="one JSON line a structure, with all forces and the stress")
    add_model_option(parser)
    add_compute_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from atomjit.workflows.prediction.stream import predict_entries

    inputs = read_inputs(input_files(arguments.files), arguments.format)
    load_once = functools.cache(lambda: load_model(arguments.model, arguments))
    status, needs_header = 0, not arguments.json
    for prediction in predict_entries(inputs, load_once):
        if prediction[1] is None:
            say(f"{prediction[0].label}: {prediction[2]}")
            status = 1
            continue
        warn_about(prediction[0].label, *prediction[2].warnings)
        if needs_header:
            print(_HEADER)
            needs_header = False
        print(_json_line(*prediction) if arguments.json else _table_row(*prediction), flush=True)
    return status


def _json_line(entry: "Entry", atoms: "Atoms", result: "Result") -> str:
    return json.dumps(
        {
            "file": str(entry.path),
            "frame": entry.frame,
            "formula": atoms.get_chemical_formula(),
            "energy": result.energy,
            "forces": result.forces.tolist(),
            "stress": None if result.stress is None else result.stress.tolist(),
            "warnings": result.warnings,
        }
    )


def _table_row(entry: "Entry", atoms: "Atoms", result: "Result") -> str:
    from ase.units import GPa

    return _ROW.format(
        atoms.get_chemical_formula(),
        len(atoms),
        f"{result.energy:.5f}",
        f"{result.energy / len(atoms):.5f}",
        f"{(result.forces**2).sum(axis=1).max() ** 0.5:.4f}",
        "-" if result.stress is None else f"{-result.stress[:3].mean() / GPa:.3f}",
        entry.label,
    )
