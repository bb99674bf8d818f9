"""One structure to one file."""

import io
import re
from itertools import dropwhile, islice, takewhile
from pathlib import Path
from typing import Any

import ase.io
import numpy as np
from ase import Atoms
from ase.constraints import FixCartesian, FixedLine, FixedPlane, FixScaled

from atomjit.files.reading.formats import detect_format
from atomjit.files.reading.text import read_lines
from atomjit.support.errors import WorkflowError

_BY_SUFFIX = {".cif": "cif", ".xyz": "extxyz", ".extxyz": "extxyz", ".vasp": "vasp", ".poscar": "vasp"}
# Beside FixAtoms, what a format can record. A CIF records no constraint.
_RECORDABLE = {"cif": (), "vasp": (FixScaled,), "extxyz": (FixCartesian,)}

Groups = list[tuple[str, int]]  # element and count


def output_format(path: Path) -> str:
    if path.suffix.lower() in _BY_SUFFIX:
        return _BY_SUFFIX[path.suffix.lower()]
    if "POSCAR" in path.name or "CONTCAR" in path.name:
        return "vasp"
    raise WorkflowError(f"{path} is no known kind of output. Name it .db, or for one structure .cif, .xyz or POSCAR.")


def check_writable(atoms: Atoms, path: Path) -> None:
    if output_format(path) != "extxyz" and not atoms.pbc.all():
        raise WorkflowError(f"{path} can hold only a crystal, and this is not periodic on every axis. Use .xyz.")
    path.parent.mkdir(parents=True, exist_ok=True)


def poscar_groups(source: Path, format: str | None, atoms: Atoms) -> Groups | None:
    """The groups of the VASP file that `atoms` came from. Each has its entry in the POTCAR, even two of one element."""
    if (format or detect_format(source)) not in ("vasp", "vasp-xdatcar"):
        return None
    # After the cell come names, counts, and a word such as Direct.
    words = (word for line in islice(read_lines(source), 5, None) for word in re.split("[!#]", line)[0].split())
    counts = [int(word) for word in takewhile(str.isdecimal, dropwhile(lambda word: not word.isdecimal(), words))]
    if sum(counts) != len(atoms):
        return None
    parts = np.split(np.array(atoms.get_chemical_symbols()), np.cumsum(counts)[:-1])
    return [(str(part[0]), len(part)) for part in parts] if all(len(set(part)) == 1 for part in parts) else None


def write_structure(atoms: Atoms, path: Path, converged: bool, steps: int, groups: Groups | None = None) -> None:
    """A relaxation's result. In one piece, so that an interruption never leaves half a file."""
    format = output_format(path)
    written = atoms.copy()
    written.calc = atoms.calc
    written.info = {key: value for key, value in atoms.info.items() if key not in atoms.calc.results}
    partial_kinds = (FixCartesian, FixedLine, FixedPlane, FixScaled)
    written.constraints = [
        constraint
        for constraint in written.constraints
        if not isinstance(constraint, partial_kinds) or isinstance(constraint, _RECORDABLE[format])
    ]
    written.info |= {"converged": converged, "steps": steps}
    record = f"converged={converged} steps={steps}"
    if format == "cif":
        text = _cif(written, record)
    elif format == "vasp":
        title, rest = _text(written, format, direct=True, symbol_count=groups).split("\n", 1)
        text = f"{title} {record}\n{rest}"
    else:
        text = _text(written, format)
    draft = path.with_name(f".{path.name}.new")
    draft.write_bytes(text.encode())
    draft.replace(path)


def _cif(atoms: Atoms, record: str) -> str:
    # A CIF has only lengths and angles, and means a right-handed cell. Reversing all three vectors keeps those.
    atoms.cell[:] *= atoms.cell.handedness
    stream = io.BytesIO()
    ase.io.write(stream, atoms, format="cif")
    block, rest = stream.getvalue().decode("latin-1").split("\n", 1)
    return f"{block}\n_audit_creation_method 'atomjit: {record}'\n{rest}"


def _text(atoms: Atoms, format: str, **options: Any) -> str:
    stream = io.StringIO()
    ase.io.write(stream, atoms, format=format, **options)
    return stream.getvalue()
