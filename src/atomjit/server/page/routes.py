"""The page at `/`, and the route behind it. That route is the page's own and no part of the API."""

import asyncio
import base64
import reprlib
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any

from ase import Atoms
from fastapi import FastAPI, Request, Response
from starlette.responses import FileResponse
from starlette.staticfiles import StaticFiles

from atomjit.server.page.reader import Reader
from atomjit.server.parsing import Query, check_atom_count
from atomjit.server.replies import Answer, Refusal, error_fields, json_response, refusal_for, result_fields
from atomjit.server.service import Service, while_connected
from atomjit.support.errors import StructureError

_STATIC = Path(__file__).parent / "static"
_POLICY = "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"


def add_page(app: FastAPI, service: Service) -> None:
    reader = Reader()
    painter = ThreadPoolExecutor(1, "picture")  # matplotlib is not thread-safe
    app.mount("/static", StaticFiles(directory=_STATIC))

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return FileResponse(_STATIC / "index.html", headers={"Content-Security-Policy": _POLICY})

    @app.post("/page/prepare", include_in_schema=False)
    async def prepare() -> Response:
        """The page calls this as it opens, so that a server whose page nobody uses imports nothing for it."""
        reader.prepare()
        painter.submit(import_module, "atomjit.server.page.picture")
        return json_response({})

    @app.post("/page/predict", include_in_schema=False)
    async def predict_file(request: Request, name: str = "", model: str | None = None, frame: str = "0") -> Response:
        chosen = service.choose(model)
        if not (frame.isdecimal() and len(frame) < 10):
            raise StructureError(f"The frame is {reprlib.repr(frame)}. Give a whole number, counting from 0.")
        options = {"frame": int(frame), "max_atoms": service.limits.max_atoms, "model": chosen}
        options |= {"charge": service.needs(chosen).charge, "spin": service.needs(chosen).spin}
        found = await while_connected(request, reader.read(request.state.body, name, **options))
        about = {field: found[field] for field in ("frames", "more_frames", "notes")}
        try:
            if "error" in found:
                raise StructureError(f"{name if len(name) < 100 else reprlib.repr(name)}: {found['error']}")
            check_atom_count(found["count"], service.limits)
            atoms = Atoms(**found["atoms"], info=found["info"])
            answer = await service.predict(request, Query(atoms, chosen))
        except (StructureError, Refusal) as error:  # with the number of frames, since another may be usable
            refusal = refusal_for(error)
            return json_response(error_fields(refusal) | about, refusal.status, refusal.headers)
        fields = about | found["atoms"] | {"frame": int(frame)}
        return await asyncio.get_running_loop().run_in_executor(painter, _report, atoms, answer, fields)


def _report(atoms: Atoms, answer: Answer, fields: dict[str, Any]) -> Response:
    from atomjit.server.page.picture import draw

    return json_response(
        {
            **result_fields(answer),
            **fields,
            "formula": atoms.get_chemical_formula("metal"),
            "symbols": atoms.get_chemical_symbols(),
            "picture": base64.b64encode(draw(atoms, answer.result.forces)).decode(),
        }
    )
