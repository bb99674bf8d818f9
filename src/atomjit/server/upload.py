"""Reads an uploaded file. The page runs this as a short-lived process: `python -m ... PATH MAX_ATOMS MODEL`.

A few lines of CIF can ask for millions of atoms, and its parser is native code, so neither may touch the server's
own process.
"""

import json
import re
import resource
import sys
import warnings
from itertools import islice
from pathlib import Path
from typing import Any

from atomjit.files.reading import read_entries
from atomjit.files.reading.formats import detect_format
from atomjit.structures.validation import warn_if_charged
from atomjit.support.errors import StructureError

_FORMATS = ("cif", "vasp", "extxyz", "xyz")
_MEMORY_BYTES = 2 * 1024**3


def read_upload(path: Path, max_atoms: int, model: str) -> dict[str, Any]:
    """The arguments of `Atoms` and notes for the reader; for too many atoms, only their count."""
    file_format = detect_format(path)
    if file_format not in _FORMATS:
        raise StructureError("this page reads CIF, POSCAR and XYZ files, and this is none of them. Convert it to one.")
    first, *more = islice(read_entries([path], file_format), 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        atoms = first.read()
        warn_if_charged(atoms, model)
    if len(atoms) > max_atoms:
        return {"count": len(atoms)}
    notes = [str(warning.message) for warning in caught] + ["The file goes on; this is its first structure."] * len(
        more
    )
    arrays = {"numbers": atoms.numbers, "positions": atoms.positions, "cell": atoms.cell.array, "pbc": atoms.pbc}
    return {"count": len(atoms), "atoms": {name: array.tolist() for name, array in arrays.items()}, "notes": notes}


def main(path: str, max_atoms: str, model: str) -> None:
    ceiling = resource.getrlimit(resource.RLIMIT_AS)[1]
    if sys.platform == "linux" and (ceiling == resource.RLIM_INFINITY or ceiling > _MEMORY_BYTES):
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, ceiling))
    try:
        outcome = read_upload(Path(path), int(max_atoms), model)
    except StructureError as error:
        # The page has no --format, and its user does not know the temporary path.
        message = re.sub(r", or name another format with --format| If the format [^.]* --format\.", "", str(error))
        outcome = {"error": message.replace(path, "the file")}
    json.dump(outcome, sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
