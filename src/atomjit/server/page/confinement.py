"""What a process may still do once it reads an upload. None of this can be undone, so it is for a forked child."""

import errno
import os
import resource
import signal
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any

import ase

_MEMORY_BYTES = 2 * 1024**3
_FILE_BYTES = 1024**3  # some readers decompress to disk
_OPENING = ("open", "sqlite3.connect")
_ESCAPING = ("subprocess.", "os.system", "os.exec", "os.fork", "os.posix_spawn", "socket.", "ctypes.", "pickle.")
# Their files can refer to others, which these libraries open without Python's knowledge.
_UNWATCHED_LIBRARIES = ("netCDF4", "h5py")


def confine(folder: Path, seconds: int) -> None:
    """Limit time, memory and disk, and refuse programs, sockets, evaluated text and files outside `folder`.

    Formats can name other files, as ONETEP's include_file does. The rules are on what a reader does, not on its format,
    so that they hold for the readers of a later ASE too.
    """
    signal.alarm(seconds)
    _lower(resource.RLIMIT_CORE, 0)
    _lower(resource.RLIMIT_FSIZE, _FILE_BYTES)
    if sys.platform == "linux":
        _lower(resource.RLIMIT_AS, _MEMORY_BYTES)
    os.chdir(folder)
    tempfile.tempdir = str(folder)
    readable = (folder.resolve(), Path(ase.__file__).parent.resolve())  # ASE has tables of its own

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "import" and arguments[0] in _UNWATCHED_LIBRARIES:
            raise ImportError(f"{arguments[0]} is not used on uploads; convert the file to extended XYZ")
        if event in _OPENING:
            forbidden = not isinstance(arguments[0], int) and not _is_within(arguments[0], readable)
        else:
            forbidden = event == "exec" or event.startswith(_ESCAPING)
        if forbidden and not _is_importing():
            raise PermissionError(errno.EACCES, "an upload must stand alone, and may use no other file or program")

    sys.addaudithook(audit)


def _lower(kind: int, limit: int) -> None:
    ceiling = resource.getrlimit(kind)[1]
    if ceiling == resource.RLIM_INFINITY or ceiling > limit:
        resource.setrlimit(kind, (limit, limit))


def _is_within(name: str | bytes, folders: tuple[Path, ...]) -> bool:
    return any(map(Path(os.fsdecode(name)).resolve().is_relative_to, folders))


def _is_importing() -> bool:
    """Readers import libraries on first use, which opens and runs their installed files."""
    return any(frame.f_globals.get("__name__") == "importlib._bootstrap" for frame, _ in traceback.walk_stack(None))
