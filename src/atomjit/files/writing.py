"""One structure to one file."""

import io
from pathlib import Path

import ase.io
from ase import Atoms
from ase.constraints import FixCartesian, FixedLine, FixedPlane, FixScaled

from atomjit.support.errors import WorkflowError

_BY_SUFFIX = {".cif": "cif", ".xyz": "extxyz", ".extxyz": "extxyz", ".vasp": "vasp", ".poscar": "vasp"}
# Beside FixAtoms, what a format can record. A CIF records no constraint.
_RECORDABLE = {"cif": (), "vasp": (FixScaled,), "extxyz": (FixCartesian,)}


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


def write_structure(atoms: Atoms, path: Path) -> None:
    """In one piece, so that an interruption never leaves half a file."""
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
    stream = io.BytesIO() if format == "cif" else io.StringIO()
    ase.io.write(stream, written, format=format, **({"direct": True} if format == "vasp" else {}))
    content = stream.getvalue()
    draft = path.with_name(f".{path.name}.new")
    draft.write_bytes(content if isinstance(content, bytes) else content.encode())
    draft.replace(path)
