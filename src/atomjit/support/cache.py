"""The on-disk cache of conversions, kernels and executables.

An entry is `<kind>/<hash of its key>/<hash of its content>`, renamed into place whole, so a reader sees a complete
entry or none, and can tell a damaged one. Entries hold native code, so only the owner's (or root's) are trusted.
"""

import functools
import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

_PACKAGE = Path(__file__).parents[1]
_WRITABLE_BY_OTHERS = 0o022


def digest(*parts: str | bytes) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(_bytes(part)).digest() for part in parts)).hexdigest()[:32]


def _bytes(part: str | bytes) -> bytes:
    return part.encode() if isinstance(part, str) else part


@functools.cache
def source_version(*folders: str) -> str:
    """A hash of the code in these folders of the package; by default, of all that shapes a capture."""
    files = (sorted((_PACKAGE / folder).rglob("*.[phc]*")) for folder in folders or ("interop", "models", "program"))
    return digest(*(path.read_bytes() for group in files for path in group if path.suffix in (".py", ".h", ".c")))


def _root() -> Path:
    return Path(os.environ.get("ATOMJIT_CACHE") or user_cache_path("atomjit")).expanduser()


def _is_private(path: Path) -> bool:
    status = path.stat()
    return status.st_uid in (os.getuid(), 0) and not status.st_mode & _WRITABLE_BY_OTHERS


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory:
    print(
        f"atomjit: {_root()} is not a private, writable folder, so this run's compilations will not be kept. "
        "Set ATOMJIT_CACHE to one that is.",
        file=sys.stderr,
    )
    return tempfile.TemporaryDirectory(prefix="atomjit-")


def cache_folder(kind: str) -> Path:
    """A folder that only this user can write to: the lasting one if possible, else one for this process."""
    folder = _root() / kind
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_private(folder) and os.access(folder, os.W_OK):
            return folder
    except OSError:
        pass
    folder = Path(_scratch().name) / kind
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder


def _intact(entry: Path) -> tuple[Path, bytes] | None:
    try:
        for path in entry.glob("?" * 32):
            if all(map(_is_private, (path, entry, entry.parent))) and digest(content := path.read_bytes()) == path.name:
                return path, content
    except OSError:
        pass
    return None


def _entry(kind: str, key: str, build: Callable[[], bytes]) -> tuple[Path, bytes]:
    name = digest(key)
    if found := _intact(_root() / kind / name):
        return found
    entry = cache_folder(kind) / name
    if entry.exists() and not _is_private(entry):
        shutil.rmtree(entry)
    entry.mkdir(mode=0o700, exist_ok=True)
    with FileLock(entry / "lock"):
        if found := _intact(entry):
            return found
        content = build()
        partial = entry / "partial"
        partial.touch(mode=0o600)
        partial.write_bytes(content)
        return partial.replace(entry / digest(content)), content


def cached(kind: str, key: str, build: Callable[[], bytes]) -> bytes:
    """The bytes stored under `key`, built once however many processes ask at the same time."""
    return _entry(kind, key, build)[1]


def cached_file(kind: str, key: str, build: Callable[[], bytes]) -> Path:
    """As `cached`, for content that must be opened by path."""
    return _entry(kind, key, build)[0]
