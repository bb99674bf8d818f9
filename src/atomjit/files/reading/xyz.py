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

from atomjit.files.reading import ipi
from atomjit.files.reading.sites import element_named
from atomjit.files.reading.text import Frame, read_lines
from atomjit.support.errors import StructureError

_BY_NUMBER = {str(number): symbol for number, symbol in enumerate(chemical_symbols) if number}
_SPECIAL_KEYS = {"lattice": " Lattice", "properties": " Properties", "pbc": " pbc"}
_SPECIAL_KEY = re.compile(r"(?<![\w.-])(lattice|properties|pbc)(?=\s*=)", re.IGNORECASE)
# ASE lets any quote or bracket open a value, so that the apostrophe of a name swallows the rest of the line.
_ENCLOSED = r"""(?<![^\s=])(?:"(?:\\.|[^"\\])*"|'[^']*'|\{[^{}]*\}|\[[^][]*\])(?![^\s=,;])"""
_ENCLOSED_OR_STRAY = re.compile(rf"""({_ENCLOSED}|\\.)|["'{{[]""")
# ASE refuses these labels unless they have nine numbers.
_VOIGT = re.compile(r'(?<!\S)(?=(?:stress|virial)="\s*(?:[^\s"]+\s+){5}[^\s"]+\s*")')


def frames(path: Path) -> Iterator[Frame]:
    lines = enumerate(read_lines(path), start=1)
    number, text = next(lines, (0, ""))
    while text:
        if text.isspace():
            number, text = next(lines, (0, ""))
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
        while (following := next(lines, (0, "")))[1].lstrip().startswith("VEC"):
            body.append(following[1])
        if len(fields := following[1].split()) >= 4 and element_named(fields[0]):
            raise StructureError(f"line {number} announces {count} atoms, but more follow. Correct the count.")
        yield partial(_parse, number, count, body)
        number, text = following


def _parse(first_line: int, count: int, body: list[str]) -> Atoms:
    comment = _SPECIAL_KEY.sub(lambda match: _SPECIAL_KEYS[match[1].lower()], body[0])
    rows = body[1 : count + 1]
    if comment.lstrip().startswith("Atoms. Timestep:") and any(row.lstrip()[:1].isdecimal() for row in rows):
        raise StructureError("no element names: LAMMPS wrote type numbers here. Name them with 'dump_modify element'.")
    if "Properties" not in comment or re.search(r"Properties\s*=\s*\"?species:", comment):
        rows = [_with_symbol(row, number) for number, row in enumerate(rows, start=first_line + 2)]
    text = "".join([f"{count}\n", comment, *rows, *body[count + 1 :]])
    atoms = next(read_xyz(io.StringIO(text), 0, properties_parser=_parse_comment))
    return ipi.apply_header(atoms, comment, "atomic_unit") if ipi.CELL.search(comment) else atoms


def _parse_comment(line: str) -> dict[str, Any]:
    if _SPECIAL_KEY.search(line) or re.fullmatch(r"""(?:[\w.-]+=(?:"[^"]*"|[^\s"=]+)(?:\s+|$))+""", line):
        escaped = _ENCLOSED_OR_STRAY.sub(lambda match: match[1] or "\\" + match[0], line)
        return key_val_str_to_dict(_VOIGT.sub("voigt_", escaped))
    stated = re.findall(r"(?i)(?<![^\s,;])(charge|spin|mult|multiplicity)\s*[=:]\s*([-+]?\d+)(?![^\s,;])", line)
    return {"comment": line} | {key.lower(): int(value) for key, value in reversed(stated)}


def _with_symbol(row: str, number: int) -> str:
    """The row, with an atomic number or a numbered label such as C12 replaced by the symbol."""
    name, *values = row.split() or [""]
    if len(values) < 3:
        raise StructureError(f"line {number} should hold an element and three coordinates, not {row.strip()[:60]!r}.")
    symbol = _BY_NUMBER.get(name) or element_named(name.rstrip("0123456789_+-"))
    if symbol is None:
        raise StructureError(f"line {number} starts with {name[:20]!r}, which is not an element. Use its symbol.")
    return f"{symbol} {re.sub(r'(?<=[0-9.])[dD](?=[-+][0-9]+( |$))', 'e', ' '.join(values))}\n"
