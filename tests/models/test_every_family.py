"""Each family, from installing its packages to serving and relaxing with its export. One physics suite holds all."""

import shutil

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import molecule
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress
from ase.stress import voigt_6_to_full_3x3_stress
from scipy.spatial.transform import Rotation
from serving import assert_same, fields, serving, unavailable
from subjects import SUBJECTS, authors_side, cells, differences, results, side

from atomjit import JaxCalculator, load, relax
from atomjit.models.catalogue import CATALOGUE
from atomjit.support.errors import StructureError

pytestmark = pytest.mark.slow

# The e3nn convolutions are held to more, in calculator/test_pitfalls.py and test_families.py. ANI-2x is a download.
NAMES = [name for name in SUBJECTS if name not in ("ani-2x", "mace", "nequip", "nequix", "sevennet")]
LEARN_ROTATIONS = {"orb", "pet"}
READ_THE_WHOLE_STRUCTURE = {"orb", "uma"}  # a mean over the atoms; experts chosen by composition
# Force errors in eV/Å. In a release of matgl that misreads TensorNet's weights, its error is ten times as large.
AGAINST_DFT = {"tensornet-matpes-pbe": 0.15, "chgnet-0.3.0": 0.1}


@pytest.fixture(scope="module", params=NAMES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def converted(name, shared, tmp_path_factory):
    """The export, and the results of the authors' calculator."""
    if not shutil.which(SUBJECTS[name].python):
        unavailable(f"a newer Python in {SUBJECTS[name].python}")
    with authors_side(name, tmp_path_factory.mktemp(name), small=True) as (theirs, export):
        return export, theirs("results", [*cells(organic=True), crystal()])


@pytest.fixture(scope="module")
def potential(converted):
    return load(converted[0])


def crystal():
    sites = [(0, 0, 0), (0.5, 0.5, 0), (0.5, 0, 0.5), (0, 0.5, 0.5)]
    cell = [[3.1, 0.2, 0], [0, 3.3, -0.3], [0.1, 0, 3.6]]
    atoms = Atoms("CNOS", scaled_positions=sites, cell=cell, pbc=True)
    atoms.rattle(0.15, seed=2)
    return atoms


def values(result):
    return result.energy / len(result.forces), result.forces, result.stress


def assert_close(found, expected):
    np.testing.assert_array_less(differences(found, expected), [2e-5, 2e-4, 2e-5])


def test_it_matches_its_authors_calculator(potential, converted):
    _, theirs = converted
    assert max(np.abs(forces).max() for _, forces, _ in theirs) > 0.05, "such small forces would hide any mistake"
    for result, expected in zip(potential.predict([*cells(organic=True), crystal()]), theirs, strict=True):
        assert_close(values(result), expected)


def test_forces_and_stress_are_the_energys_derivatives(converted):
    atoms = crystal()
    atoms.calc = JaxCalculator(converted[0], dtype="float64")
    np.testing.assert_allclose(atoms.get_forces(), calculate_numerical_forces(atoms, 1e-5), rtol=1e-7, atol=1e-6)
    np.testing.assert_allclose(atoms.get_stress(), calculate_numerical_stress(atoms, 1e-6), rtol=1e-7, atol=1e-7)


def test_another_description_of_a_crystal_gives_the_same_results(potential, name):
    plain, moved, skewed, turned = (crystal() for _ in range(4))
    moved.positions += np.array([[3, -7, 2], [0, 0, 50], [-4, 0, 0], [0, 0, 0]]) @ moved.cell + 0.3
    skewed.cell = np.array([[7, 1, 0], [1, 0, 0], [-4, 9, 1]]) @ plain.cell  # and left-handed
    turn = Rotation.from_rotvec([0.3, -1.1, 0.7]).as_matrix()
    turned.set_cell(plain.cell @ turn, scale_atoms=True)
    found = potential.predict([plain, moved, skewed, plain[::-1], plain.repeat((2, 1, 1)), turned])
    energy, forces, stress = values(found[0])
    for result, expected in zip(found[1:5], [forces, forces, forces[::-1], np.tile(forces, (2, 1))], strict=True):
        assert_close(values(result), (energy, expected, stress))
    if name not in LEARN_ROTATIONS:
        stress = (turn.T @ voigt_6_to_full_3x3_stress(stress) @ turn).flat[[0, 4, 8, 5, 2, 1]]
        assert_close(values(found[5]), (energy, forces @ turn, stress))


def test_vacuum_and_distant_atoms_change_nothing(potential, name):
    slab, boxed, water = crystal(), crystal(), molecule("H2O")
    lone = Atoms("C", [[1000, 0, 0]], cell=[20] * 3, pbc=True)  # UMA takes a lone atom only in a periodic cell
    slab.pbc[2], slab.cell[2], boxed.cell[2] = False, 0, [0, 0, 40]
    slab, boxed, water, lone, both = potential.predict([slab, boxed, water, lone, water + lone])
    assert slab.energy == pytest.approx(boxed.energy, abs=8e-5)
    np.testing.assert_allclose(slab.forces, boxed.forces, rtol=2e-5, atol=2e-4)
    assert np.isfinite(lone.energy) and not lone.forces.any() and not both.forces[3].any()
    if name not in READ_THE_WHOLE_STRUCTURE:
        assert both.energy == pytest.approx(water.energy + lone.energy, abs=8e-5)
        np.testing.assert_allclose(both.forces[:3], water.forces, rtol=2e-5, atol=2e-4)


def test_a_calculator_that_keeps_its_neighbours_agrees_with_a_batch(potential):
    atoms, calculator, frames, found = crystal(), JaxCalculator(potential), [], []
    for seed in range(6):
        atoms.rattle(0.04, seed=seed)
        atoms.numbers[0] = 6 if seed < 4 else 1
        frames.append(atoms.copy())
        found.append(results(calculator, atoms))
    for result, expected in zip(potential.predict(frames), found, strict=True):
        assert_close(values(result), expected)


def test_an_unknown_element_is_refused(potential):
    with pytest.raises(StructureError, match="not trained on Og"):
        potential.predict([Atoms("Og")])


def test_it_relaxes(potential):
    (start,), (outcome,) = potential.predict([crystal()]), relax([crystal()], potential, fmax=1e-3, steps=15)
    (end,) = potential.predict([outcome.atoms])
    assert end.energy < start.energy - 1e-3
    assert outcome.atoms.get_potential_energy() == pytest.approx(end.energy, abs=8e-5)


def test_it_is_served(potential, converted):
    with serving("--model", converted[0]) as server:
        assert_same(server.post(fields(crystal())).json(), *potential.predict([crystal()]))


@pytest.mark.parametrize("model", AGAINST_DFT)
def test_trained_weights_reproduce_dft(model, shared):
    with side() as call:
        call("packages", CATALOGUE[model].family.name)
    potential = load(model)
    frames = ase.io.read(shared / "data" / "dft" / "mptrj.extxyz.gz", ":20")
    errors = [r.forces - atoms.get_forces() for r, atoms in zip(potential.predict(frames), frames, strict=True)]
    assert np.abs(np.concatenate(errors)).mean() < AGAINST_DFT[model]
