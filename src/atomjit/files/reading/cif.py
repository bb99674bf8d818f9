"""Crystallographic Information Files. gemmi parses them; here they are checked for naming one definite structure."""

import re
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from functools import partial
from pathlib import Path

import gemmi
import numpy as np
from ase import Atoms
from ase.cell import Cell

from atomjit.files.reading.cif_symmetry import candidate_operations, expand
from atomjit.files.reading.cif_syntax import Items, blocks, first_value
from atomjit.files.reading.residues import check_hydrogen
from atomjit.files.reading.sites import check_full, element_named
from atomjit.files.reading.text import Frame
from atomjit.support.errors import StructureError

_ANGLES = ("_cell_angle_alpha", "_cell_angle_beta", "_cell_angle_gamma")


def frames(path: Path) -> Iterator[Frame]:
    for items in blocks(path):
        if "_atom_site_fract_x" in items or "_atom_site_cartn_x" in items:
            yield partial(_parse, items)


def _number(text: str, tag: str) -> float:
    value = float(Fraction(text)) if re.fullmatch(r"-?\d+/[1-9]\d*", text) else gemmi.cif.as_number(text)
    if np.isnan(value):
        raise StructureError(f"{tag} should be a number with a decimal point, but is {text[:20] or 'missing'!r}.")
    return value


def _parse(items: Items) -> Atoms:
    if any(tag.startswith(("_space_group_ssg", "_space_group_symop_ssg", "_cell_wave_vector")) for tag in items):
        raise StructureError("this is a modulated structure, which has no single cell. Export an approximant.")
    kind = "fract" if "_atom_site_fract_x" in items else "cartn"
    count = len(items[f"_atom_site_{kind}_x"])

    def column(name: str) -> list[str]:
        return items.get(f"_atom_site_{name}", [""] * count)

    if len(set(column("pdbx_pdb_model_num"))) > 1:
        raise StructureError("this mmCIF file holds several models. Save it as a PDB file, or keep one model.")
    real = [index for index, flag in enumerate(column("calc_flag")) if flag.lower() != "dum"]
    names = ("label", "type_symbol", "occupancy", "attached_hydrogens")
    formula, symbols = _stated_formula(items), []
    sites = list(zip(*map(column, names), strict=True))
    for label, symbol, occupancy, attached in (sites[index] for index in real):
        check_full(label or symbol, _number(occupancy or "1", "_atom_site_occupancy"))
        if attached not in ("", "0"):
            raise StructureError(f"site {label} has {attached} attached hydrogen atoms with no positions. Add them.")
        symbols.append(_element(symbol or label, bool(symbol), formula))
    check_hydrogen(column("type_symbol"), column("label_comp_id"))
    tags = [f"_atom_site_{kind}_{axis}" for axis in "xyz"]
    coordinates = np.array([[_number(items[tag][index], tag) for tag in tags] for index in real]).reshape(-1, 3)
    atoms = Atoms(["H" if symbol == "D" else symbol for symbol in symbols], positions=coordinates)
    if "D" in symbols:
        atoms.set_masses([2.014101778 if symbol == "D" else None for symbol in symbols])
    if kind == "cartn" and first_value(items, "_cell_length_a") in ("", "1", "1.0", "1.00", "1.000"):
        return atoms
    cell = _cell(items)
    fractions = coordinates if kind == "fract" else cell.scaled_positions(coordinates)
    candidates = [expand(atoms, fractions, cell, operations) for operations in candidate_operations(items, cell)]
    atoms = candidates[0] if len(candidates) == 1 else _choose_origin(candidates, items, formula)
    _check_complete(atoms, formula)
    return atoms


def _cell(items: Items) -> Cell:
    values = [_number(first_value(items, f"_cell_length_{axis}"), f"_cell_length_{axis}") for axis in "abc"]
    values += [_number(first_value(items, tag) or "90", tag) for tag in _ANGLES]
    if min(values) <= 0 or not gemmi.UnitCell(*values).volume > 0:
        raise StructureError(f"the lengths and angles {values} do not make a cell. Correct them.")
    return Cell.fromcellpar(values)


def _stated_formula(items: Items) -> dict[str, float]:
    """Empty unless _chemical_formula_sum is well formed."""
    formula: dict[str, float] = {}
    for word in first_value(items, "_chemical_formula_sum").split():
        match = re.fullmatch(r"([A-Z][a-z]?)(\d+\.?\d*|\.\d+)?", word)
        if not match or not (symbol := "H" if match[1] == "D" else element_named(match[1])):
            return {}
        formula[symbol] = formula.get(symbol, 0) + float(match[2] or 1)
    return {symbol: amount for symbol, amount in formula.items() if amount}


def _element(name: str, is_type: bool, formula: dict[str, float]) -> str:
    """Of a type such as Fe3+ or CA, or of a label such as Fe1, C12A or Ow."""
    letters = re.split(r"[^A-Za-z]", name)[0]
    if letters.lower() == "wat":
        raise StructureError(f"site {name} is a water molecule with no hydrogen positions. Add them as sites.")
    readings = ["D"] if letters == "D" else [symbol for length in (2, 1) if (symbol := element_named(letters[:length]))]
    if not is_type:  # HO1 and CA1 are hydrogen and carbon where the formula says so
        readings = [symbol for symbol in readings if symbol in formula] or readings
    if not readings:
        raise StructureError(f"no element names: site {name!r} does not name one. Add _atom_site_type_symbol.")
    return readings[0]


def _choose_origin(candidates: list[Atoms], items: Items, formula: dict[str, float]) -> Atoms:
    """The one origin choice that gives the number of atoms which the file states."""
    multiplicities = items.get("_atom_site_symmetry_multiplicity") or items.get("_atom_site_site_symmetry_multiplicity")
    units = first_value(items, "_cell_formula_units_z")
    if multiplicities and all(text.isdecimal() for text in multiplicities):
        candidates = [atoms for atoms in candidates if len(atoms) == sum(map(int, multiplicities))]
    if formula and units.isdecimal():
        candidates = [atoms for atoms in candidates if len(atoms) == round(int(units) * sum(formula.values()))]
    if len(candidates) != 1:
        raise StructureError(
            "the space group has two origin choices, and the file does not say which it uses. "
            "List the symmetry operations, or end the group's name with :1 or :2."
        )
    return candidates[0]


def _check_complete(atoms: Atoms, formula: dict[str, float]) -> None:
    """X-ray structures often list no hydrogen, or leave out a solvent, and only their formula shows it."""
    found = Counter(atoms.get_chemical_symbols())
    heavy = sum(amount for symbol, amount in formula.items() if symbol != "H")
    if not heavy or not set(found) <= set(formula):
        return  # no formula, or one that an edit of the sites has left behind
    missing = set(formula) - set(found)
    if found["H"] < 0.98 * formula.get("H", 0) * (len(atoms) - found["H"]) / heavy:
        missing.add("H")
    if missing:
        raise StructureError(
            f"_chemical_formula_sum has {', '.join(sorted(missing))} atoms with no positions: the sites give only "
            f"{atoms.get_chemical_formula()}. Add the missing sites, or correct the formula."
        )
