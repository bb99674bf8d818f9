"""Has uploads read one at a time, each in a short-lived process.

A few lines of CIF can ask for millions of atoms, and its parser is native code, so neither may touch the server's
own process. Nor can the server fork, beside JAX's threads: it asks `forker` to.
"""

import asyncio
import contextlib
import json
import os
import re
import selectors
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from atomjit.support.errors import StructureError, TooLargeError

_NAME_END = 60  # characters kept from each end of a long name, since either can tell the format


class Reader:
    def __init__(self, seconds: int = 30) -> None:
        self._seconds = seconds
        self._thread = ThreadPoolExecutor(1, "upload")
        self._forker: subprocess.Popen[bytes] | None = None

    def prepare(self) -> None:
        """Start the imports now, so that the first upload does not wait for them."""
        self._thread.submit(self._running_forker)

    async def read(self, content: bytes, name: str, **options: Any) -> dict[str, Any]:
        """What `read_upload` gives with these options. Cancelling this ends the reading."""
        unwanted = threading.Event()
        try:
            return await asyncio.wrap_future(self._thread.submit(self._read, content, name, options, unwanted))
        finally:
            unwanted.set()

    def _read(self, content: bytes, name: str, options: dict[str, Any], unwanted: threading.Event) -> dict[str, Any]:
        with tempfile.TemporaryDirectory(prefix="atomjit-upload-") as folder:
            path, outcome = Path(folder, "alone", _harmless(name)), Path(folder, "outcome.json")
            path.parent.mkdir()
            path.write_bytes(content)
            code = self._run({"path": str(path), "outcome": str(outcome), "seconds": self._seconds} | options, unwanted)
            if code == 0:
                return json.loads(outcome.read_bytes())
        if code == -signal.SIGALRM:
            raise TooLargeError(f"The file took over {self._seconds} s to read. Send a smaller one.")
        raise StructureError("The file's reader stopped without a result. Check that it is whole and not too large.")

    def _run(self, job: dict[str, Any], unwanted: threading.Event) -> int | None:
        """The child's exit code, or None if the forker itself has died."""
        forker = self._running_forker()
        assert forker.stdin and forker.stdout
        try:
            forker.stdin.write(json.dumps(job).encode() + b"\n")
            child = int(forker.stdout.readline())
            with selectors.DefaultSelector() as waiting:
                waiting.register(forker.stdout, selectors.EVENT_READ)
                while not waiting.select(0.05):
                    if unwanted.is_set():
                        with contextlib.suppress(ProcessLookupError):
                            os.kill(child, signal.SIGKILL)
                        break
            return int(forker.stdout.readline())
        except (BrokenPipeError, ValueError):
            return None

    def _running_forker(self) -> subprocess.Popen[bytes]:
        if self._forker is None or self._forker.poll() is not None:
            environment = {name: value for name, value in os.environ.items() if name != "ATOMJIT_API_KEY"}
            # Not the event loop's own subprocesses: uvloop forks. It ends with its input, not with Ctrl-C.
            self._forker = subprocess.Popen(
                [sys.executable, "-P", "-m", "atomjit.server.page.forker"],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=environment | {"OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,
            )
        return self._forker


def _harmless(name: str) -> str:
    """A file name that tells the same format, and cannot be a path."""
    name = re.sub(r"[^\w.+-]", "_", re.split(r"[/\\]", name)[-1], flags=re.ASCII)
    if len(name) > 2 * _NAME_END:
        name = name[:_NAME_END] + name[-_NAME_END:]
    return name if name.strip(".") else "upload"
