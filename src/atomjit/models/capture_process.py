"""The process in which `load` captures a checkpoint. Its arguments are those of `main`."""

import sys
from importlib import import_module
from pathlib import Path

from atomjit.program.storage import save_program
from atomjit.support.errors import AtomjitError


def main(output: str, family: str, path: str, name: str, head: str | None = None) -> int:
    """Write the program to `output`, or the class and message of a refusal beside it."""
    try:
        built = import_module(f"atomjit.models.{family}").build(Path(path), head)
        from atomjit.interop.convert import capture  # after the checkpoint is known to be good

        program = capture(built.module, cutoff=built.cutoff, elements=built.elements, forward=built.forward, name=name)
        save_program(program, output)
    except AtomjitError as error:
        Path(output).with_suffix(".error").write_text(f"{type(error).__name__}\n{error}", "utf-8", "surrogateescape")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
