"""The optimisers against ASE's, step for step. Both sides use ASE's EMT, so only the optimisers can differ."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy.linalg
import spglib
from ase import Atoms
from ase.build import bulk, fcc111
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms, FixCartesian, FixedLine, FixedPlane, FixScaled, FixSymmetry
from ase.filters import FrechetCellFilter
from ase.optimize import FIRE, LBFGS
from ase.units import GPa
from hypothesis import given
from hypothesis import strategies as st

from atomjit.structures.graph import find_neighbours
from atomjit.structures.lattice import lattice_of
from atomjit.structures.needs import Needs
from atomjit.workflows.relaxation.batch import Batch, prepare
from atomjit.workflows.relaxation.cell_filter import LARGEST_LOG_STRAIN, exponential
from atomjit.workflows.relaxation.settings import Settings
from atomjit.workflows.relaxation.symmetry import symmetrize

pytestmark = pytest.mark.filterwarnings("ignore:logm result", "ignore:Set OLD_ERROR_HANDLING")


class EmtEngine:
    batch_atoms, batch_structures, skin = 100, 2, 0.6
    program, needs = SimpleNamespace(name="EMT"), Needs()

    def graph(self, atoms, skin):
        return find_neighbours(atoms, lattice_of(atoms.cell.array, atoms.pbc, len(atoms)), 5.0, skin)

    def pack(self, graphs):
        return graphs

    def run(self, graphs, positions, cells):
        bounds, batch = np.cumsum([len(graph.numbers) for graph in graphs])[:-1], []
        for graph, own, cell in zip(graphs, np.split(positions, bounds), cells, strict=True):
            assert graph.covers(own, cell)
            batch.append(Atoms(graph.numbers, own, cell=cell, pbc=graph.pbc, calculator=EMT()))
        return SimpleNamespace(
            energy=np.array([atoms.get_potential_energy() for atoms in batch]),
            energies=None,
            forces=np.concatenate([atoms.get_forces() for atoms in batch]),
            virial=np.array([atoms.get_stress(voigt=False) * atoms.get_volume() for atoms in batch]),
            errors={},
            warnings={},
        )


def relax_with_emt(structures, **options):
    engine, settings = EmtEngine(), Settings(**options)
    batch, finished = Batch(engine, settings), {}
    for index, atoms in enumerate(structures):
        job = prepare(index, atoms, engine, settings)
        while not batch.has_room_for(job):
            finished.update(batch.advance())
        batch.add(job)
    while batch.jobs:
        finished.update(batch.advance())
    return [finished[index] for index in range(len(structures))]


def disturbed(atoms, seed):
    strain = np.random.default_rng(seed).normal(scale=0.02, size=(3, 3))
    atoms.set_cell(atoms.cell @ (np.eye(3) + strain), scale_atoms=True)
    atoms.rattle(0.05, seed=seed)
    return atoms


def assert_as_ase(outcome, given, optimizer=FIRE, fmax=0.05, steps=500, fixed_cell=False, pressure=0.0):
    atoms = given.copy()
    atoms.calc = EMT()
    theirs = optimizer(atoms if fixed_cell else FrechetCellFilter(atoms, scalar_pressure=pressure * GPa), logfile=None)
    assert outcome.converged == theirs.run(fmax=fmax, steps=steps)
    assert outcome.steps == theirs.nsteps > 1
    assert outcome.atoms.positions == pytest.approx(atoms.positions, abs=1e-7)
    assert outcome.atoms.cell.array == pytest.approx(atoms.cell.array, abs=1e-7)


@pytest.mark.parametrize("options", [{}, {"fixed_cell": True}, {"pressure": 10.0, "steps": 12}], ids=str)
@pytest.mark.parametrize("optimizer", [FIRE, LBFGS])
def test_each_structure_takes_ases_steps_whenever_it_joins(optimizer, options):
    crystals = [bulk("Cu", cubic=True), bulk("NiAl", "cesiumchloride", 3.0), bulk("Au") * (3, 1, 1)]
    crystals = [disturbed(atoms, seed) for seed, atoms in enumerate(crystals)]
    crystals[2].set_cell(crystals[2].cell[[1, 0, 2]])  # left-handed
    outcomes = relax_with_emt(crystals, optimizer=optimizer.__name__.lower(), **options)
    for outcome, atoms in zip(outcomes, crystals, strict=True):
        assert_as_ase(outcome, atoms, optimizer, **options)


@pytest.mark.parametrize(
    ("constraints", "fixed_cell"),
    [
        ([FixAtoms([0, 2])], False),
        ([FixAtoms([0]), FixCartesian(1, [True, False, True])], True),
        ([FixedLine(0, [1, 1, 0]), FixedPlane(1, [0, 1, 1])], True),
    ],
)
def test_constraints_act_as_in_ase(constraints, fixed_cell):
    free, held = disturbed(bulk("Al", cubic=True), 0), disturbed(bulk("Cu", cubic=True), 1)
    held.constraints = constraints
    for outcome, atoms in zip(relax_with_emt([free, held], fixed_cell=fixed_cell), [free, held], strict=True):
        assert_as_ase(outcome, atoms, fixed_cell=fixed_cell)


def test_selective_dynamics_holds_a_fractional_coordinate_in_a_changing_skew_cell():
    atoms = disturbed(bulk("Cu") * (3, 1, 1), 0)
    atoms.constraints = [FixAtoms([0]), FixScaled(1, [True, False, False])]
    [outcome] = relax_with_emt([atoms], fmax=0.01, optimizer="lbfgs")
    moved = outcome.atoms.get_scaled_positions(wrap=False) - atoms.get_scaled_positions(wrap=False)
    assert np.abs([*moved[0], moved[1, 0]]).max() < 1e-12 and np.abs(moved[1, 1:]).min() > 1e-3
    along_free_axes = outcome.atoms.cell[1:] @ outcome.atoms.get_forces(apply_constraint=False)[1]
    assert outcome.converged and np.abs(along_free_axes).max() < 0.03


def test_neighbours_are_found_again_as_atoms_travel_and_the_cell_shrinks():
    """The engine above checks each list before using it."""
    loose, displaced = bulk("Cu", a=4.3), bulk("Al", cubic=True)
    displaced.positions[0] += [0.7, 0.2, 0]
    shrunk, returned = relax_with_emt([loose, displaced], optimizer="lbfgs")
    assert shrunk.atoms.get_volume() < 0.6 * loose.get_volume()
    assert np.linalg.norm(returned.atoms.positions[0] - displaced.positions[0]) > 0.4


def test_slab_relaxes_in_its_plane_only():
    slab = fcc111("Cu", (1, 1, 3), a=3.75, vacuum=6.0)
    [outcome] = relax_with_emt([slab], fmax=0.005, optimizer="lbfgs")
    assert outcome.converged and outcome.atoms.cell[2] == pytest.approx(slab.cell[2], abs=1e-12)
    assert outcome.atoms.cell.lengths()[0] < slab.cell.lengths()[0] - 0.05


def test_kept_symmetry_takes_the_steps_of_ases_constraint():
    atoms = bulk("CuAu", "wurtzite", a=3.6, c=5.4, u=0.35)
    atoms.rotate(25, (1, 2, 3), rotate_cell=True)
    [outcome] = relax_with_emt([atoms], keep_symmetry=True, steps=15)
    atoms.constraints = [FixSymmetry(atoms)]
    assert_as_ase(outcome, atoms, steps=15)


def test_kept_symmetry_holds_a_crystal_on_its_saddle_point():
    bcc = bulk("Cu", "bcc", a=2.9, cubic=True)
    bcc.set_cell(bcc.cell * [1, 1, 1.001], scale_atoms=True)
    kept, free = (relax_with_emt([bcc], keep_symmetry=keep, fmax=1e-4, optimizer="lbfgs")[0] for keep in (True, False))
    assert kept.converged and np.ptp(kept.atoms.cell.lengths()) < 1e-10
    assert np.ptp(free.atoms.cell.lengths()) > 0.02


@given(st.integers(0, 10_000), st.sampled_from([("ZnO", "wurtzite", 186), ("Si", "diamond", 227)]))
def test_noisy_crystal_is_moved_onto_its_group_and_no_further(seed, kind):
    formula, lattice, number = kind
    atoms = bulk(formula, lattice, a=4.0) * 2
    random = np.random.default_rng(seed)
    atoms.rotate(random.uniform(0, 360), random.normal(size=3), rotate_cell=True)
    atoms.positions += random.normal(size=3) + random.uniform(-1e-3, 1e-3, (len(atoms), 3))
    atoms.cell += random.uniform(-1e-3, 1e-3, (3, 3))
    before = atoms.positions.copy()
    symmetrize(atoms, 0.02)
    assert np.abs(atoms.positions - before).max() < 0.01
    assert spglib.get_symmetry_dataset((atoms.cell, atoms.get_scaled_positions(), atoms.numbers), 1e-8).number == number


@given(st.integers(0, 10_000), st.floats(0, LARGEST_LOG_STRAIN))
def test_exponential_is_scipys(seed, norm):
    matrix = np.random.default_rng(seed).normal(size=(3, 3))
    matrix *= norm / np.linalg.norm(matrix)
    assert exponential(matrix[None])[0] == pytest.approx(scipy.linalg.expm(matrix), abs=1e-11)
