"""A force client for engines that speak the i-PI protocol, built on ASE's."""

import socket
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from ase import Atoms
from ase.calculators.socketio import IPIProtocol, SocketClient, SocketClosed, actualunixsocketname

from atomjit.support.errors import AtomjitError, StructureError

if TYPE_CHECKING:
    from atomjit.potential.potential import Potential


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    unix: str | None  # a socket's name, which takes the place of the other two

    def __str__(self) -> str:
        return f"{self.host}:{self.port}" if self.unix is None else actualunixsocketname(self.unix)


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
    from atomjit.calculator.local import JaxCalculator

    atoms = template.copy()
    atoms.set_constraint()  # a POSCAR's fixed atoms would zero their forces; constraints are the engine's business
    atoms.calc = JaxCalculator(potential)
    client = _connect(address, wait)
    connection = client.protocol.socket
    if address.unix is None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a reply is seven small writes
    client.protocol = _CheckedProtocol(connection, len(atoms))
    steps = 0
    try:
        for _ in client.irun(atoms):
            steps += 1
    except (SocketClosed, ConnectionError):
        pass  # i-PI ends a run this way when a step is still out
    except (KeyError, UnicodeDecodeError):
        raise AtomjitError(f"{address} does not speak the i-PI protocol. Check --port or --unix.") from None
    return steps


class _Client(SocketClient):
    def calculate(self, atoms: Atoms, use_stress: bool) -> tuple[float, np.ndarray, np.ndarray]:
        """ASE sends a zero virial unless it is told otherwise."""
        return super().calculate(atoms, use_stress=atoms.cell.rank == 3)


class _CheckedProtocol(IPIProtocol):
    def __init__(self, connection: socket.socket, atom_count: int) -> None:
        super().__init__(connection)
        self._atom_count = atom_count

    def recvposdata(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        try:
            cell, inverse, positions = super().recvposdata()
        except AssertionError:
            raise StructureError(
                "The engine sent NaN or infinity. Its run has diverged; check its time step."
            ) from None
        if len(positions) != self._atom_count:
            raise StructureError(
                f"The engine sent {len(positions)} atoms but the file has {self._atom_count}. "
                "Give atomjit the structure that the engine starts from."
            )
        return cell, inverse, positions


def _connect(address: Address, wait: float) -> _Client:
    """Job scripts start both sides together, so the engine may not be listening yet."""
    deadline = time.monotonic() + wait
    while True:
        try:
            return _Client(address.host, address.port, address.unix)
        except (ConnectionRefusedError, FileNotFoundError):
            if time.monotonic() > deadline:
                raise AtomjitError(
                    f"Nothing listened at {address} within {wait:g} s. Start the engine, or raise --wait."
                ) from None
            time.sleep(0.2)
        except OSError as error:
            raise AtomjitError(f"Cannot connect to {address}: {error}. Check --host or --unix.") from None
