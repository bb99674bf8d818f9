"""A force client for engines that speak the i-PI protocol, which is in bohr and hartree with cells by column."""

import re
import socket
import time
import warnings
from contextlib import suppress
from dataclasses import dataclass
from io import BufferedReader
from typing import TYPE_CHECKING

import numpy as np
from ase import Atoms
from ase.stress import voigt_6_to_full_3x3_stress
from ase.units import Bohr, Ha

from atomjit.structures.charge import state_of, warn_if_charged
from atomjit.structures.result import Result
from atomjit.support.errors import AtomjitError, StructureError

if TYPE_CHECKING:
    from atomjit.potential.engine import Batch
    from atomjit.potential.potential import Potential

_HEADER_BYTES = 12
_LONGEST_INIT = 1 << 20  # bytes
_MOST_BEADS = 1 << 16


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    unix: str | None  # a socket's path, which takes the place of the other two

    def __str__(self) -> str:
        return f"{self.host}:{self.port}" if self.unix is None else self.unix


def choose_periodicity(atoms: Atoms, periodic: bool | None) -> np.ndarray:
    """The protocol always sends a cell and never says whether it repeats, and a wrong guess gives plausible forces."""
    if periodic is not None:
        return np.full(3, periodic)
    if atoms.cell.rank == 0:
        raise StructureError(
            "The file has no cell that atomjit can read, so it does not say whether the engine's cell is periodic. "
            "Add --pbc for a crystal or a liquid, or --no-pbc for an isolated molecule."
        )
    return atoms.pbc


def answer_engine(template: Atoms, potential: "Potential", address: Address, wait: float) -> int:
    """Compute for the engine until it hangs up, and return the number of steps."""
    beads = _Beads(template, potential)
    warn_if_charged(template, potential.name, beads.needs)
    steps, count, initialised, reply = 0, 1, False, b""
    # i-PI may end a run by hanging up, even while a step is still out.
    with _connect(address, wait) as connection, connection.makefile("rb") as stream, suppress(ConnectionError):
        receiver = _Receiver(stream)
        while (message := receiver.header()) != b"EXIT":
            if message == b"STATUS":
                # i-PI announces its batches in INIT, which it sends only when asked.
                status = b"HAVEDATA" if reply else b"READY" if initialised else b"NEEDINIT"
                connection.sendall(status.ljust(_HEADER_BYTES))
            elif message == b"INIT":
                count, initialised = receiver.batch_size(), True
            elif message == b"POSDATA":
                cells, positions = receiver.structures(count, len(template))
                results = beads.evaluate(cells, positions)
                for sentence in (sentence for result in results for sentence in result.warnings):
                    warnings.warn(f"At step {steps}: {sentence}", stacklevel=2)
                steps, reply = steps + 1, _reply(results, cells)
            elif message == b"GETFORCE" and reply:
                connection.sendall(reply)
                reply = b""
            else:
                raise AtomjitError(f"{address} does not speak the i-PI protocol. Check --port or --unix.")
    return steps


class _Beads:
    """Evaluates copies of one structure together, and keeps their neighbour lists from step to step."""

    def __init__(self, template: Atoms, potential: "Potential") -> None:
        from atomjit.potential.potential import engine_of

        self._numbers, self._pbc, self._engine = template.numbers, template.pbc, engine_of(potential)
        self.needs = self._engine.needs
        self._info = state_of(template, self.needs).info
        self._together = max(1, min(self._engine.batch_structures, self._engine.batch_atoms // len(template)))
        self._batches: dict[int, Batch] = {}

    def evaluate(self, cells: np.ndarray, positions: np.ndarray) -> list[Result]:
        results = []
        for first in range(0, len(cells), self._together):
            own = slice(first, first + self._together)
            self._refresh(first, list(zip(positions[own], cells[own], strict=True)))
            for result in self._engine.results(self._batches[first], positions[own].reshape(-1, 3), cells[own]):
                if isinstance(result, StructureError):
                    raise result
                results.append(result)
        return results

    def _refresh(self, first: int, beads: list[tuple[np.ndarray, np.ndarray]]) -> None:
        graphs = self._batches[first].graphs if first in self._batches else ()
        if len(graphs) == len(beads) and all(graph.covers(*bead) for graph, bead in zip(graphs, beads, strict=True)):
            return
        graphs = ()
        self._batches.pop(first, None)  # so that two neighbour lists are never held at once
        structures = (Atoms(self._numbers, at, cell=cell, pbc=self._pbc, info=self._info) for at, cell in beads)
        engine = self._engine
        self._batches[first] = engine.pack([engine.graph(atoms, skin=engine.skin) for atoms in structures])


class _Receiver:
    """The engine's messages. Every count is checked before anything of that size is read."""

    def __init__(self, stream: BufferedReader) -> None:
        self._stream = stream

    def header(self) -> bytes:
        return self._read(_HEADER_BYTES).rstrip()

    def batch_size(self) -> int:
        _bead, length = self._integer(), self._integer()
        if not 0 <= length <= _LONGEST_INIT:
            raise AtomjitError(f"The engine announced {length:,} bytes of parameters. Check that it speaks i-PI.")
        *_, size = [b"1", *re.findall(rb"(?:^|,)\s*batch_size\s*:\s*([^\s,]*)", self._read(length))]
        if not (re.fullmatch(rb"\d{1,9}", size) and 1 <= int(size) <= _MOST_BEADS):
            raise AtomjitError(
                f"The engine's batch_size is {size[:20].decode(errors='replace')}. Use 1 to {_MOST_BEADS:,}."
            )
        return int(size)

    def structures(self, count: int, atoms: int) -> tuple[np.ndarray, np.ndarray]:
        """Cells [count, 3, 3] and positions [count, atoms, 3], in Å."""
        from atomjit.potential.memory import require_memory

        if self._stream.peek(16)[8:16] == b"ipi_shm_":
            raise AtomjitError('The engine sends through shared memory. Give its <ffsocket> mode="unix" instead.')
        if count == 1:
            cells = self._lengths(1, 2, 3, 3)  # each with its inverse
            self._expect(atoms)
        else:
            self._expect(atoms)
            require_memory(4 * 24 * count * atoms, f"A batch of {count:,} beads")
            cells = self._lengths(count, 2, 3, 3)
        return cells[:, 0].mT.copy(), self._lengths(count, atoms, 3)

    def _expect(self, atoms: int) -> None:
        if (sent := self._integer()) != atoms:
            raise StructureError(
                f"The engine sent {sent} atoms but the file has {atoms}. "
                "Give atomjit the structure that the engine starts from."
            )

    def _lengths(self, *shape: int) -> np.ndarray:
        values = np.frombuffer(self._read(8 * int(np.prod(shape)))).reshape(shape)
        if not np.isfinite(values).all():
            raise StructureError("The engine sent NaN or infinity. Its run has diverged; check its time step.")
        return values * Bohr

    def _integer(self) -> int:
        return np.frombuffer(self._read(4), np.int32).item()

    def _read(self, size: int) -> bytes:
        if len(content := self._stream.read(size)) < size:
            raise ConnectionResetError
        return content


def _reply(results: list[Result], cells: np.ndarray) -> bytes:
    forces = np.array([result.forces for result in results])
    stresses = voigt_6_to_full_3x3_stress([np.zeros(6) if each.stress is None else each.stress for each in results])
    parts = (
        np.array([result.energy for result in results], float) / Ha,
        np.int32(forces.shape[1]),
        forces.astype(float) * (Bohr / Ha),
        -stresses * np.abs(np.linalg.det(cells))[:, None, None] / Ha,
        np.zeros(len(results), np.int32),  # the length of each one's extra text
    )
    return b"FORCEREADY".ljust(_HEADER_BYTES) + b"".join(part.tobytes() for part in parts)


def _connect(address: Address, wait: float) -> socket.socket:
    """Job scripts start both sides together, so the engine may not be listening yet."""
    deadline = time.monotonic() + wait
    while True:
        connection = socket.socket(socket.AF_INET if address.unix is None else socket.AF_UNIX)
        try:
            connection.connect((address.host, address.port) if address.unix is None else address.unix)
        except OSError as error:
            connection.close()
            if not isinstance(error, ConnectionRefusedError | FileNotFoundError):
                raise AtomjitError(f"Cannot connect to {address}: {error}. Check --host or --unix.") from None
            if time.monotonic() > deadline:
                prefix = "" if address.unix is None else " If it has its own sockets_prefix, give --sockets-prefix."
                raise AtomjitError(
                    f"Nothing listened at {address} within {wait:g} s. Start the engine, or raise --wait.{prefix}"
                ) from None
            time.sleep(0.2)
            continue
        if address.unix is None:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection
