import json
import subprocess
import sys

import ase.io
import numpy as np
import pytest
from ase.build import bulk, molecule

from atomjit.cli.main import main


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
