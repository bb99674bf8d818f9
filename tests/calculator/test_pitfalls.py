"""Faults that users of other calculators have reported, each over both model families."""

import copy
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import ase.db
import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, fcc111, molecule
from ase.calculators.calculator import PropertyNotImplementedError
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress
from ase.filters import FrechetCellFilter
from ase.optimize import LBFGS

from atomjit import JaxCalculator
from atomjit.potential import memory
from atomjit.support.errors import StructureError, TooLargeError


def sheared():
    atoms = bulk("SiC", "zincblende", a=4.2).repeat((2, 1, 1))
    atoms.set_cell(atoms.cell @ np.array([[1, 0.04, 0.02], [0, 0.98, -0.06], [0, 0, 1]]), scale_atoms=True)
    atoms.rattle(0.05)
    return atoms


def results(potential, atoms):
    atoms = atoms.copy()
    atoms.calc = JaxCalculator(potential)
    atoms.get_forces()
    return atoms.calc.results


def assert_same(found, expected, names=("energy", "forces")):
    for name in names:
        np.testing.assert_allclose(found[name], expected[name], rtol=0, atol=2e-5)


def test_float64_forces_and_stress_match_finite_differences(potential64):
    atoms = sheared()
    atoms.calc = JaxCalculator(potential64)
    np.testing.assert_allclose(atoms.get_forces(), calculate_numerical_forces(atoms, 1e-5), rtol=0, atol=1e-7)
    np.testing.assert_allclose(atoms.get_stress(), calculate_numerical_stress(atoms, 1e-6), rtol=0, atol=1e-8)
    assert (atoms.get_stress()[:3] < 0).all(), "compression is negative"


def test_the_fused_kernels_forces_are_the_gradient_of_its_own_energy(potential):
    atoms = sheared()
    atoms.calc = JaxCalculator(potential, kernel="fused")
    np.testing.assert_allclose(atoms.get_forces(), calculate_numerical_forces(atoms, 4e-3), rtol=0, atol=2e-3)


def test_left_handed_and_skewed_cells_give_the_same_results(potential):
    for combination in [[0, 1, 0], [1, 0, 0], [0, 0, 1]], [[1, 0, 0], [70, 1, 0], [-40, 90, 1]]:
        other = sheared()
        other.cell = np.array(combination) @ other.cell
        assert_same(results(potential, other), results(potential, sheared()), ("energy", "forces", "stress"))


@pytest.mark.parametrize("pbc", [(True, True, False), (False, True, False)], ids=["slab", "wire"])
def test_open_axes_need_no_vectors(potential, pbc):
    atoms = fcc111("Cu", (1, 2, 3), vacuum=1, orthogonal=True)
    atoms.rattle(0.05)
    atoms.pbc = pbc
    vacuum, bare = atoms.copy(), atoms.copy()
    vacuum.cell, vacuum.pbc = np.where(atoms.pbc[:, None], atoms.cell, 40 * np.eye(3)), True
    bare.cell[~atoms.pbc] = 0
    for one in atoms, bare:
        assert_same(results(potential, one), results(potential, vacuum))
    assert "stress" in results(potential, atoms) and "stress" not in results(potential, bare)


def test_a_molecules_cell_changes_only_whether_there_is_a_stress(potential):
    bare, boxed = molecule("H2O"), molecule("H2O", cell=[2, 2, 2])
    assert_same(results(potential, boxed), results(potential, bare))
    assert results(potential, boxed)["stress"].shape == (6,)
    with pytest.raises(PropertyNotImplementedError, match="three cell vectors"):
        JaxCalculator(potential).get_stress(bare)


def test_distance_from_the_origin_and_wrapping_change_nothing(potential):
    far, unwrapped = molecule("CH3OH"), sheared()
    far.translate([5000, -5000, 5000])
    unwrapped.positions += np.array([[3, -7, 2], [0, 0, 50], [-4, 0, 0], [0, 0, 0]]) @ unwrapped.cell
    assert_same(results(potential, far), results(potential, molecule("CH3OH")))
    assert_same(results(potential, unwrapped), results(potential, sheared()), ("energy", "forces", "stress"))


def test_isolated_atoms_have_their_own_energies_and_no_force(potential):
    both = results(potential, Atoms("HAu", [[0, 0, 0], [potential.cutoff + 0.01, 0, 0]]))
    alone = [results(potential, Atoms(symbol))["energy"] for symbol in ("H", "Au")]
    np.testing.assert_allclose(both["energies"], alone, rtol=0, atol=1e-5, equal_nan=False)
    assert not both["forces"].any()


@pytest.mark.filterwarnings("ignore:logm result")  # from ASE's cell filter
def test_a_tight_relaxation_converges_in_float32(potential):
    atoms = bulk("Si", a=5.5, cubic=True).repeat(2)
    atoms.rattle(0.03)
    atoms.calc = JaxCalculator(potential)
    assert LBFGS(FrechetCellFilter(atoms), logfile=None).run(fmax=1e-3, steps=200)


def test_float64_lives_beside_float32(potential, potential64):
    nudged = sheared()
    nudged.positions[0, 0] += 1e-8
    first, single, second = results(potential64, sheared()), results(potential, sheared()), results(potential64, nudged)
    assert (first["energy"] - second["energy"]) / 1e-8 == pytest.approx(first["forces"][0, 0], abs=1e-5)
    assert 0 < np.abs(single["forces"] - first["forces"]).max() < 2e-4
    assert JaxCalculator(potential, dtype="float64").potential is potential64


def test_a_reused_calculator_keeps_nothing_stale(potential):
    atoms, calculator = sheared(), JaxCalculator(potential)
    changes = [
        lambda: None,
        lambda: atoms.numbers.__setitem__(0, 32),
        lambda: atoms.rattle(0.03, seed=1),
        lambda: atoms.positions.__setitem__(1, atoms.positions[1] + atoms.cell[0]),
        lambda: atoms.set_cell(atoms.cell * 0.98),
        lambda: atoms.set_cell(atoms.cell * 0.85, scale_atoms=True),
        lambda: atoms.set_pbc([True, False, True]),
        atoms.pop,
    ]
    for change in changes:
        change()
        (expected,) = potential.predict([atoms])
        assert calculator.get_potential_energy(atoms) == pytest.approx(expected.energy, abs=5e-5)
        np.testing.assert_allclose(calculator.get_forces(atoms), expected.forces, rtol=1e-5, atol=1e-4)


def test_copies_trajectories_and_databases_work(potential, tmp_path):
    atoms = sheared()
    atoms.calc = JaxCalculator(potential)
    energy, forces = atoms.get_potential_energy(force_consistent=True), atoms.get_forces()
    kept = atoms.calc.results["forces"]
    assert type(energy) is float and type(kept) is np.ndarray and kept.dtype == np.float64
    assert atoms.get_potential_energies().sum() == pytest.approx(energy, abs=1e-12)
    ase.io.write(tmp_path / "a.traj", atoms)
    ase.db.connect(tmp_path / "a.db").write(atoms)
    for name in "a.traj", "a.db":
        np.testing.assert_array_equal(ase.io.read(tmp_path / name).get_forces(), forces)
    twins = [copy.deepcopy(atoms), pickle.loads(pickle.dumps(atoms)), atoms]
    for twin in twins:
        twin.rattle(0.02)
    assert len({twin.get_potential_energy() for twin in twins} | {energy}) == 2
    np.testing.assert_array_equal(kept, forces)


def test_threads_sharing_a_model_get_what_they_would_alone(potential):
    structures = [sheared() for _ in range(24)]
    for seed, atoms in enumerate(structures):
        atoms.rattle(0.05, seed=seed)
    alone = [results(potential, atoms) for atoms in structures]
    with ThreadPoolExecutor(6) as pool:
        for found, expected in zip(pool.map(lambda a: results(potential, a), structures), alone, strict=True):
            np.testing.assert_array_equal(found["forces"], expected["forces"])


def test_systems_far_apart_or_in_one_batch_do_not_affect_each_other(potential):
    water, ammonia = molecule("H2O"), molecule("NH3")
    ammonia.translate([1e6, 2e5, 0])
    parts = [results(potential, atoms) for atoms in (water, ammonia, sheared())]
    joined = {name: np.concatenate([parts[0][name], parts[1][name]]) for name in ("energies", "forces")}
    assert_same(results(potential, water + ammonia), joined, joined)
    for found, expected in zip(potential.predict([water, ammonia, sheared()]), parts, strict=True):
        assert_same(vars(found), expected, expected.keys() - {"free_energy"})


def test_a_misspelt_option_is_an_error(potential):
    with pytest.raises(TypeError, match="dtpye"):
        JaxCalculator(potential, dtpye="float64")
    with pytest.raises(ValueError, match="kernel must be one of"):
        JaxCalculator(potential, kernel="fast")


def test_a_structure_too_large_for_memory_is_refused_before_any_search(potential, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 2**30)
    monkeypatch.setattr("atomjit.structures.search.NeighborList.compute", lambda *_, **__: pytest.fail("it searched"))
    with pytest.raises(TooLargeError, match=r"216,000 atoms.*GiB"):
        results(potential, bulk("Si", cubic=True).repeat(30))
    monkeypatch.undo()
    assert results(potential, bulk("Si"))["energy"] < 0


PAIR = [[0, 0, 0], [1.4, 1.4, 1.4]]


@pytest.mark.parametrize(
    ("atoms", "words"),
    [
        (Atoms("SiPo", PAIR), r"not trained on Po \(atom 1\). Its elements are H to Bi and Ac to Pu"),
        (Atoms([0, 14], PAIR), r"X \(atom 0\)"),
        (Atoms(), "no atoms"),
        (Atoms("SiO", [[0, 0, 0], [1, np.nan, 0]]), r"position of atom 1 \(O\)"),
        (Atoms("SiO", [[np.inf, 0, 0], [1, 0, 0]]), r"position of atom 0 \(Si\)"),
        (Atoms("Si2", PAIR, cell=np.diag([4, 4, np.nan]), pbc=True), "cell is"),
        (Atoms("Si2", PAIR, pbc=True), "no vector along a"),
        (Atoms("Si2", PAIR, cell=[[4, 0, 0], [0, 4, 0], [4, 4, 0]], pbc=True), "cell .* degenerate"),
        (Atoms("Si2", PAIR, cell=[[4, 0, 0], [0, 4, 0], [4, 4, 1e-6]], pbc=True), "cell .* degenerate"),
        (Atoms("Si2", PAIR, cell=[[4, 0, 0], [4, 0.01, 0], [0, 0, 0]], pbc=[1, 1, 0]), "cell .* degenerate"),
        (Atoms("Si2", PAIR, cell=[0.01] * 3, pbc=True), "cell .* too small"),
        (Atoms("Si2", PAIR, cell=[1e-9, 4, 4], pbc=True), "cell .* too small"),
        (Atoms("SiOH", [*PAIR, PAIR[0]]), r"Atoms 0 \(Si\) and 2 \(H\) overlap"),
        (Atoms("SiO", [[0, 0, 0], [3.99, 0, 0]], cell=[4] * 3, pbc=True), r"Atoms 0 \(Si\) and 1 \(O\) overlap"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_structure_is_refused_by_name(potential, atoms, words):
    with pytest.raises(StructureError, match=words):
        results(potential, atoms)
    with pytest.raises(StructureError, match=f"Structure 1: .*{words}"):
        potential.predict([bulk("Si"), atoms])


def test_faults_that_arise_between_neighbour_searches_are_refused(potential):
    atoms = Atoms("H2", [[0, 0, 0], [0.3, 0, 0]], calculator=JaxCalculator(potential))
    for x, words in (0.05, "Atoms 0 .* overlap"), (np.nan, "position of atom 1"):
        atoms.positions[1, 0] = 0.3
        atoms.get_forces()
        atoms.positions[1, 0] = x
        for _ in range(2):  # the second call must not return the last good result
            with pytest.raises(StructureError, match=words):
                atoms.get_forces()


@pytest.mark.parametrize(
    "stated", [{"info": {"charge": -1}}, {"info": {"spin": 2}}, {"magmoms": [1, 0]}, {"charges": [1, 0]}], ids=str
)
def test_a_stated_charge_or_spin_gets_one_warning(potential, stated):
    atoms = Atoms("OH", [[0, 0, 0], [1, 0, 0]], calculator=JaxCalculator(potential), **stated)
    with pytest.warns(UserWarning, match="ignores charge and spin") as caught:
        for _ in range(3):
            atoms.rattle()
            atoms.get_forces()
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        results(potential, Atoms("NaCl", PAIR, charges=[1, -1], info={"charge": 0, "multiplicity": 1}))
