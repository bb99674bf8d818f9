"""The input options of the commands that read structure files."""

import argparse
import sys
from pathlib import Path


def add_format_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", help="ASE's name for the input's format (default: found from name and content)")


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="structure files, or folders of them")
    add_format_option(parser)


def input_files(paths: list[Path], without: Path | None = None) -> list[Path]:
    """`without` is the resolved path of an output, which may lie in an input folder."""
    from atomjit.structures.reading import find_files

    files, skipped = find_files(paths)
    if skipped:
        names = ", ".join(str(path) for path in skipped[:5]) + ", ..." * (len(skipped) > 5)
        print(f"atomjit: passing over {len(skipped)} file(s) in no known structure format: {names}", file=sys.stderr)
    return [file for file in files if file.resolve() != without]
