"""GROMACS's .gro. ASE reads a frame's numbers, but would take CL for carbon and a trajectory for one frame."""

import io
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from ase import Atoms
from ase.io.gromacs import read_gromacs

from atomjit.files.reading.residues import elements
from atomjit.files.reading.text import Frame, read_lines
from atomjit.support.errors import StructureError

_BOX = re.compile(r"\s*(?:[-+\d.eE]+\s+){3}(?:(?:[-+\d.eE]+\s+){6})?")


def frames(path: Path) -> Iterator[Frame]:
    lines = read_lines(path)
    for title in lines:
        if count := next(lines, "").strip():
            yield partial(_parse, int(count), [title, f"{count}\n", *islice(lines, int(count) + 1)])


def _parse(count: int, lines: list[str]) -> Atoms:
    if len(lines) != count + 3 or not _BOX.fullmatch(lines[-1]):
        raise StructureError(f"{count} atoms are announced, but no box follows that many lines. Correct the count.")
    atoms = read_gromacs(io.StringIO("".join(lines)))
    atoms.symbols = elements(atoms.arrays["atomtypes"].tolist(), atoms.arrays["residuenames"].tolist(), [None] * count)
    atoms.pbc = atoms.cell.any(axis=1)  # a box of zeros is no box
    return atoms
