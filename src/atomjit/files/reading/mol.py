"""Molfiles and SDF, V2000 and V3000. RDKit parses them, and knows which hydrogen atoms the bonds only imply."""

import warnings
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from pathlib import Path

from ase import Atoms

from atomjit.files.reading.text import Frame, read_lines
from atomjit.support.errors import StructureError


def frames(path: Path) -> Iterator[Frame]:
    for is_separator, lines in groupby(read_lines(path), lambda line: line.startswith("$$$$")):
        if not is_separator and (record := "".join(lines)).strip():
            yield partial(_parse, path, record)


def _parse(path: Path, record: str) -> Atoms:
    from rdkit import Chem  # large, and needed for nothing else

    molecule = Chem.MolFromMolBlock(record + "M  END\n", sanitize=False, removeHs=False, strictParsing=False)
    if molecule is None or record.count("\nM  END") > 1:
        raise StructureError("this is not one whole molfile. Check its counts line, and the $$$$ after each molecule.")
    molecule.UpdatePropertyCache(strict=False)
    sites = list(molecule.GetAtoms())
    atoms = Atoms([site.GetAtomicNum() for site in sites], positions=molecule.GetConformer().GetPositions())
    unpaired = sum(site.GetNumRadicalElectrons() for site in sites)
    stated = {"charge": Chem.GetFormalCharge(molecule), "spin": unpaired and unpaired + 1}  # the multiplicity
    atoms.info = {key: value for key, value in stated.items() if value}
    # Some programs list no bonds, or make them all single, and then valences say little.
    if (implied := sum(site.GetTotalNumHs() for site in sites)) and (molecule.GetNumBonds() or len(sites) == 1):
        if 1 not in atoms.numbers:
            raise StructureError(f"the bonds imply {implied} hydrogen atoms with no positions. Add them (obabel -h).")
        warnings.warn(f"{path}: the bonds imply {implied} more hydrogen atoms, which are left out.", stacklevel=2)
    if record.split("\n")[1][20:22] == "2D" and not atoms.positions[:, 2].any():
        warnings.warn(f"{path}: this is a 2D drawing, whose lengths and angles may not be real.", stacklevel=2)
    return atoms
