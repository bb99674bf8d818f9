"""Each interface, with an export and without torch. `make test-lowest` runs this at the oldest dependencies."""

import json
import socket
from pathlib import Path

import ase.db
import ase.io
import numpy as np
import pytest
from serving import serving

import atomjit
from atomjit.cli.main import main

MODEL = Path(__file__).parent / "fixtures" / "format-1.atomjit"


@pytest.fixture
def labelled():
    return ase.io.read(MODEL.with_suffix(".extxyz"))


@pytest.mark.parametrize("options", [{"kernel": "fused"}, {"kernel": "xla", "dtype": "float64"}], ids=str)
def test_the_calculator_gives_pytorchs_forces(labelled, options):
    forces = atomjit.JaxCalculator(MODEL, **options).get_forces(labelled)
    np.testing.assert_allclose(forces, labelled.get_forces(), atol=1e-6)


def test_the_commands_read_a_cif_and_write_a_database(labelled, tmp_path, capsys):
    labelled.write(tmp_path / "in.cif")
    arguments = [str(tmp_path / "in.cif"), "--model", str(MODEL)]
    assert main(["predict", *arguments, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["energy"] == pytest.approx(labelled.get_potential_energy(), abs=1e-5)
    settings = ["--steps", "3", "--fmax", "1e-9", "--keep-symmetry", "--output", str(tmp_path / "out.db")]
    assert main(["relax", *arguments, *settings]) == 0
    assert ase.db.connect(tmp_path / "out.db").get(steps=3).energy < labelled.get_potential_energy()


def test_the_server_answers_its_client_and_closes_a_stalled_connection(labelled):
    with serving("--model", MODEL, "--header-timeout=1") as server:
        forces = atomjit.RemoteCalculator(server.url).get_forces(labelled)
        assert [server.http.get(path).status_code for path in ("/", "/docs", "/openapi.json")] == [200] * 3
        with socket.create_connection(("127.0.0.1", server.port), timeout=60) as stalled:
            stalled.sendall(b"POST /predict HTTP/1.1\r\nHo")
            assert b" 200 " not in stalled.makefile("rb").read()
    np.testing.assert_allclose(forces, labelled.get_forces(), atol=1e-6)
