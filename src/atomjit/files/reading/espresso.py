"""Input for Quantum ESPRESSO's pw.x. ASE reads the namelists and cards; qe-tools knows the Bravais lattices."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms, units

from atomjit.files.reading.text import read_lines
from atomjit.support.errors import StructureError

_CARD = re.compile(r"^\s*(atomic_positions|cell_parameters)", re.IGNORECASE)
_LATTICE_KEYS = ("ibrav", "a", "b", "c", "cosab", "cosac", "cosbc", *(f"celldm({index})" for index in range(1, 7)))


def read(path: Path) -> Atoms:
    from ase.io import espresso  # slow to import

    # ASE's parser knows only single quotes, and takes the slash in "./out" for the end of the namelist.
    namelists, cards = espresso.read_fortran_namelist(line.replace('"', "'") for line in read_lines(path))
    cards = [_CARD.sub(lambda match: match[1].upper(), re.split(r"[!#]", card)[0]) for card in cards]
    system = {key.lower().replace(" ", ""): value for key, value in namelists["system"].items()}
    alat = system["celldm(1)"] * units.Bohr if "celldm(1)" in system else system.get("a")
    if system["ibrav"] == 0:
        cell, _ = espresso.get_cell_parameters(cards, alat=alat)
        if cell is None:
            raise StructureError("ibrav is 0 but there is no CELL_PARAMETERS card. Add the cell.")
    else:
        cell = _bravais_cell(system)
    sites = espresso.get_atomic_positions(cards, system["nat"], cell=cell, alat=alat or np.linalg.norm(cell[0]))
    if not sites:
        raise StructureError("there is no ATOMIC_POSITIONS card. Add the atoms.")
    labels, positions, flags = zip(*sites, strict=True)
    atoms = Atoms([espresso.label_to_symbol(label) for label in labels], positions=positions, cell=cell, pbc=True)
    atoms.set_constraint(espresso.convert_constraint_flags(flags))
    if system.get("tot_charge"):
        atoms.info["charge"] = system["tot_charge"]
    if (unpaired := system.get("tot_magnetization", 0)) > 0:  # a negative one has stood for "not set"
        atoms.info["spin"] = unpaired + 1
    return atoms


def _bravais_cell(system: Mapping[str, Any]) -> np.ndarray:
    from qe_tools.parsers import PwInputFile

    # Only the lattice is passed on, since qe-tools is stricter about layout than pw.x is.
    lattice = "".join(f"{key} = {system[key]}\n" for key in _LATTICE_KEYS if key in system)
    cards = "ATOMIC_SPECIES\nH 1.0 H.upf\nATOMIC_POSITIONS crystal\nH 0.0 0.0 0.0\nK_POINTS gamma\n"
    return np.array(PwInputFile(f"&system\n{lattice}/\n{cards}").structure["cell"], dtype=float)
