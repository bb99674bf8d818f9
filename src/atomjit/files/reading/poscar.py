"""VASP's POSCAR and XDATCAR. Each frame is put into the one form that ASE reads safely, and ASE does the rest."""

import io
import re
from collections.abc import Iterator
from functools import partial
from itertools import takewhile
from pathlib import Path

from ase import Atoms
from ase.data import atomic_numbers
from ase.io.vasp import get_atomtypes, read_vasp

from atomjit.files.reading.sites import element_named, element_of
from atomjit.files.reading.text import Frame, read_lines
from atomjit.support.errors import StructureError

_FORTRAN_EXPONENT = re.compile(r"(?<=[\d.])[dD](?=[-+]?\d)")
_CONFIGURATION = re.compile(r"\s*(direct|cartesian)\s+configuration", re.IGNORECASE)


def frames(path: Path) -> Iterator[Frame]:
    header: list[str] = []
    block: list[str] = []  # since the last configuration began
    for line in read_lines(path):
        if _CONFIGURATION.match(line):
            if header:
                end = 1 + len(list(takewhile(_is_site, map(str.split, block[1:]))))
                yield partial(_parse, path, header + block[:end])
                block = block[end:]
            # The header is repeated only where the cell varies.
            header, block = block if "".join(block).strip() else header, []
        block.append(line)
    yield partial(_parse, path, header + block)


def _parse(path: Path, text: list[str]) -> Atoms:
    title, *lines = text or [""]
    rows = [re.split(r"[!#]", line)[0].split() for line in lines]
    if len(rows) < 7:
        raise StructureError("a POSCAR has at least 8 lines, and this file has fewer. It may be cut short.")
    # VASP wraps the names and the counts after twenty of each.
    at = 4
    names: list[str] = []
    while rows[at] and not _is_number(rows[at][0]):
        names += rows[at]
        at += 1
    counts: list[int] = []
    while rows[at] and rows[at][0].isdecimal() and (not counts or len(counts) < len(names) or len(counts) % 20 == 0):
        counts += [int(word) for word in rows[at] if word.isdecimal()]
        at += 1
    if not counts or (names and len(names) != len(counts)):
        raise StructureError(
            f"after the title, the scale and three cell vectors there are {len(names)} element names and "
            f"{len(counts)} counts of atoms. Give one count for each element."
        )
    selective = "".join(rows[at]).lower().startswith("s")
    at += selective
    mode = "".join(rows[at][:1])
    if _is_number(mode):
        raise StructureError(f"line {at + 2} should say Direct or Cartesian, but holds numbers. Add that line.")
    sites = list(takewhile(_is_site, rows[at + 1 :]))
    if len(sites) != sum(counts):
        raise StructureError(
            f"the counts add up to {sum(counts)} atoms, but {len(sites)} lines of coordinates follow, "
            f"up to line {at + len(sites) + 2}. Correct the counts or the next line."
        )
    rest = rows[at + 1 + len(sites) :]  # at most velocities
    if (mode and rows[at] in rest[6:]) or (not mode and any(rest)):
        raise StructureError("more structures follow, with no 'Direct configuration=' lines. Give each its own file.")
    symbols = [element_of(name) for name in names] or _infer_symbols(path, title, counts, sites)

    clean = [["-"], *rows[:4], symbols, [str(count) for count in counts], *[["Selective"]] * selective, [mode or "D"]]
    clean += [site[:3] + (_flags(site) if selective else []) for site in sites]
    return read_vasp(io.StringIO(_FORTRAN_EXPONENT.sub("e", "".join(" ".join(row) + "\n" for row in clean))))


def _is_number(word: str) -> bool:
    return re.fullmatch(r"[-+]?[\d.][\d.eEdD+-]*", word) is not None


def _is_site(row: list[str]) -> bool:
    return len(row) >= 3 and all(map(_is_number, row[:3]))


def _flags(site: list[str]) -> list[str]:
    flags = [word.lstrip(".")[:1].upper() for word in site[3:6]]
    if len(flags) < 3 or set(flags) - {"T", "F"}:
        raise StructureError(f"with selective dynamics each atom needs three T or F flags: {' '.join(site)!r}.")
    return flags


def _infer_symbols(path: Path, title: str, counts: list[int], sites: list[list[str]]) -> list[str]:
    """VASP 4 names no elements. Take them from labels on the atoms, the POTCAR, or a title that fits the counts."""
    starts = [sum(counts[:index]) for index in range(len(counts))]
    labels = [sites[start][-1] if len(sites[start]) in (4, 7) else "" for start in starts]
    if all(element_named(re.split(r"[^A-Za-z]", label)[0]) for label in labels):
        return [element_of(label) for label in labels]
    for neighbour in (path.with_name("POTCAR"), path.with_name("OUTCAR")):
        if neighbour.is_file() and len(names := get_atomtypes(neighbour)) == len(counts):
            return [element_of(name) for name in names]

    words = [re.sub(r"_(?:sv|pv|d|s|h|GW)\b", "", word) for word in re.findall(r"\w+", title)]
    formulas = [terms for word in words if (terms := _formula(word))]
    for candidates in ([[term for terms in formulas for term in terms]], formulas):
        fitting = {tuple(symbol for symbol, _ in terms) for terms in candidates if _fits(terms, counts)}
        if len(fitting) == 1:
            return list(fitting.pop())
    raise StructureError(
        f"no element names: this VASP 4 POSCAR has counts {counts}, and its title does not name elements to match. "
        "Add a line of symbols above the counts."
    )


def _formula(word: str) -> list[tuple[str, str]]:
    terms = re.findall(r"([A-Z][a-z]?)(\d*)", word)
    spelt = "".join(symbol + digits for symbol, digits in terms) == word
    is_formula = spelt and all(atomic_numbers.get(symbol) for symbol, _ in terms)
    return terms if is_formula and word not in ("BCC", "FCC", "HCP", "SC", "SCF") else []


def _fits(terms: list[tuple[str, str]], counts: list[int]) -> bool:
    if len(terms) != len(counts):
        return False
    if not any(digits for _, digits in terms):
        return True
    stated = [int(digits or 1) for _, digits in terms]
    return all(number * counts[0] == count * stated[0] for number, count in zip(stated, counts, strict=True))
