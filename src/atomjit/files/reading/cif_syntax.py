"""From the text of a CIF to the values that describe its structures. gemmi parses it."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gemmi

from atomjit.files.reading.text import read_lines
from atomjit.support.errors import StructureError

Items = dict[str, list[str]]  # the values under each tag, spelt as in CIF 1; unknown values are empty

_USED = re.compile(r"(?i)(?<!\S)_(cell|atom_site(?!.aniso)|space_group|symmetry|chemical_formula.sum)")
_VALUES = r"(?:;.*\n(?:(?!;).*\n)*+;.*\n|(?![ \t]*(?:_|loop_|data_)).*\n)*+"  # text fields, and lines with no keyword
_ITEM = re.compile(rf"(?im)^[ \t]*(?:_\S+[ \t]+[^\s#].*\n|(?:loop_(?:\s+[_#].*)++|_\S+).*\n{_VALUES})")
_UNQUOTED_WORDS = re.compile(r"""\A(\s*_\S+[ \t]+)([^\s'"#_]\S*+(?:[ \t]+[^\s#_]\S*+)++)(?=[ \t]*(?:#.*)?\n\Z)""")


def blocks(path: Path) -> Iterator[Items]:
    text = _ITEM.sub(_mended, "".join(read_lines(path)))
    # Exporters write nameless blocks and names with spaces, and put remarks above the first block.
    text = re.sub(r"(?im)^[ \t]*data_.*$", "data_x", text)
    start = re.search(r"(?m)^data_", text)
    text = "\n" * text.count("\n", 0, start.start()) + text[start.start() :] if start else f"data_x {text}"
    try:
        return map(_items, gemmi.cif.read_string(text, check_level=0))
    except ValueError as error:
        _, number, *_, cause = str(error).split(":")
        line = text.split("\n")[int(number) - 1].strip()[:80]
        raise StructureError(f"line {number} is not valid CIF ({cause.strip()}): {line!r}. Correct it.") from error


def first_value(items: Items, *tags: str) -> str:
    return next((items[tag][0] for tag in tags if items.get(tag) and items[tag][0]), "")


def _mended(item: re.Match[str]) -> str:
    """A stand-in if it is never used, so that its faults cannot matter; else with quotes around several words."""
    if _USED.search(item[0]):
        return _UNQUOTED_WORDS.sub(r"\1'\2'", item[0])
    return "_unused ?" + "\n" * item[0].count("\n")


def _items(block: gemmi.cif.Block) -> Items:
    items: Items = {}
    for item in block:
        pair: Any = item.pair or ()
        tags, values = (item.loop.tags, item.loop.values) if item.loop else (pair[:1], pair[1:])
        for index, tag in enumerate(tags):
            name = tag.lower().replace(".", "_")
            default = "0" if name.startswith("_atom_site_fract") else ""  # which a dot stands for
            texts = [default if raw == "." else gemmi.cif.as_string(raw).strip() for raw in values[index :: len(tags)]]
            if items.setdefault(name, texts) != texts and name.startswith(("_cell_", "_atom_site_fract")):
                raise StructureError(f"{tag} is given twice in one data block, with different values. Keep one.")
    return items
