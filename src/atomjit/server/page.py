"""The page at `/`, and the route behind it. That route is the page's own and no part of the API."""

import asyncio
import base64
import json
import os
import re
import reprlib
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ase import Atoms
from fastapi import FastAPI, Request, Response
from starlette.responses import FileResponse
from starlette.staticfiles import StaticFiles

from atomjit.server.parsing import Query, check_atom_count
from atomjit.server.replies import json_response, result_fields
from atomjit.server.service import Service, while_connected
from atomjit.structures.result import Result
from atomjit.support.errors import StructureError, TooLargeError

_STATIC = Path(__file__).parent / "static"
_POLICY = "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
_READING_SECONDS = 30


def add_page(app: FastAPI, service: Service) -> None:
    reading = asyncio.Lock()
    painter = ThreadPoolExecutor(1, "picture")  # matplotlib is not thread-safe
    app.mount("/static", StaticFiles(directory=_STATIC))

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return FileResponse(_STATIC / "index.html", headers={"Content-Security-Policy": _POLICY})

    @app.post("/page/predict", include_in_schema=False)
    async def predict_file(request: Request, name: str = "", model: str | None = None) -> Response:
        chosen = service.choose(model)

        async def read_in_turn() -> dict[str, Any]:
            async with reading:
                return await _read(request.state.body, _suffix(name), service.limits.max_atoms, chosen)

        found = await while_connected(request, read_in_turn())
        if "error" in found:
            raise StructureError(f"{name if len(name) < 100 else reprlib.repr(name)}: {found['error']}")
        check_atom_count(found["count"], service.limits)
        atoms = Atoms(**found["atoms"])
        result = await service.predict(request, Query(atoms, chosen))
        return await asyncio.get_running_loop().run_in_executor(painter, _report, atoms, result, found["notes"])


def _suffix(name: str) -> str:
    """All that an upload's name decides. Without a suffix, the content decides."""
    name = name.lower()
    if name.endswith((".cif", ".mcif")):
        return ".cif"
    if name.endswith((".xyz", ".extxyz")):
        return ".xyz"
    return ".vasp" if re.search(r"poscar|contcar|\.vasp$", name) and not name.endswith((".gz", ".bz2", ".xz")) else ""


async def _read(content: bytes, suffix: str, max_atoms: int, model: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="atomjit-upload-") as folder:
        path = Path(folder, "upload" + suffix)
        path.write_bytes(content)
        command = [sys.executable, "-P", "-m", "atomjit.server.upload", str(path), str(max_atoms), model]
        # Not the event loop's own subprocesses: uvloop forks, which is unsafe beside JAX's threads.
        reader = subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})
        try:
            output, _ = await asyncio.wait_for(asyncio.to_thread(reader.communicate), _READING_SECONDS)
        except TimeoutError:
            raise TooLargeError(f"The file took over {_READING_SECONDS} s to read. Send a smaller structure.") from None
        finally:
            reader.kill()
    if reader.returncode != 0:
        return {"error": "its reader stopped without a result. Check that the file is whole and not too large."}
    return json.loads(output)


def _report(atoms: Atoms, result: Result, notes: list[str]) -> Response:
    from atomjit.server.picture import draw  # imports matplotlib, which most servers never need

    return json_response(
        {
            **result_fields(result),
            "formula": atoms.get_chemical_formula("metal"),
            "symbols": atoms.get_chemical_symbols(),
            "notes": notes,
            "picture": base64.b64encode(draw(atoms, result.forces)).decode(),
        }
    )
