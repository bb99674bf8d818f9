"""What every format must settle: one known element, fully present, on each site."""

from typing import Any, NoReturn

from ase import Atoms
from ase.data import chemical_symbols

from atomjit.support.errors import StructureError

_SYMBOLS = {symbol.upper(): symbol for symbol in chemical_symbols[1:]}


def element_named(text: str) -> str | None:
    """The element whose symbol this is, in any case."""
    return _SYMBOLS.get(text.upper())


def with_deuterium(symbols: list[str], **geometry: Any) -> Atoms:
    """Atoms in which D is hydrogen with deuterium's mass."""
    atoms = Atoms(["H" if symbol == "D" else symbol for symbol in symbols], **geometry)
    if "D" in symbols:
        atoms.set_masses([2.014101778 if symbol == "D" else None for symbol in symbols])
    return atoms


def is_full(occupancy: float | str) -> bool:
    return abs(float(occupancy) - 1) < 1e-3


def refuse_partial(site: str, occupancy: object) -> NoReturn:
    raise StructureError(
        f"partial occupancy: site {site} has occupancy {occupancy}, so the file gives an average and not one "
        "structure. Make an ordered supercell first."
    )


def check_definite(atoms: Atoms) -> None:
    if len(atoms) == 0:
        raise StructureError("there are no atoms in it. If the format was mistaken, name it with --format.")
    if not (known := (atoms.numbers > 0) & (atoms.numbers < len(chemical_symbols))).all():
        atom = known.argmin()
        raise StructureError(f"atom {atom} has no element (Z = {atoms.numbers[atom]}). Name its element or remove it.")
    # ASE fills a shared site with its majority element, and carries the truth along in this entry.
    occupancies = atoms.info.get("occupancy")
    if isinstance(occupancies, dict):
        for site, shares in occupancies.items():
            if isinstance(shares, dict) and not all(isinstance(s, str) or is_full(s) for s in shares.values()):
                refuse_partial(site, ", ".join(f"{symbol} {share}" for symbol, share in shares.items()))
