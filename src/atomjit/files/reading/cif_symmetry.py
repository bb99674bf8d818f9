"""From a CIF's asymmetric unit to its whole cell."""

import re

import gemmi
import numpy as np
from ase import Atoms
from ase.cell import Cell
from scipy.spatial import KDTree

from atomjit.files.reading.cif_syntax import Items, first_value
from atomjit.support.errors import StructureError

_SAME_IMAGE = 0.4  # Å; nearer images of one site are one atom on a special position, given to few decimals
_SAME_SITE = 0.05  # Å; nearer sites are one atom listed twice


def candidate_operations(items: Items, cell: Cell) -> list[list[gemmi.Op]]:
    """The symmetry operations: one set, or two where a group is named without its choice of origin."""
    if magnetic := items.get("_space_group_symop_magn_operation_xyz"):
        centrings = items.get("_space_group_symop_magn_centering_xyz", ["x,y,z,+1"])
        spatial = [[_operation(text.rpartition(",")[0]) for text in texts] for texts in (centrings, magnetic)]
        return [[centring * operation for centring in spatial[0] for operation in spatial[1]]]
    for tag in ("_space_group_symop_operation_xyz", "_symmetry_equiv_pos_as_xyz"):
        if listed := [text for text in items.get(tag, []) if text]:
            return [_closed([_operation(text) for text in listed])]
    if hall := first_value(items, "_space_group_name_hall", "_symmetry_space_group_name_hall"):
        return [list(gemmi.symops_from_hall(hall))]
    tags = ("_space_group_name_h-m_alt", "_symmetry_space_group_name_h-m")
    name = first_value(items, *tags, "_space_group_it_number", "_symmetry_int_tables_number")
    if not name:
        return [[gemmi.Op("x,y,z")]]
    alpha, _, gamma = cell.angles()
    group = gemmi.find_spacegroup_by_name(name.replace("_", ""), alpha, gamma)
    if group is None:
        raise StructureError(f"the space group {name!r} is not known. List its symmetry operations in the file.")
    if group.ext in ("H", "R") and name.isdecimal():
        group = gemmi.find_spacegroup_by_name(group.hm, alpha, gamma)
    if group.ext not in ("1", "2") or ":" in name:
        return [list(group.operations())]
    code = first_value(items, "_space_group_it_coordinate_system_code")[:1]
    choices = [code] if code in ("1", "2") else ["1", "2"]
    return [list(gemmi.SpaceGroup(f"{group.hm}:{choice}").operations()) for choice in choices]


def _operation(text: str) -> gemmi.Op:
    try:
        return gemmi.Op(re.sub(r"\s", "", text.lower()))
    except RuntimeError as error:
        raise StructureError(f"the symmetry operation {text[:40]!r} cannot be read ({error}).") from error


def _closed(operations: list[gemmi.Op]) -> list[gemmi.Op]:
    """Refuses a list that has lost lines, which would give a cell with atoms missing."""
    listed = {operation.wrap().triplet() for operation in operations}
    for first in (operations[0], operations[len(operations) // 2], operations[-1]):
        for second in operations:
            if (product := (first * second).wrap().triplet()) not in listed:
                raise StructureError(f"the symmetry operations are not a whole group: {product} is missing. Add it.")
    return operations


def expand(sites: Atoms, fractions: np.ndarray, cell: Cell, operations: list[gemmi.Op]) -> Atoms:
    """Every image of every site, once, in the order of the sites."""
    rotations = np.array([operation.rot for operation in operations]) / gemmi.Op.DEN
    translations = np.array([operation.tran for operation in operations]) / gemmi.Op.DEN
    orbits = [_orbit(site, rotations, translations, cell.array) for site in fractions]
    atoms = sites[np.repeat(np.arange(len(sites)), [len(orbit) for orbit in orbits])]
    names = atoms.symbols
    wrapped = np.concatenate([np.empty((0, 3)), *orbits]) % 1.0 % 1.0  # twice, as -1e-17 % 1 is 1

    reach = _SAME_SITE * cell.reciprocal().lengths().max()
    keep = np.ones(len(wrapped), dtype=bool)
    for first, second in KDTree(wrapped, boxsize=1.0).query_pairs(reach):
        gap = wrapped[first] - wrapped[second]
        if np.linalg.norm((gap - gap.round()) @ cell.array) < _SAME_SITE:
            if names[first] != names[second]:
                shared = f"{names[first]} and {names[second]} share the site at {wrapped[first].round(4).tolist()}"
                raise StructureError(f"partial occupancy: {shared}. Make an ordered supercell first.")
            keep[second] = False
    atoms.cell, atoms.pbc, atoms.positions = cell, True, wrapped @ cell.array
    return atoms[keep]


def _orbit(site: np.ndarray, rotations: np.ndarray, translations: np.ndarray, cell: np.ndarray) -> np.ndarray:
    gaps = rotations @ site + translations - site
    gaps -= gaps.round()
    # The mean of the images that coincide lies exactly on the special position: 0.3333 becomes 1/3.
    site = site + gaps[np.linalg.norm(gaps @ cell, axis=1) < _SAME_IMAGE].mean(axis=0)
    images = rotations @ site + translations
    gaps = images[:, None] - images
    same = np.linalg.norm((gaps - gaps.round()) @ cell, axis=2) < _SAME_IMAGE
    return images[same.argmax(axis=1) == np.arange(len(images))]
