"""Protein Data Bank files, with what ASE passes over: symmetry, occupancy, the dummy cell and unnamed elements."""

import io
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import gemmi
from ase import Atoms
from ase.io.proteindatabank import read_proteindatabank

from atomjit.files.reading.sites import element_named, refuse_partial
from atomjit.files.reading.text import Frame, read_lines
from atomjit.support.errors import StructureError


def frames(path: Path) -> Iterator[Frame]:
    cell = ""  # holds for every later model
    sites: list[str] = []
    for line in read_lines(path):
        if line.startswith("CRYST1"):
            cell = line
        elif line.startswith(("ATOM", "HETATM")):
            sites.append(line.rstrip().ljust(80))
        elif line.startswith(("END", "MODEL")) and sites:
            yield partial(_parse, cell, sites)
            sites = []
    if sites:
        yield partial(_parse, cell, sites)


def _parse(cell: str, sites: list[str]) -> Atoms:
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
            refuse_partial(site[12:16].strip(), site[54:60].strip())
    text = cell + "".join(f"{site[:76]}{_element(site).upper():>2}\n" for site in sites)
    return read_proteindatabank(io.StringIO(text), read_arrays=False)


def _element(site: str) -> str:
    """From its own column, or else from the atom's name, in which a one-letter symbol starts a column later."""
    if stated := element_named(site[76:78].strip()):
        return stated
    name = site[12:16]
    letters = name.strip().lstrip("0123456789")
    short, long = element_named(letters[:1]), element_named(letters[:2]) if len(letters) > 1 else None
    residue = gemmi.find_tabulated_residue(site[17:20].strip())
    if short and (not long or (residue is not None and residue.is_standard() and letters.isupper())):
        return short
    if long and (not short or name[0].isalpha() or letters[1].islower()):
        return long
    raise StructureError(
        f"no element names: atom {site[6:11].strip()} is called {letters!r}, which does not settle its element. "
        "Fill in the element column (77 and 78)."
    )
