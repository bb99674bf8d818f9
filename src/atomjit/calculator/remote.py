"""An ASE calculator that asks an `atomjit serve` process. It imports neither torch nor JAX."""

import contextlib
import functools
import json
import os
import random
import time
from collections.abc import Sequence
from typing import Any

import httpx
import numpy as np
from ase import Atoms
from ase.calculators.calculator import Calculator, CalculatorError, PropertyNotImplementedError, all_changes

from atomjit.structures.validation import warn_if_charged
from atomjit.support.errors import AtomjitError, ModelError, StructureError, TooLargeError

_CONNECT_SECONDS = 10.0
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 5.0
_RECONNECTIONS = 7  # 6 to 11 s of pauses: enough for a restart, while a wrong address still fails soon
_ERRORS: dict[int, type[AtomjitError]] = {404: ModelError, 413: TooLargeError, 422: StructureError}


class ServerError(AtomjitError, CalculatorError):
    """The server cannot be reached, or refuses for a reason other than the structure."""


class RemoteCalculator(Calculator):
    """Energy, forces and stress from the server at `url`.

    `model` is one of the names that the server lists, by default its first. `timeout` is the time in seconds that one
    calculation may take, waits for a busy or restarting server included.
    """

    implemented_properties = ["energy", "free_energy", "energies", "forces", "stress"]  # noqa: RUF012

    def __init__(self, url: str, *, api_key: str | None = None, model: str | None = None, timeout: float = 300) -> None:
        super().__init__()
        self._url = _predict_url(url)
        if api_key is not None and not (api_key.isascii() and api_key.strip().isprintable()):
            raise ValueError("api_key must be printable ASCII, as the server's ATOMJIT_API_KEY is.")
        if not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        self._headers = {"Content-Type": "application/json"}
        if api_key and api_key.strip():
            self._headers["Authorization"] = f"Bearer {api_key.strip()}"
        self._model = model
        self._timeout = timeout
        self._address = str(self._url.copy_with(userinfo=b"")).removesuffix("/predict")
        self._warned = False

    def todict(self, skip_default: bool = True) -> dict[str, Any]:
        """What trajectories and databases record, which is why the key is left out."""
        return {"url": self._address, "model": self._model}

    def set(self, **options: Any) -> dict[str, Any]:
        if options:
            raise TypeError(f"Cannot set {', '.join(options)}. Make a new RemoteCalculator instead.")
        return {}

    def calculate(
        self,
        atoms: Atoms | None = None,
        properties: Sequence[str] = ("energy",),
        system_changes: Sequence[str] = all_changes,
    ) -> None:
        self.results = {}
        super().calculate(atoms, properties, system_changes)
        atoms = self.atoms
        if atoms is None:
            raise StructureError("There is no structure to calculate. Pass atoms, or set atoms.calc first.")
        self._warned = self._warned or warn_if_charged(atoms, self._model or "the server's model")
        structure = {
            "numbers": atoms.numbers.tolist(),
            "positions": atoms.positions.tolist(),
            "cell": atoms.cell.array.tolist(),
            "pbc": atoms.pbc.tolist(),
            "model": self._model,
        }
        reply = self._read(self._post(json.dumps(structure).encode()))
        self.results = {"energy": reply["energy"], "free_energy": reply["energy"]}
        for name in ("energies", "forces", "stress"):
            if reply.get(name) is not None:
                self.results[name] = np.array(reply[name], dtype=float)
        if "stress" in properties and "stress" not in self.results:
            raise PropertyNotImplementedError("There is no stress without three cell vectors. Give the atoms a cell.")

    def _post(self, body: bytes) -> httpx.Response:
        """A prediction changes nothing on the server, so sending it twice is safe."""
        deadline = time.monotonic() + self._timeout
        pause = _FIRST_PAUSE_SECONDS
        drops = 0
        while True:
            left = max(deadline - time.monotonic(), 0.001)
            asked = 0.0
            try:
                timeout = httpx.Timeout(min(left, 1e6), connect=min(left, _CONNECT_SECONDS))
                response = _client(os.getpid()).post(self._url, content=body, headers=self._headers, timeout=timeout)
            except (httpx.ReadTimeout, httpx.WriteTimeout):
                raise ServerError(f"{self._address} did not answer in {self._timeout:g} s. Raise timeout=.") from None
            except httpx.TransportError as error:
                drops += 1
                problem = f"Cannot reach {self._address} ({error}). Check the address, and that the server is running."
            else:
                if response.status_code not in (502, 503):
                    return response
                drops += response.status_code == 502  # a proxy's word for a dropped connection
                problem = _message(response) or f"{self._address} answered {response.status_code}. Is its server up?"
                retry_after = response.headers.get("Retry-After", "")
                asked = float(retry_after) if retry_after.isdecimal() else 0.0
            # Jitter keeps clients that were refused together from returning together.
            wait = asked + pause * random.SystemRandom().uniform(0.5, 1)
            if drops > _RECONNECTIONS or time.monotonic() + wait >= deadline:
                raise ServerError(problem)
            time.sleep(wait)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _read(self, response: httpx.Response) -> dict[str, Any]:
        reply = _fields(response)
        if response.status_code == 200 and "energy" in reply and "forces" in reply:
            return reply
        if message := _message(response):
            raise _ERRORS.get(response.status_code, ServerError)(message)
        raise ServerError(
            f"{self._address} answered {response.status_code} {response.reason_phrase} with {response.text[:200]!r}. "
            "Check that it is the address of an atomjit server."
        )


def _predict_url(url: str) -> httpx.URL:
    with contextlib.suppress(httpx.InvalidURL):
        parsed = httpx.URL(url.strip().rstrip("/") + "/predict")
        if parsed.scheme in ("http", "https") and parsed.host:
            return parsed
    raise ValueError(f"{url!r} is not a server's address. Write it like 'http://localhost:8000'.")


@functools.cache
def _client(process_id: int) -> httpx.Client:
    """One pool of connections for a process: calculators stay cheap and picklable, and a fork shares no socket."""
    return httpx.Client(limits=httpx.Limits(max_connections=None, max_keepalive_connections=64, keepalive_expiry=55))


def _fields(response: httpx.Response) -> dict[str, Any]:
    try:
        reply = response.json()
    except ValueError:
        return {}
    return reply if isinstance(reply, dict) else {}


def _message(response: httpx.Response) -> str:
    return str(_fields(response).get("error", ""))
