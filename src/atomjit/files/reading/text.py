"""The lines of a text file, whatever its compression, byte-order mark and line endings."""

import io
from collections.abc import Callable, Iterator
from pathlib import Path

import webencodings
from ase import Atoms
from ase.io.formats import open_with_compression

# A reader yields one of these for each structure, so that a bad one does not end the file.
Frame = Callable[[], Atoms]

_CHUNK_BYTES = 1 << 16


def read_lines(path: Path) -> Iterator[str]:
    """Each line, ending in a newline. Bytes that are not text become U+FFFD, which no number or symbol holds."""
    with open_with_compression(str(path), "rb") as stream:
        chunks, _ = webencodings.iter_decode(iter(lambda: stream.read(_CHUNK_BYTES), b""), "utf-8")
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        unfinished: list[str] = []
        for chunk in chunks:
            # Word processors and web pages swap in these two.
            *lines, rest = newlines.decode(chunk).replace("\xa0", " ").replace("−", "-").split("\n")
            for line in lines:
                yield "".join(unfinished) + line + "\n"
                unfinished.clear()
            unfinished.append(rest)
        if any(unfinished):
            yield "".join(unfinished) + "\n"


def read_text(path: Path) -> str:
    return "".join(read_lines(path))
