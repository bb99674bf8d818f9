"""Any other format that ASE reads, given to it as a clean copy."""

import io
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import ase.io
from ase import Atoms
from ase.io.formats import get_compression, ioformats, open_with_compression

from atomjit.files.reading.text import Frame, read_lines
from atomjit.support.errors import StructureError

# Binary, though ASE does not mark them so because it opens them by name.
_BINARY = {"abinit-gsr", "bundletrajectory", "gpw", "netcdftrajectory"}
_ENDS_IN_BLANK_LINE = {"castep-geom", "castep-md"}
_UNNAMED_ELEMENTS = {"lammps-dump-binary", "cp2k-dcd"}


def frames(path: Path, format: str) -> Iterator[Frame]:
    if format in _UNNAMED_ELEMENTS:
        raise StructureError(f"the {format} format has no element names. Save the structures as extended XYZ.")
    for atoms in _read(path, format):
        yield partial(_same, atoms)


def aims_frames(path: Path) -> Iterator[Frame]:
    from ase.io.aims import parse_geometry_lines  # read_aims adds only a notice about a plugin

    yield partial(parse_geometry_lines, list(read_lines(path)))


def _same(atoms: Atoms) -> Atoms:
    return atoms


def _read(path: Path, format: str) -> Iterator[Atoms]:
    read = partial(ase.io.iread, format=format, parallel=False, do_not_split_by_at_sign=True)
    name, compression = get_compression(path.name)
    binary = ioformats[format].isbinary or format in _BINARY
    if binary and not compression:
        yield from read(path.absolute())
        return
    with tempfile.TemporaryDirectory(prefix="atomjit-") as folder:
        copy = Path(folder, name)
        if binary:
            with open_with_compression(str(path), "rb") as source, copy.open("wb") as target:
                shutil.copyfileobj(source, target)
        else:
            _write_clean(path, copy, "\n" * (format in _ENDS_IN_BLANK_LINE))
        if binary or not ioformats[format].acceptsfd:
            yield from read(copy)
            return
        raw = io.FileIO(copy)
        raw.name = str(path)  # some readers look beside the file, for constraints or species
        with io.TextIOWrapper(io.BufferedReader(raw), encoding="utf-8") as stream:
            yield from read(stream)


def _write_clean(path: Path, copy: Path, ending: str) -> None:
    """As UTF-8 with plain newlines, and `ending` in place of any blank lines at the end."""
    with copy.open("w", encoding="utf-8") as target:
        blank = 0
        for line in read_lines(path):
            if line.isspace():
                blank += 1
            else:
                target.write("\n" * blank + line)
                blank = 0
        target.write(ending)
