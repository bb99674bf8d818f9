"""The input options of the commands that read structure files."""

import argparse
import sys
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from atomjit.support.errors import StructureError, WorkflowError

if TYPE_CHECKING:
    from collections.abc import Iterable

    from ase import Atoms

    from atomjit.files.reading import Entry


def add_format_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", help="ASE's name for the input's format (default: found from name and content)")


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="structure files, or folders of them")
    add_format_option(parser)


def input_files(paths: list[Path], without: Path | None = None) -> list[Path]:
    """`without` is the resolved path of an output, which may lie in an input folder."""
    from atomjit.files.reading import find_files

    files, skipped = find_files(paths)
    if skipped:
        names = ", ".join(str(path) for path in skipped[:5]) + ", ..." * (len(skipped) > 5)
        print(f"atomjit: passing over {len(skipped)} file(s) in no known structure format: {names}", file=sys.stderr)
    return [file for file in files if file.resolve() != without]


def only_structure(entries: "Iterable[Entry]", remedy: str) -> "Atoms":
    first, *others = islice(entries, 2)
    for entry in (*others, first):
        try:
            atoms = entry.read()
        except StructureError as error:
            raise StructureError(f"{entry.label}: {error}") from error
    if others:
        raise WorkflowError(f"The input holds more than one structure. {remedy}")
    return atoms
