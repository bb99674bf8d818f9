"""The process in which `load` captures a checkpoint. Its arguments are those of `main`."""

import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from atomjit.models.authors import compare_with_authors
from atomjit.models.families import FAMILIES, Family
from atomjit.models.packages import find_package, missing_package
from atomjit.program.program import Program
from atomjit.program.storage import save_program
from atomjit.support.errors import AtomjitError


def main(output: str, family: str, path: str, name: str, head: str | None = None) -> int:
    """Write the program to `output`, or the class and message of a refusal beside it."""
    try:
        save_program(checked_program(FAMILIES[family], Path(path), name, head), output)
    except AtomjitError as error:
        Path(output).with_suffix(".error").write_text(f"{type(error).__name__}\n{error}", "utf-8", "surrogateescape")
        return 1
    return 0


def checked_program(family: Family, path: Path, name: str, head: str | None) -> Program:
    try:
        adapter = import_module(f"atomjit.models.{family.adapter}")
    except ModuleNotFoundError as error:  # a dependency of a requirement
        raise missing_package(family, f"Converting {name}", str(error.name)) from error
    built = adapter.build(path, head)
    from atomjit.interop.convert import capture  # after the checkpoint is known to be good
    from atomjit.interop.probes import with_most_neighbours

    program = capture(
        built.module, cutoff=built.cutoff, elements=built.elements, angle_cutoff=built.angle_cutoff, name=name
    )
    if built.most_neighbours is not None:
        program = with_most_neighbours(program, built.most_neighbours)
    if package := find_package(family, family.authors):
        note = compare_with_authors(program, built.calculator, f"{family.authors} {package.version}")
    else:
        note = f"Not compared with its authors' calculator, because {family.authors} was not installed"
    return replace(program, no_lone_atom=built.no_lone_atom or None, notes=(*program.notes, *built.notes, note))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
