"""JSON: pymatgen's structures, OPTIMADE responses and ASE's own, alone, in a list or mapping, or one to a line."""

import json
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms, FixScaled
from ase.db.row import AtomsRow
from ase.io import jsonio
from ase.symbols import symbols2numbers

from atomjit.files.reading.database import atoms_of_row
from atomjit.files.reading.sites import check_full, element_of
from atomjit.files.reading.text import Frame, read_lines
from atomjit.support.errors import StructureError


def frames(path: Path) -> Iterator[Frame]:
    lines = (line for line in read_lines(path) if not line.isspace())
    first = next(lines, "")
    if first.rstrip().endswith("}") and first.count("{") == first.count("}"):
        for line in chain([first], lines):
            yield from _find(json.loads(line), {})
    elif first:
        yield from _find(json.loads(first + "".join(lines)), {})


def _find(node: Any, info: dict[str, Any]) -> Iterator[Frame]:
    """Structures at any depth. Plain values beside a structure, such as its material_id, go into its info."""
    if isinstance(node, list):
        for item in node:
            yield from _find(item, {})
    elif not isinstance(node, dict):
        return
    elif isinstance(node.get("sites"), list):
        yield partial(_from_pymatgen, node, info)
    elif isinstance(node.get("attributes"), dict) and "cartesian_site_positions" in node["attributes"]:
        yield partial(_from_optimade, node)
    elif "positions" in node and ("numbers" in node or "symbols" in node):
        yield partial(_from_ase, node)
    else:
        beside = {key: value for key, value in node.items() if isinstance(value, str | int | float) and key[:1] != "@"}
        for key, value in node.items():
            yield from _find(value, info | beside if key.endswith("structure") else {"name": key})


def _from_pymatgen(structure: dict[str, Any], info: dict[str, Any]) -> Atoms:
    sites = structure["sites"]
    for index, site in enumerate(sites):
        check_full(index, *(part.get("occu", 1) for part in site["species"]))
    atoms = Atoms([element_of(site["species"][0]["element"]) for site in sites])
    if lattice := structure.get("lattice"):
        atoms.cell, atoms.pbc = np.array(lattice["matrix"], dtype=float), lattice.get("pbc", True)
        atoms.set_scaled_positions(np.array([site["abc"] for site in sites], dtype=float))
    else:
        atoms.positions = np.array([site["xyz"] for site in sites], dtype=float)
    atoms.info = info | (structure.get("properties") or {})
    if charge := float(structure.get("charge") or 0):
        atoms.info["charge"] = charge
    if (multiplicity := int(structure.get("spin_multiplicity") or 1)) != 1:
        atoms.info["spin"] = multiplicity

    free = [(site.get("properties") or {}).get("selective_dynamics") or [True] * 3 for site in sites]
    held = ~np.array([flags["data"] if isinstance(flags, dict) else flags for flags in free], dtype=bool)
    constraints: list[Any] = [FixScaled(index, mask) for index, mask in enumerate(held) if 0 < mask.sum() < 3]
    if held.all(axis=1).any():
        constraints.append(FixAtoms(mask=held.all(axis=1)))
    atoms.set_constraint(constraints)
    return atoms


def _from_optimade(entry: dict[str, Any]) -> Atoms:
    attributes = entry["attributes"]
    if attributes.get("assemblies") or "implicit_atoms" in (attributes.get("structure_features") or []):
        raise StructureError("the entry has alternative or implicit atoms, so it is not one definite structure.")
    symbols = {}
    for species in attributes.get("species") or []:
        check_full(species["name"], *species["concentration"])
        if species.get("attached"):
            raise StructureError(f"species {species['name']} has attached atoms with no positions. Add them as sites.")
        symbols[species["name"]] = species["chemical_symbols"][0]
    vectors = attributes.get("lattice_vectors") or [[None] * 3] * 3
    cell = np.array([[0.0] * 3 if None in vector else vector for vector in vectors], dtype=float)
    return Atoms(
        [element_of(symbols.get(name, name)) for name in attributes["species_at_sites"]],
        positions=np.array(attributes["cartesian_site_positions"], dtype=float),
        cell=cell,
        pbc=attributes.get("dimension_types") or cell.any(axis=1),
        info={"material_id": entry["id"]} if "id" in entry else {},
    )


def _from_ase(row: dict[str, Any]) -> Atoms:
    decoded = jsonio.decode(json.dumps(row))
    if isinstance(decoded, Atoms):
        return decoded
    if "unique_id" in decoded:
        return atoms_of_row(AtomsRow(decoded))
    # Written by hand. As in a request to the server, a cell means periodic unless pbc says otherwise.
    given = {key: value for key, value in decoded.items() if value is not None and key != "model"}
    info = {key: given.pop(key) for key in ("charge", "spin") if key in given}
    given["numbers"] = symbols2numbers(given.pop("symbols")) if "symbols" in given else given["numbers"]
    return Atoms.fromdict({"cell": None, "pbc": "cell" in given, "info": info} | given)
