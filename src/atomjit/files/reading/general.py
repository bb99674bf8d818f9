"""Any other format that ASE reads, given to it as a clean copy."""

import io
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import ase.io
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
    if format == "castep-cell" and any(re.match(r"(?i)[^!#]*\bMIXTURE\b", line) for line in read_lines(path)):
        raise StructureError("partial occupancy: a MIXTURE site is an average. Make an ordered supercell first.")
    name, compression = get_compression(path.name)
    with ExitStack() as stack:
        source: Path | io.TextIOWrapper = path.absolute()
        copy = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="atomjit-")), name)
        if not (ioformats[format].isbinary or format in _BINARY):
            source = _write_clean(path, copy, b"\n" * (format in _ENDS_IN_BLANK_LINE))
            if ioformats[format].acceptsfd:
                raw = io.FileIO(copy)
                raw.name = str(path)  # some readers look beside the file, for constraints or species
                source = stack.enter_context(io.TextIOWrapper(io.BufferedReader(raw), encoding="utf-8"))
        elif compression:
            with open_with_compression(str(path), "rb") as packed, copy.open("wb") as target:
                shutil.copyfileobj(packed, target)
            source = copy
        for atoms in ase.io.iread(source, format=format, parallel=False, do_not_split_by_at_sign=True):
            yield partial(lambda same: same, atoms)


def _write_clean(path: Path, copy: Path, ending: bytes) -> Path:
    """As UTF-8 with plain newlines, and `ending` in place of any blank lines at the end."""
    with copy.open("wb") as target:
        end = 0
        for line in read_lines(path):
            target.write(line.encode())
            end = end if line.isspace() else target.tell()
        target.truncate(target.seek(end) + target.write(ending))
    return copy
