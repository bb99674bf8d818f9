"""What the page needs of an uploaded file: one frame, how many there are, and the readers' notes."""

import re
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from atomjit.files.reading import Entry, read_entries
from atomjit.structures.charge import state_of, warn_if_charged
from atomjit.structures.needs import Needs
from atomjit.support.errors import StructureError

_COUNTING_SECONDS = 1  # so that the start of a long trajectory does not wait for its end


def read_upload(
    path: Path, frame: int, max_atoms: int, model: str, charge: bool = False, spin: bool = False
) -> dict[str, Any]:
    """`frames`, `more_frames` and `notes`; then an `error`, or `count` and, within `max_atoms`, `atoms`.

    `charge` and `spin` say whether the model reads those.
    """
    entries = read_entries([path])
    with warnings.catch_warnings(record=True, action="ignore") as caught:
        warnings.simplefilter("always", UserWarning)
        for entry in entries:
            if entry.frame == frame:
                break
        try:
            found = _read(entry, frame, max_atoms, model, Needs(charge=charge, spin=spin))
        except StructureError as error:
            found = {"error": _for_the_page(error, path)}
        notes = list(dict.fromkeys(_for_the_page(warning.message, path) for warning in caught))
        return found | {"notes": notes} | _count(entry, entries)


def _read(entry: Entry, frame: int, max_atoms: int, model: str, needs: Needs) -> dict[str, Any]:
    atoms = entry.read()  # first, since a file that breaks off ends in an entry that says why
    if entry.frame != frame:
        raise StructureError(f"there is no frame {frame}. Choose one from 0 to {entry.frame}.")
    if len(atoms) > max_atoms:
        return {"count": len(atoms)}
    warn_if_charged(atoms, model, needs)
    arrays = {"numbers": atoms.numbers, "positions": atoms.positions, "cell": atoms.cell.array, "pbc": atoms.pbc}
    fields = {name: array.tolist() for name, array in arrays.items()}
    return {"count": len(atoms), "atoms": fields, "info": state_of(atoms, needs).info}


def _count(last: Entry, rest: Iterator[Entry]) -> dict[str, Any]:
    deadline = time.monotonic() + _COUNTING_SECONDS
    for last in rest:
        if time.monotonic() > deadline:
            return {"frames": last.frame + 1, "more_frames": True}
    return {"frames": last.frame + 1, "more_frames": False}


def _for_the_page(message: Exception | str, path: Path) -> str:
    """The page has no --format, and its user does not know the temporary folder."""
    text = re.sub(r",? or [^.,]*--format| If the format [^.]* --format\.", "", str(message))
    return text.replace(f"{path.parent}/", "")
