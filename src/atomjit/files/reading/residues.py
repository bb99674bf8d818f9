"""Elements from the atom and residue names of force fields, in which CA may be carbon or calcium."""

import re

import gemmi

from atomjit.files.reading.sites import element_named
from atomjit.support.errors import StructureError

_CHARMM_IONS = {"LIT": "Li", "SOD": "Na", "POT": "K", "CAL": "Ca", "RUB": "Rb", "CES": "Cs", "BAR": "Ba", "CLA": "Cl"}


def elements(names: list[str], residues: list[str], stated: list[str | None]) -> list[str]:
    """One for each atom: the stated one, or else the only one that its name and residue allow."""
    members: dict[str, set[str]] = {}
    for name, residue in zip(names, residues, strict=True):
        members.setdefault(residue, set()).add(name)
    atoms = zip(names, residues, stated, strict=True)
    symbols = [symbol or _element(name, residue, members[residue]) for name, residue, symbol in atoms]
    check_hydrogen(symbols, residues)
    return symbols


def check_hydrogen(symbols: list[str], residues: list[str]) -> None:
    complete = {residue for symbol, residue in zip(symbols, residues, strict=True) if symbol in ("H", "D")}
    if bare := sorted(filter(is_biological, set(residues) - complete)):
        raise StructureError(f"residue {bare[0]} has hydrogen atoms with no positions. Add them, as PDBFixer does.")


def is_biological(residue: str) -> bool:
    """Converters call the residue of any material UNK, or name it after its element."""
    known = None if residue == "UNK" or element_named(residue) else gemmi.find_tabulated_residue(residue)
    return known is not None and (known.is_standard() or known.is_water())


def _element(name: str, residue: str, members: set[str]) -> str:
    letters = re.split(r"[^A-Za-z]", name.lstrip("0123456789"))[0]
    short, long = element_named(letters[:1]), element_named(letters[:2])
    if len(members) == 1 and letters == residue.rstrip("0123456789+-"):  # an ion is its own residue
        symbol = _CHARMM_IONS.get(letters) or element_named(letters)
    elif not short or not long or short == long or letters[1].islower() or long in ("Br", "Fe", "Se", "Si"):
        symbol = long or short
    elif is_biological(residue) or {"N", "CA", "C"} <= members:
        symbol = short
    else:  # beside carbon, HO and HG are hydrogen; CL and CA could be either
        symbol = "H" if long in ("He", "Hg", "Ho", "Hs") and not members.isdisjoint({"C", "C1", "C2"}) else None
    if symbol is None:
        raise StructureError(
            f"no element names: {name!r} in residue {residue!r} does not settle its element. Name the atom by its "
            "symbol, as in Cl1 or C1, or remove it if it is a virtual site."
        )
    return symbol
