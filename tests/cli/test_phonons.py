import json
import subprocess
import sys
from pathlib import Path

import ase.io
import numpy as np
import phonopy
import pytest
import spglib
import yaml
from ase import Atoms
from ase.build import bulk, molecule

from atomjit.cli.main import main
from atomjit.workflows.phonons.spectrum import distinct_atoms, force_constants, set_up

pytestmark = pytest.mark.filterwarnings("ignore:Set OLD_ERROR_HANDLING")

BENCHMARK = Path(__file__).parents[2] / "benchmarks" / "phonons.py"
INPUTS = Path(__file__).parent / "inputs"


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


def frequencies(name, folder, *options):
    """As phonopy finds them from the written file, at wave vectors that do not depend on the choice of cell."""
    assert main(["phonons", str(INPUTS / name), "--output", str(folder), *options]) == 0
    phonon = phonopy.load(folder / "phonopy_params.yaml")
    return phonon.run_qpoints(np.array([[0, 0, 0], [0.1, 0.05, 0.02]]) @ phonon.primitive.cell.T).frequencies


def test_left_handed_cell_has_the_phonons_of_the_right_handed_one(sevennet, tmp_path):
    left, right = (frequencies(name, tmp_path, "--supercell", "2", "2", "2") for name in ("POSCAR_left", "POSCAR_Cu"))
    assert right[1].min() > 1 and left == pytest.approx(right, abs=0.01)


@pytest.mark.parametrize("repeats", [None, [1, 1, 1]])
def test_chiral_crystal_in_a_left_handed_cell_reaches_phonopy_unmirrored(repeats):
    def group(cell, fractions, numbers):
        return spglib.get_symmetry_dataset((cell, fractions, numbers), 1e-3).international

    atoms = ase.io.read(INPUTS / "POSCAR_helix")
    unit = set_up(atoms, repeats).unitcell
    atoms.cell[:] = atoms.cell[[1, 0, 2]]
    assert (
        group(*unit.totuple()) == group(atoms.cell, atoms.get_scaled_positions(), atoms.numbers) in ("P3_121", "P3_221")
    )


def test_element_whose_mass_phonopy_lacks_has_phonons(sevennet, tmp_path):
    assert frequencies("POSCAR_PuO", tmp_path, "--supercell", "2", "2", "2").max() > 5
    assert phonopy.load(tmp_path / "phonopy_params.yaml").primitive.masses == pytest.approx([244, 16], abs=0.1)


def test_sheet_has_phonons_in_its_plane(sevennet, tmp_path):
    at_gamma = frequencies("graphene.xyz", tmp_path, "--supercell", "3", "3", "1")[0]
    assert at_gamma[:3] == pytest.approx([0, 0, 0], abs=0.01) and 40 < at_gamma[-1] < 52  # the G mode is at 47 THz
    band = yaml.safe_load((tmp_path / "band.yaml").read_text())
    assert band["labels"] == [["Γ", "M"], ["M", "K"], ["K", "Γ"]]
    relaxed = ase.io.read(tmp_path / "relaxed.extxyz")
    assert relaxed.pbc.tolist() == [True, True, False] and relaxed.info["converged"]


def test_ignored_charge_and_a_narrow_supercell_are_told(sevennet, tmp_path, capsys):
    atoms = bulk("Si")
    atoms.info["charge"] = 1
    assert run(atoms, tmp_path, "--supercell", "1", "1", "1") == 0
    errors = capsys.readouterr().err
    assert "in.extxyz: sevennet-0 ignores charge" in errors and "in.extxyz: the supercell is 3.9 Å across" in errors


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
        (bulk("Cu"), ["--supercell", "1", "1", "1"], "larger --supercell"),
        (Atoms("Ar2", [[0, 0, 0], [6, 6, 6]], cell=[12] * 3, pbc=True), [], "No force acts"),
        (ase.io.read(INPUTS / "graphene.xyz"), ["--supercell", "2", "2", "2"], "--supercell 2 2 1"),
    ],
)
def test_unfit_input_is_refused(sevennet, atoms, options, cause, tmp_path, capsys):
    assert run(atoms, tmp_path, *options) == 1
    assert cause in capsys.readouterr().err
