"""From paths to structures: finding files, choosing a reader, and turning any failure into a StructureError."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ase import Atoms
from ase.io.formats import ioformats

from atomjit.files.reading import cif, database, espresso, general, json_formats, lammps, pdb, poscar, xyz
from atomjit.files.reading.formats import detect_format, is_bundle
from atomjit.files.reading.sites import check_definite
from atomjit.files.reading.text import Frame
from atomjit.support.errors import StructureError

_READERS: dict[str, Callable[[Path], Iterator[Frame]]] = {
    "aims": general.aims_frames,
    "cif": cif.frames,
    "db": database.frames,
    "espresso-in": espresso.frames,
    "extxyz": xyz.frames,
    "json": json_formats.frames,
    "lammps-data": lammps.data_frames,
    "lammps-dump-text": lammps.dump_frames,
    "proteindatabank": pdb.frames,
    "vasp": poscar.frames,
    "xyz": xyz.frames,
}


@dataclass(frozen=True)
class Entry:
    """One place in a file where a structure should be. It is parsed only when asked for."""

    path: Path
    frame: int  # from 0
    _build: Frame

    @property
    def label(self) -> str:
        return f"{self.path}, frame {self.frame}" if self.frame else str(self.path)

    def read(self) -> Atoms:
        """The structure, or a StructureError that gives the cause and leaves the place to the caller."""
        atoms = self._build()
        check_definite(atoms)
        return atoms


def read_structures(path: str | os.PathLike[str], format: str | None = None) -> Iterator[Atoms]:
    """Every structure in a file or folder, one at a time. The first bad one raises a StructureError."""
    for entry in read_entries(find_files([path])[0], format):
        try:
            yield entry.read()
        except StructureError as error:
            raise StructureError(f"{entry.label}: {error}") from error


def read_entries(files: Iterable[Path], format: str | None = None) -> Iterator[Entry]:
    """An entry for each structure. Where a file cannot be read any further, its last entry raises the reason."""
    if format is not None and not (format in ioformats and ioformats[format].can_read):
        raise StructureError(f"{format!r} is not a format that can be read. 'ase info --formats' lists them.")
    for path in files:
        count, name = 0, format
        try:
            if path.is_file() and path.stat().st_size == 0:
                raise StructureError("the file is empty.")
            name = name or detect_format(path)
            if name is None:
                raise StructureError("the format was not recognised. Give the file its usual suffix, or use --format.")
            for frame in _READERS[name](path) if name in _READERS else general.frames(path, name):
                yield Entry(path, count, _explained(frame, name))
                count += 1
            if count == 0:
                raise StructureError(f"there is no structure in this file, read as {name}.")
        except Exception as error:  # parsers raise anything at all on a damaged file
            yield Entry(path, count, _raising(_explain(error, name)))


def find_files(paths: Iterable[str | os.PathLike[str]]) -> tuple[list[Path], list[Path]]:
    """The files to read, each once, and the files inside folders that were passed over as holding no structure."""
    found: dict[Path, Path] = {}
    skipped: list[Path] = []
    for path in map(Path, paths):
        if path.is_file() or is_bundle(path):
            files = [path]
        elif path.is_dir():
            files = []
            for file in _walk(path):
                (files if _holds_structures(file) else skipped).append(file)
            if not files:
                raise StructureError(f"{path}: there is no structure file in this folder.")
        elif path.exists():
            raise StructureError(f"{path}: this is a pipe or a device. Save its content to a file first.")
        else:
            raise StructureError(f"{path}: no such file or folder.")
        for file in files:
            found.setdefault(file.resolve(), file)
    return list(found.values()), skipped


def _walk(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_file() or is_bundle(path):
            yield path
        elif path.is_dir() and not (path.is_symlink() and folder.resolve().is_relative_to(path.resolve())):
            yield from _walk(path)


def _holds_structures(path: Path) -> bool:
    try:
        return detect_format(path, strict=True) is not None
    except Exception:  # unreadable or badly compressed: let the reader say so
        return True


def _explained(frame: Frame, format: str) -> Frame:
    def build() -> Atoms:
        try:
            return frame()
        except Exception as error:
            raise _explain(error, format) from error

    return build


def _raising(error: StructureError) -> Frame:
    def build() -> Atoms:
        raise error

    return build


def _explain(error: Exception, format: str | None) -> StructureError:
    if isinstance(error, StructureError):
        return StructureError(str(error))
    if isinstance(error, KeyError):
        cause = f"{error} is missing or not understood"
    elif isinstance(error, StopIteration | IndexError) or isinstance(error.__cause__, StopIteration):
        cause = "a line or a value is missing"
    else:
        cause = " ".join(str(error).split())[:300] or type(error).__name__
    return StructureError(
        f"cannot be read{f' as {format}' if format else ''} ({cause}). "
        "Check that the file is complete, or name another format with --format."
    )
