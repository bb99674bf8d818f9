import asyncio
import bz2
import gzip
import subprocess
import sys

import ase.io
import numpy as np
import psutil
import pytest
from ase.build import molecule
from serving import assert_same, silicon, wait_for, written

from atomjit.files.reading import read_structures
from atomjit.server.page.reader import Reader
from atomjit.support.errors import TooLargeError

# Quick to send, and longer to read than any test waits: gzip's members follow one another.
ENDLESS = gzip.compress(b"1\n\nH 0 0 0\n" * 100_000) * 500
LAST_FRAME = 49_999_999


def upload(server, name, content, **more):
    return server.http.post("/page/predict", params={"name": name, **more}, content=content)


def forker_of(server):
    [forker] = [each for each in psutil.Process(server.process.pid).children() if "forker" in each.cmdline()[-1]]
    return forker


@pytest.mark.parametrize(
    "name",
    [
        "Si.cif",
        "Si.cif.gz",
        "POSCAR.bz2",
        "XDATCAR",
        "XDATCAR.gz",
        "a.traj",
        "a.db",
        "a.json",
        "a.pdb",
        "a.xsf",
    ],
)
def test_upload_is_read_as_the_command_line_reads_it(server, tmp_path, name):
    silicon().write(tmp_path / name)
    [expected] = read_structures(tmp_path / name)
    reply = upload(server, name, (tmp_path / name).read_bytes()).json()
    assert "error" not in reply, reply
    assert (reply["positions"], reply["cell"]) == (expected.positions.tolist(), expected.cell.tolist())
    assert (reply["numbers"], reply["frames"]) == ([14] * 8, 1)


@pytest.mark.parametrize(
    ("name", "file_format"),
    [("Si.CIF", "cif"), ("copy.txt", "vasp"), ("", "vasp"), ("..", "vasp"), ("é\0\n" * 300 + ".xyz", "extxyz")],
    ids=["capitals", "general", "none", "dots", "long"],
)
def test_format_comes_from_the_name_or_else_the_content(server, sevennet, name, file_format):
    assert_same(upload(server, name, written(silicon(), file_format)).json(), sevennet.predict([silicon()])[0])


def test_each_frame_of_a_trajectory_can_be_asked_for(server):
    frames = [silicon(seed=seed) for seed in range(3)]
    content = bz2.compress(written(frames, "vasp-xdatcar").encode())
    for index, atoms in enumerate(frames):
        reply = upload(server, "XDATCAR.bz2", content, frame=index).json()
        assert (reply["frame"], reply["frames"], reply["more_frames"]) == (index, 3, False)
        np.testing.assert_allclose(reply["positions"], atoms.positions, atol=1e-6)
    for frame, cause in {"3": "Choose one from 0 to 2", "-1": "whole number", "1.5": "whole number"}.items():
        response = upload(server, "XDATCAR.bz2", content, frame=frame)
        assert (response.status_code, cause in response.json()["error"]) == (422, True)


def test_start_of_a_long_trajectory_does_not_wait_for_its_end(server):
    reply = upload(server, "long.xyz.gz", ENDLESS).json()
    assert (reply["formula"], reply["more_frames"]) == ("H", True)


def test_name_chooses_no_path_and_a_note_tells_what_was_ignored(server, tmp_path):
    ion = molecule("OH")
    ion.info["charge"] = -1
    [note] = upload(server, f"../../..{tmp_path}/ion.xyz", written(ion, "extxyz")).json()["notes"]
    assert not list(tmp_path.iterdir())
    assert "ignores charge" in note


@pytest.mark.parametrize(
    ("name", "content"), [("a.txt", "hello"), ("a.cif", "data_a\n'"), ("a.xyz.gz", "1"), ("a", "")]
)
def test_refusal_names_neither_a_flag_nor_the_servers_folder(server, name, content):
    response = upload(server, name, content)
    assert response.status_code == 422
    assert response.json()["error"].startswith(f"{name}: ")
    assert "--format" not in response.text and "atomjit-upload" not in response.text


def test_upload_is_held_to_the_atom_limit(guarded):
    response = upload(guarded, "big.xyz", written(silicon((13, 1, 1)), "extxyz"))
    assert (response.status_code, "--max-atoms" in response.text) == (413, True)


def test_upload_cannot_include_another_file(server, tmp_path):
    (tmp_path / "private").write_text("%block positions_abs\nang\nAu 1 2 3\n%endblock positions_abs\n")
    cell = "%block lattice_cart\nang\n9 0 0\n0 9 0\n0 0 9\n%endblock lattice_cart\n"
    content = f"{cell}%block species\nAu Au 79 9 8.0\n%endblock species\ninclude_file {tmp_path}/private\n"
    (tmp_path / "a.onetep-in").write_text(content)
    assert ase.io.read(tmp_path / "a.onetep-in", format="onetep-in").symbols == "Au"
    assert "must stand alone" in upload(server, "a.onetep-in", content).json()["error"]


def test_confined_process_keeps_to_its_folder_and_its_memory(tmp_path):
    (tmp_path / "alone").mkdir()
    (tmp_path / "private").touch()
    script = """
import os, pathlib, pickle, socket, sqlite3, subprocess, sys, pytest
from atomjit.server.page.confinement import confine
confine(pathlib.Path(sys.argv[1]), 60)
import colorsys
open("own", "w").close()
for act in [
    lambda: open("../private"),
    lambda: sqlite3.connect("../private"),
    lambda: subprocess.run(["true"]),
    lambda: os.system("true"),
    lambda: eval("1"),
    lambda: pickle.loads(pickle.dumps(len)),
    socket.socket,
]:
    with pytest.raises(PermissionError):
        act()
if sys.platform == "linux":
    with pytest.raises(MemoryError):
        bytes(2**31)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "alone"], check=True)
    assert (tmp_path / "alone/own").exists()


def test_slow_reading_is_ended():
    reading = Reader(seconds=1).read(ENDLESS, "a.xyz.gz", frame=LAST_FRAME, max_atoms=1, model="")
    with pytest.raises(TooLargeError, match="over 1 s"):
        asyncio.run(reading)


def test_reading_ends_with_its_client_and_a_dead_reader_is_replaced(server):
    water = written(molecule("H2O"), "xyz")
    assert upload(server, "a.xyz", water).status_code == 200
    forker = forker_of(server)
    with server.open(ENDLESS, f"/page/predict?name=a.xyz.gz&frame={LAST_FRAME}"):
        wait_for(forker.children)
    wait_for(lambda: not forker.children(), 20)
    assert upload(server, "a.xyz", water).status_code == 200
    assert forker_of(server) == forker
    forker.kill()
    wait_for(lambda: forker.status() == psutil.STATUS_ZOMBIE)
    assert upload(server, "a.xyz", water).status_code == 200
