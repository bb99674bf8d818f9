"""Which format a file is in."""

import re
from pathlib import Path

import webencodings
from ase.io.formats import (
    PEEK_BYTES,
    UnknownFileTypeError,
    extension2format,
    get_compression,
    ioformats,
    match_magic,
    open_with_compression,
)

# These outrank ASE's name patterns, for which POSCAR.cif is a POSCAR.
_BY_SUFFIX = {
    "cif": "cif",
    "mcif": "cif",
    "mmcif": "cif",
    "xyz": "extxyz",
    "extxyz": "extxyz",
    "pdb": "proteindatabank",
    "json": "json",
    "jsonl": "json",
    "db": "db",
    "aselmdb": "db",
    "traj": "traj",
    "pwi": "espresso-in",
    "lmp": "lammps-data",
    "vasp": "vasp",
    "poscar": "vasp",
}

_NUMBER = r"[-+]?[\d.][\d.eEdD+-]*"
_VECTOR = rf"[ \t]*{_NUMBER}[ \t]+{_NUMBER}[ \t]+{_NUMBER}(?:[ \t].*)?\n"
# Formats whose usual names (.in, .data, .txt, none) say little. Every pattern of a row must be found.
_BY_CONTENT = (
    ("espresso-out", [r"^ *Program PWSCF"]),
    ("espresso-in", [r"(?i)^[ \t]*&system\b", r"(?i)\bibrav\b"]),
    ("lammps-data", [r"^[ \t]*\d+[ \t]+atoms\b", r"[ \t](?:xlo[ \t]+xhi|avec)\b", r"^[ \t]*\d+[ \t]+atom types\b"]),
    ("lammps-dump-text", [r"^ITEM: TIMESTEP"]),
    ("cif", [r"(?i)^[ \t]*data_", r"(?i)^[ \t]*_cell[_.]length_a"]),
)
_BY_CONTENT_ALONE = (
    ("vasp", [rf"\A.*\n[ \t]*{_NUMBER}(?:[ \t].*)?\n(?:{_VECTOR}){{3}}(?:.*\n){{1,9}}[ \t]*(?i:dir|cart)"]),
    ("extxyz", [rf"\A\s*\d+[ \t]*\n.*\n[ \t]*\w+[ \t]{_VECTOR}"]),
    ("aims", [rf"^[ \t]*atom(?:_frac)?[ \t]{_VECTOR}"]),
)
_JSON_KEYS = ('"sites"', '"cartesian_site_positions"', '"positions"')


def is_bundle(path: Path) -> bool:
    """ASE's BundleTrajectory is a folder, but counts as one file."""
    return (path / "metadata.json").is_file() and (path / "frames").is_file()


def detect_format(path: Path, strict: bool = False) -> str | None:
    """ASE's name for the format, or None. With `strict`, a general suffix such as .json is not evidence enough."""
    if is_bundle(path):
        return "bundletrajectory"
    with open_with_compression(str(path), "rb") as stream:
        raw = stream.read(PEEK_BYTES)
    head = re.sub(r"\r\n?", "\n", webencodings.decode(raw, "utf-8")[0]) + "\n"
    name = get_compression(path.name)[0]
    suffix = Path(name).suffix[1:].lower()

    if strict and _BY_SUFFIX.get(suffix) == "json" and not any(key in head for key in _JSON_KEYS):
        return None
    if suffix in _BY_SUFFIX:
        return _BY_SUFFIX[suffix]
    if found := _match_content(_BY_CONTENT, head):
        return found
    for candidate in ioformats.values():
        if candidate.match_name(name):
            return candidate.name
    for data in (raw, head.encode()):
        try:
            return match_magic(data).name
        except UnknownFileTypeError:
            continue
    if found := _match_content(_BY_CONTENT_ALONE, head):
        return found
    # ASE gives .in to FHI-aims and .data to RuNNer, whatever they hold.
    if suffix == "in" or (suffix == "data" and not head.lstrip().startswith("begin")):
        return None
    if strict and suffix in ("md", "log", "out", "xml"):
        return None
    by_suffix = extension2format.get(suffix) or ioformats.get(suffix)
    return by_suffix.name if by_suffix is not None and by_suffix.can_read else None


def _match_content(table: tuple[tuple[str, list[str]], ...], head: str) -> str | None:
    for name, patterns in table:
        if all(re.search(pattern, head, re.MULTILINE) for pattern in patterns):
            return name
    return None
