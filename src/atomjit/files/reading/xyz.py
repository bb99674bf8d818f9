"""XYZ and extended XYZ, a frame at a time. ASE indexes a whole file first, and stops silently at a blank line."""

import io
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from ase import Atoms
from ase.data import chemical_symbols
from ase.io.extxyz import key_val_str_to_dict, read_xyz

from atomjit.files.reading.sites import element_named
from atomjit.files.reading.text import Frame, read_lines
from atomjit.support.errors import StructureError

_SPECIAL_KEYS = {"lattice": "Lattice", "properties": "Properties", "pbc": "pbc"}
_SPECIAL_KEY = re.compile(r"(?<!\S)(lattice|properties|pbc)(?=\s*=)", re.IGNORECASE)


def frames(path: Path) -> Iterator[Frame]:
    lines = enumerate(read_lines(path), start=1)
    header = next(lines, None)
    while header is not None:
        number, text = header
        if text.isspace():
            header = next(lines, None)
            continue
        if not text.strip().isdecimal():
            raise StructureError(
                f"line {number} should give a number of atoms, but is {text.strip()[:60]!r}. An XYZ frame is that "
                "number, a comment line, and one line for each atom."
            )
        count = int(text)
        body = [line for _, line in islice(lines, count + 1)]
        if len(body) <= count or (count and body[-1].isspace()):
            listed = sum(not line.isspace() for line in body[1:])
            raise StructureError(
                f"line {number} announces {count} atoms, but {listed} follow the comment line. "
                "The file is cut short, or the count is wrong, or the comment line is missing."
            )
        while (header := next(lines, None)) is not None and header[1].lstrip().startswith("VEC"):
            body.append(header[1])
        if header is not None and len(header[1].split()) >= 4 and element_named(header[1].split()[0]):
            raise StructureError(f"line {number} announces {count} atoms, but more follow. Correct the count.")
        yield partial(_parse, number, count, body)


def _parse(first_line: int, count: int, body: list[str]) -> Atoms:
    comment = _SPECIAL_KEY.sub(lambda match: _SPECIAL_KEYS[match[1].lower()], body[0])
    rows = body[1 : count + 1]
    if "Properties" not in comment or re.search(r"Properties\s*=\s*\"?species:", comment):
        rows = [_with_symbol(row, number) for number, row in enumerate(rows, start=first_line + 2)]
    text = "".join([f"{count}\n", comment, *rows, *body[count + 1 :]])
    return next(read_xyz(io.StringIO(text), 0, properties_parser=_parse_comment))


def _parse_comment(line: str) -> dict[str, Any]:
    if _SPECIAL_KEY.search(line):
        return key_val_str_to_dict(line)
    if re.fullmatch(r"""(?:[\w.-]+=(?:"[^"]*"|[^\s"'=]+)(?:\s+|$))+""", line):
        return key_val_str_to_dict(line)
    return {"comment": line}


def _with_symbol(row: str, number: int) -> str:
    """The row, with an atomic number or a numbered label such as C12 replaced by the symbol."""
    name, *values = row.split() or [""]
    if len(values) < 3:
        raise StructureError(f"line {number} should hold an element and three coordinates, not {row.strip()[:60]!r}.")
    if name.isdecimal() and 0 < int(name) < len(chemical_symbols):
        symbol: str | None = chemical_symbols[int(name)]
    else:
        symbol = element_named(name.rstrip("0123456789_+-"))
    if symbol is None:
        raise StructureError(f"line {number} starts with {name[:20]!r}, which is not an element. Use its symbol.")
    return f"{symbol} {re.sub(r'(?<=[0-9.])[dD](?=[-+][0-9]+( |$))', 'e', ' '.join(values))}\n"
