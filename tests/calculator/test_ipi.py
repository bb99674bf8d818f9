import contextlib
import re
import socket
import subprocess
import sys
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import molecule
from ase.calculators.socketio import SocketIOCalculator
from ase.constraints import FixAtoms
from ase.units import Bohr
from serving import free_port, silicon

from atomjit.cli.main import main

DOCUMENTED_INPUT = re.search(r"```xml\n(.*?)```", (Path(__file__).parents[2] / "docs/md-engines.md").read_text(), re.S)[
    1
]


@contextlib.contextmanager
def running(*command, **options):
    with subprocess.Popen(list(map(str, command)), text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def client(*arguments):
    return running(sys.executable, "-m", "atomjit", "ipi", *arguments, stderr=subprocess.PIPE)


@pytest.fixture
def name():
    return f"atomjit-test-{uuid.uuid4().hex}"


def sheared():
    """Its cell is lower triangular, which i-PI keeps without rotating it."""
    atoms = silicon()
    atoms.set_cell(atoms.cell @ [[0.96, 0, 0], [0.03, 0.98, 0], [-0.02, 0.04, 0.95]], scale_atoms=True)
    return atoms


@pytest.mark.parametrize("mode", ["unix", "inet"])
def test_ipi_gets_the_energy_and_virial_and_conserves_energy(sevennet, tmp_path, name, mode):
    ase.io.write(tmp_path / "start.xyz", sheared())
    port = free_port()
    address = f"<address>{name}</address>" if mode == "unix" else f"<address>127.0.0.1</address><port>{port}</port>"
    text = DOCUMENTED_INPUT.replace("<address>atomjit</address>", address).replace('"unix"', f'"{mode}"')
    (tmp_path / "input.xml").write_text(text)
    where = ["--unix", name] if mode == "unix" else ["--host", "127.0.0.1", "--port", port]
    with (
        client(tmp_path / "start.xyz", *where) as driver,
        running(sys.executable, Path(sys.executable).with_name("i-pi"), "input.xml", cwd=tmp_path) as engine,
    ):
        assert driver.wait(600) == 0, driver.stderr.read()
        assert engine.wait(60) == 0
    rows = np.loadtxt(tmp_path / "run.out")
    [expected] = sevennet.predict([sheared()])
    assert len(rows) == 21
    assert rows[0, 1] == pytest.approx(expected.energy, abs=2e-4)
    np.testing.assert_allclose(rows[0, 3:], -expected.stress[[0, 1, 2, 5, 4, 3]], atol=2e-5)
    assert np.ptp(rows[:, 2]) < 0.01 * np.ptp(rows[:, 1])


@pytest.fixture
def prefix():
    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be shorter than pytest's
        yield f"{folder}/own_"


def test_batched_beads_get_their_own_forces_under_ipis_socket_prefix(sevennet, tmp_path, prefix):
    """Three beads in batches of two, so that one batch is padded."""
    start = sheared()
    start.info["charge"] = 1
    ase.io.write(tmp_path / "start.xyz", start)
    trajectories = "".join(
        f'<trajectory stride="5" filename="{name}" format="ase">{name}</trajectory>' for name in ("positions", "forces")
    )
    text = DOCUMENTED_INPUT.replace("</address>", "</address><batch_size>2</batch_size>")
    text = text.replace('nbeads="1"', 'nbeads="3"').replace("</output>", f"{trajectories}</output>")
    (tmp_path / "input.xml").write_text(text.replace("<total_steps>20", "<total_steps>5"))
    ipi = sys.executable, Path(sys.executable).with_name("i-pi")
    with (
        client(tmp_path / "start.xyz", "--unix", "atomjit", "--sockets-prefix", prefix) as driver,
        running(*ipi, "--sockets_prefix", prefix, "input.xml", cwd=tmp_path) as engine,
    ):
        assert driver.wait(600) == 0, driver.stderr.read()
        assert engine.wait(60) == 0
        assert f"atomjit: {tmp_path}/start.xyz: sevennet-0 ignores charge" in driver.stderr.read()
    beads = [ase.io.read(tmp_path / f"run.positions_{bead}.extxyz") for bead in range(3)]
    results = sevennet.predict(beads)
    assert np.abs(results[0].forces - results[1].forces).max() > 0.01
    for bead, expected in enumerate(results):
        np.testing.assert_allclose(
            ase.io.read(tmp_path / f"run.forces_{bead}.extxyz").get_forces(), expected.forces, atol=2e-4
        )
    last = np.loadtxt(tmp_path / "run.out")[-1]
    assert last[1] == pytest.approx(np.mean([result.energy for result in results]), abs=2e-4)
    stress = sum(result.stress for result in results)  # virial_md adds up the beads
    np.testing.assert_allclose(last[3:], -stress[[0, 1, 2, 5, 4, 3]], atol=2e-5)


def message(header, *parts):
    return header.ljust(12) + b"".join(np.int32(part).tobytes() if isinstance(part, int) else part for part in parts)


def run_against(sent, file, prefix):
    """The command's status, with an engine that sends these bytes and hangs up."""

    def engine():
        with listener.accept()[0] as connection:
            connection.sendall(sent)
            connection.shutdown(socket.SHUT_WR)
            while connection.recv(4096):
                pass

    with socket.socket(socket.AF_UNIX) as listener, ThreadPoolExecutor() as pool:
        listener.settimeout(60)
        listener.bind(f"{prefix}engine")
        listener.listen()
        pool.submit(engine)
        return main(["ipi", str(file), "--unix", "engine", "-S", prefix])


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (message(b"POSDATA", bytes(144), 2**30), "sent 1073741824 atoms"),
        (message(b"INIT", 0, 12, b"batch_size:2") + message(b"POSDATA", -1), "sent -1 atoms"),
        (message(b"INIT", 0, 2**30), "bytes of parameters"),
        (message(b"INIT", 0, 20, b"batch_size:999999999"), "batch_size is 999999999"),
        (message(b"POSDATA", 8, 20, b"ipi_shm_1234_5_pos"), "shared memory"),
        (message(b"POSDATA", np.full(18, np.nan).tobytes()), "diverged"),
        (message(b"GETFORCE"), "does not speak"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_message_is_refused_before_anything_is_allocated(sevennet, sent, cause, tmp_path, prefix, capsys):
    ase.io.write(tmp_path / "POSCAR", silicon())
    assert run_against(sent, tmp_path / "POSCAR", prefix) == 1 and cause in capsys.readouterr().err


def test_close_atoms_are_told_with_their_step_and_the_run_goes_on(sevennet, tmp_path, prefix, capsys):
    ase.io.write(tmp_path / "pair.extxyz", Atoms("LiCl", [[0, 0, 0], [2, 0, 0]], cell=[20] * 3))
    cell = np.array([np.eye(3) * 40, np.eye(3) / 40]).tobytes()
    steps = (
        message(b"POSDATA", cell, 2, np.array([0, 0, 0, distance / Bohr, 0, 0]).tobytes()) + message(b"GETFORCE")
        for distance in (2.0, 0.9, 2.0)
    )
    assert run_against(b"".join(steps), tmp_path / "pair.extxyz", prefix) == 0
    errors = capsys.readouterr().err
    assert "pair.extxyz: At step 1: Atoms 0 (Li) and 1 (Cl)" in errors and "after 3 steps" in errors


def test_ase_gets_unconstrained_forces_and_a_wrong_atom_count_is_explained(sevennet, tmp_path, name):
    template = silicon()
    template.set_constraint(FixAtoms([0, 1]))
    ase.io.write(tmp_path / "POSCAR", template)
    with (
        SocketIOCalculator(unixsocket=name, timeout=600) as engine,
        client(tmp_path / "POSCAR", "--unix", name) as driver,
    ):
        for atoms in (silicon(seed=3), sheared()):
            [expected] = sevennet.predict([atoms])
            np.testing.assert_allclose(engine.get_forces(atoms), expected.forces, atol=2e-4)
            np.testing.assert_allclose(engine.get_stress(atoms), expected.stress, atol=2e-5)
        with pytest.raises(OSError):
            engine.server.calculate(silicon()[:1])
        assert driver.wait(60) == 1
        assert "sent 1 atoms but the file has 8" in driver.stderr.read()


def test_file_without_a_cell_must_say_whether_it_is_periodic(sevennet, tmp_path, name, capsys):
    water = molecule("H2O")
    ase.io.write(tmp_path / "water.xyz", water, format="xyz")
    assert main(["ipi", str(tmp_path / "water.xyz"), "--unix", name]) == 1
    assert "--no-pbc" in capsys.readouterr().err

    water.set_cell([3, 3, 3])
    water.pbc = True
    with client(tmp_path / "water.xyz", "--unix", name, "--pbc") as driver:
        with SocketIOCalculator(unixsocket=name, timeout=600) as engine:
            assert engine.get_potential_energy(water) == pytest.approx(sevennet.predict([water])[0].energy, abs=1e-4)
        assert driver.wait(60) == 0


def test_two_kinds_of_socket_at_once_are_refused(capsys):
    assert main(["ipi", "POSCAR", "--unix", "name", "--port", "1"]) == 1
    assert "neither --host nor --port" in capsys.readouterr().err
