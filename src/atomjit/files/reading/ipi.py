"""The cell and units that i-PI puts in an XYZ file's comment line or a PDB file's title."""

import re
import warnings

import numpy as np
from ase import Atoms, units

from atomjit.support.errors import StructureError

CELL = re.compile(r"CELL[(\[{](abcABC|H|GENH)[)\]}]:([-+\d.eE\s]*)")
_LENGTHS = {"atomic_unit": units.Bohr, "angstrom": 1.0, "ase": 1.0, "nanometer": 10.0, "picometer": 0.01}


def apply_header(atoms: Atoms, header: str, default_unit: str) -> Atoms:
    stated = dict(re.findall(r"\b(\w+)\{(\w*)\}", CELL.sub("", header)))
    cell_unit = stated.pop("cell", None)
    quantity, unit = next(iter(stated.items()), ("positions", None))
    if not quantity.startswith(("positions", "x_centroid")):
        raise StructureError(f"this i-PI trajectory holds {quantity}, not positions. Use the file of positions.")
    if unknown := {unit, cell_unit} - {None, *_LENGTHS}:
        raise StructureError(f"i-PI's unit {unknown.pop()!r} is not known here. Have it write positions{{angstrom}}.")
    if match := CELL.search(header):
        values = np.array(match[2].split()[: 6 if match[1] == "abcABC" else 9], dtype=float)
        shaped = values.reshape(6 if match[1] == "abcABC" else (3, 3))
        atoms.cell, atoms.pbc = shaped.T if match[1] == "H" else shaped, True  # H has the vectors as columns
        if not (unit and cell_unit):
            warnings.warn("An i-PI header lacks positions{unit} or cell{unit}; as in i-PI, it is bohr.", stacklevel=2)
    atoms.cell = atoms.cell.array * _LENGTHS[cell_unit or default_unit]
    atoms.positions *= _LENGTHS[unit or default_unit]
    return atoms
