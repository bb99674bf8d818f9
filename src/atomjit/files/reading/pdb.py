"""Protein Data Bank files, with what libraries pass over: symmetry, occupancy, the dummy cell and unnamed elements."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, pairwise
from pathlib import Path

from ase import Atoms

from atomjit.files.reading import ipi
from atomjit.files.reading.residues import elements, is_biological
from atomjit.files.reading.sites import check_full, element_named
from atomjit.files.reading.text import Frame, read_lines
from atomjit.support.errors import StructureError


def frames(path: Path) -> Iterator[Frame]:
    cell = title = ""  # these hold for every later model
    sites: list[str] = []
    for line in chain(read_lines(path), ["END"]):
        if line.startswith("CRYST1"):
            cell = line
        elif line.startswith("TITLE") and "cell{" in line:
            title = line
        elif line.startswith(("ATOM", "HETATM")):
            sites.append(line.rstrip().ljust(80))
        elif line.startswith(("END", "MODEL")) and sites:
            yield partial(_parse, title, cell, sites)
            sites = []


def _parse(title: str, cell: str, sites: list[str]) -> Atoms:
    if cell and {float(length) for length in cell[6:33].split()} <= {0.0, 1.0}:
        cell = ""  # how the format says that there is no cell
    group = cell[55:66].strip()
    if group.replace(" ", "").upper() not in ("", "P1", "P11"):
        raise StructureError(
            f"the CRYST1 line names space group {group}, so it is ambiguous whether the atoms listed are the whole "
            "cell or only part of it. Save it as a CIF, or write P 1 there if they are the whole cell."
        )
    for site in sites:
        # Many programs write 0 where they have no occupancy to give.
        if site[54:60].strip() and 0 < float(site[54:60]) < 0.995:
            check_full(site[12:16].strip(), float(site[54:60]))
    names, residues = [site[12:16].strip() for site in sites], [site[17:21].strip() for site in sites]
    positions = [[float(site[start : start + 8]) for start in (30, 38, 46)] for site in sites]
    atoms = Atoms(elements(names, residues, list(map(_stated_element, sites))), positions=positions, pbc=bool(cell))
    if cell:
        atoms.cell = [float(cell[start:end]) for start, end in pairwise((6, 15, 24, 33, 40, 47, 54))]
    if charge := sum(int(site[79] + site[78]) for site in sites if re.fullmatch(r"\d[-+]", site[78:80])):
        atoms.info["charge"] = charge
    return ipi.apply_header(atoms, title, "angstrom")


def _stated_element(site: str) -> str | None:
    """From its own column, or from a name laid out as only those of two-letter elements are."""
    aligned = re.fullmatch(r"[A-Za-z]{2}\d? +", site[12:16]) and not is_biological(site[17:21].strip())
    return element_named(site[76:78].strip()) or (element_named(site[12:14]) if aligned else None)
