"""A process that has the readers imported, and forks a confined child for each upload. It never reads one itself.

For each line of JSON on its input it prints the child's process id, and then its exit code.
"""

import json
import os
import sys
import traceback
from pathlib import Path
from typing import Any, NoReturn

from ase.io.formats import ioformats

from atomjit.server.page.confinement import confine
from atomjit.server.page.upload import read_upload


def main() -> None:
    for each in ioformats.values():
        _ = each.can_read  # imports its module, which each child would otherwise do again
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            _read_and_exit(**json.loads(line))
        print(child, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


def _read_and_exit(path: str, outcome: str, seconds: int, **options: Any) -> NoReturn:
    try:
        for stream in (sys.stdin, sys.stdout):  # they lead to the server, and some readers print
            os.dup2(os.open(os.devnull, os.O_RDWR), stream.fileno())
        with open(outcome, "w") as target:
            confine(Path(path).parent, seconds)
            json.dump(read_upload(Path(path), **options), target)
        os._exit(0)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


if __name__ == "__main__":
    main()
