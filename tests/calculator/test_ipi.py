import contextlib
import re
import subprocess
import sys
import uuid
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase.build import molecule
from ase.calculators.socketio import SocketIOCalculator
from ase.constraints import FixAtoms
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
