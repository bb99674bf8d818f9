import json
import os
import subprocess
import sys
import warnings

import ase.db
import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, molecule

from atomjit.cli.main import main
from atomjit.files.reading import Entry


def test_json_lines_are_in_order_and_bad_structures_spare_the_rest(sevennet, tmp_path, capsys):
    good = [bulk("Si", a=5.2), molecule("H2O"), bulk("Cu")]
    ase.io.write(tmp_path / "a.extxyz", [good[0], bulk("Po", "sc", a=3.3), good[1]])
    (tmp_path / "b.cif").write_text("data_nothing\n")
    ase.io.write(tmp_path / "c.vasp", good[2])
    assert main(["predict", str(tmp_path), "--json"]) == 1
    out, errors = capsys.readouterr()
    lines = [json.loads(line) for line in out.splitlines()]
    assert [(line["formula"], line["frame"]) for line in lines] == [("Si2", 0), ("H2O", 2), ("Cu", 0)]
    for line, expected in zip(lines, sevennet.predict(good), strict=True):
        assert line["energy"] == pytest.approx(expected.energy, abs=1e-4)
        assert np.array(line["forces"]) == pytest.approx(expected.forces, abs=1e-4)
        assert line["stress"] == pytest.approx(expected.stress, abs=1e-5)
    assert "a.extxyz, frame 1: sevennet-0 was not trained on Po" in errors and "b.cif: there is no structure" in errors


def test_table_shows_a_compressed_cell_under_positive_pressure(sevennet, tmp_path, capsys):
    ase.io.write(tmp_path / "si.cif", bulk("Si", a=5.2))
    assert main(["predict", str(tmp_path / "si.cif")]) == 0
    formula, atoms, energy, _, _, pressure, _ = capsys.readouterr().out.splitlines()[1].split()
    assert (formula, atoms) == ("Si2", "2") and float(pressure) > 5
    assert float(energy) == pytest.approx(sevennet.predict([bulk("Si", a=5.2)])[0].energy, abs=1e-4)


def test_ambiguous_file_exits_with_its_cause_and_no_traceback(shared):
    command = [sys.executable, "-m", "atomjit", "predict", shared / "data/files/Li10GeP2S12-partial.cif"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert "partial occupancy" in done.stderr


def test_ignored_charge_is_in_every_json_line_but_does_not_flood(sevennet, tmp_path, capsys):
    ion = molecule("OH")
    ion.info["charge"] = -1
    ase.io.write(tmp_path / "ions.xyz", [molecule("H2O"), *[ion] * 50])
    assert main(["predict", str(tmp_path / "ions.xyz"), "--json"]) == 0
    out, errors = capsys.readouterr()
    assert [len(json.loads(line)["warnings"]) for line in out.splitlines()] == [0] + [1] * 50
    first, rest = errors.splitlines()
    assert first.startswith(f"atomjit: {tmp_path}/ions.xyz, frame 1: sevennet-0 ignores charge")
    assert rest.startswith("atomjit: 49 more") and "ions.xyz, frame 2;" in rest


@pytest.mark.parametrize(
    "command",
    [
        ["predict", "--json"],
        ["relax", "--steps", "0", "-o", "out.db"],
        ["relax", "--steps", "0", "-o", "out.cif"],
        ["phonons", "--steps", "0", "--supercell", "1", "1", "1"],
    ],
)
def test_close_atoms_are_named_by_each_command(sevennet, command, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Atoms("LiCl", [[0, 0, 0], [0.9, 0, 0]], cell=[3.5] * 3, pbc=True).write("close.xyz")
    assert main([command[0], "close.xyz", *command[1:]]) == 0
    out, errors = capsys.readouterr()
    pair = "Atoms 0 (Li) and 1 (Cl) are only 0.90 Å apart"
    [line] = [line for line in errors.splitlines() if pair in line]
    assert line.startswith("atomjit: close.xyz: ")
    if "--json" in command:
        assert pair in json.loads(out)["warnings"][0]
    if "out.db" in command:
        assert pair in ase.db.connect("out.db").get("warning").warning


@pytest.mark.parametrize("command", [["predict"], ["relax", "-o", "out.db"], ["relax", "-o", "out.cif"]])
def test_readers_warning_is_one_plain_line_that_names_the_input(sevennet, command, tmp_path, capsys, monkeypatch):
    def read(entry, original=Entry.read):
        warnings.warn(f"{entry.path}: This format is\n  doubtful.", stacklevel=1)
        return original(entry)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Entry, "read", read)
    ase.io.write("si.cif", bulk("Si"))
    for _ in range(2):  # the second resumes
        assert main([*command, "si.cif"]) == 0
        said = [line for line in capsys.readouterr().err.split("\n") if "format" in line]
        assert said == ["atomjit: si.cif: This format is doubtful."]


@pytest.mark.parametrize("command", [["predict", "si.cif"], ["models"], ["--help"]])
def test_closed_pipe_ends_a_command_quietly(sevennet, command, tmp_path):
    ase.io.write(tmp_path / "si.cif", bulk("Si"))
    reader, writer = os.pipe()
    os.close(reader)
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    with open(writer) as pipe:
        options = {"stdout": pipe, "stderr": subprocess.PIPE, "cwd": tmp_path, "env": buffered}
        done = subprocess.run([sys.executable, "-m", "atomjit", *command], **options)
    assert (done.returncode, done.stderr) == (141, b"")
