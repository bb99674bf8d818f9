"""The lines of a text file, whatever its compression, byte-order mark and line endings."""

import io
from collections.abc import Callable, Iterator
from pathlib import Path

import webencodings
from ase import Atoms
from ase.io.formats import open_with_compression

# A reader yields one of these for each structure, so that a bad one does not end the file.
Frame = Callable[[], Atoms]


def read_lines(path: Path) -> Iterator[str]:
    """Each line, ending in a newline. Bytes that are not text become U+FFFD, which no number or symbol holds."""
    with open_with_compression(str(path), "rb") as stream:
        _, encoding = webencodings.decode(stream.read(3), "utf-8")
        stream.seek(0)
        with io.TextIOWrapper(stream, encoding.name, errors="replace") as text:
            # Word processors and web pages swap in the no-break space and the minus sign.
            yield from (line.strip("\ufeff\n").replace("\xa0", " ").replace("−", "-") + "\n" for line in text)
