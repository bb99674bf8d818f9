import json
import subprocess
import sys
from pathlib import Path

import ase.io
import numpy as np
import phonopy
import pytest
import yaml
from ase import Atoms
from ase.build import bulk, molecule

from atomjit.cli.main import main
from atomjit.workflows.phonons.spectrum import distinct_atoms, force_constants, set_up

pytestmark = pytest.mark.filterwarnings("ignore:Set OLD_ERROR_HANDLING")

BENCHMARK = Path(__file__).parents[2] / "benchmarks" / "phonons.py"


def run(atoms, folder, *options):
    ase.io.write(folder / "in.extxyz", atoms)
    return main(["phonons", str(folder / "in.extxyz"), "--output", str(folder / "out"), *options])


def test_silicon_matches_finite_displacements_with_the_authors_calculator(sevennet, tmp_path):
    """In a process of its own, because importing sevenn changes global state."""
    subprocess.run([sys.executable, BENCHMARK, "--output", tmp_path], check=True)
    assert json.loads((tmp_path / "sevennet-0" / "comparison.json").read_text())["largest difference (THz)"] < 0.05


def test_noisy_strained_crystal_is_relaxed_and_every_file_written(sevennet, tmp_path, capsys):
    atoms = bulk("Si", a=5.3, cubic=True)
    atoms.rattle(5e-4)
    assert run(atoms, tmp_path, "--supercell", "2", "2", "2") == 0
    printed = capsys.readouterr().out
    assert "Fd-3m" in printed and "1 distinct atom(s) in a supercell of 64" in printed and "No imaginary" in printed
    assert phonopy.load(tmp_path / "out" / "phonopy_params.yaml").force_constants.shape == (2, 64, 3, 3)
    assert np.abs(ase.io.read(tmp_path / "out" / "relaxed.extxyz").get_stress()).max() < 1e-4
    hottest = yaml.safe_load((tmp_path / "out" / "thermal_properties.yaml").read_text())["thermal_properties"][-1]
    assert 0.97 < hottest["heat_capacity"] / (2 * 3 * 8.3145) < 1  # Dulong and Petit
    assert (tmp_path / "out" / "phonons.png").read_bytes().startswith(b"\x89PNG")


def test_unstable_crystal_is_said_to_be(sevennet, tmp_path, capsys):
    assert run(bulk("Cu", "sc", a=2.4), tmp_path, "--supercell", "2", "2", "2") == 0
    assert "dynamically unstable" in capsys.readouterr().out


def test_force_constants_from_distinct_atoms_are_the_whole_hessians(sevennet):
    atoms = bulk("ZnO", "wurtzite", a=3.3, c=5.3, u=0.38)
    atoms.rotate(40, (1, 2, 3), rotate_cell=True)
    phonon = set_up(atoms, [1, 1, 2])
    cell = phonon.supercell
    whole = sevennet.hessian(Atoms(cell.numbers, cell.positions, cell=cell.cell, pbc=True)).reshape(8, 3, 8, 3)
    assert len(distinct_atoms(phonon)) == 2
    expected = whole[phonon.primitive.p2s_map].transpose(0, 2, 1, 3)
    assert force_constants(phonon, sevennet) == pytest.approx(expected, abs=1e-3)


def test_default_supercell_is_conventional_and_masses_are_kept():
    atoms = bulk("Si")
    atoms.set_masses([30, 30])
    phonon = set_up(atoms, None)
    assert phonon.supercell.cell == pytest.approx(3 * 5.43 * np.eye(3))
    assert phonon.primitive.masses.tolist() == [30, 30]


@pytest.mark.parametrize(
    ("atoms", "options", "cause"),
    [
        (molecule("H2O"), [], "need a crystal"),
        ([bulk("Si"), bulk("Ge")], [], "more than one"),
        (bulk("Si", a=5.0), ["--steps", "1"], "did not relax"),
    ],
)
def test_unfit_input_is_refused(sevennet, atoms, options, cause, tmp_path, capsys):
    assert run(atoms, tmp_path, *options) == 1
    assert cause in capsys.readouterr().err
