"""The native ends of a step against ASE's neighbour list and plain sums over its pairs."""

import jax
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, molecule
from ase.neighborlist import neighbor_list

from atomjit.kernels.cpu.edges import EdgeKernels
from atomjit.structures.graph import find_neighbours
from atomjit.structures.lattice import lattice_of
from atomjit.structures.padding import build_topology, choose_capacity, padding_vector

CUTOFF = 5.0


def step_of_a_pair_potential(structures, dtype, spoil=None):
    """Each edge has the energy |v|⁴ / 4."""
    graphs = [find_neighbours(a, lattice_of(a.cell.array, a.pbc, len(a)), CUTOFF, 0.6) for a in structures]
    capacity = choose_capacity(sum(map(len, structures)), sum(len(g.senders) for g in graphs), len(graphs), True)
    topology = build_topology(graphs, capacity)
    positions = np.resize(np.concatenate([a.positions for a in structures]), (capacity.atoms, 3))
    cells = np.resize([g.reduced(g.cell) for g in graphs], (capacity.structures, 3, 3))
    if spoil is not None:
        positions[spoil] = np.nan
    kernels, lists = EdgeKernels(dtype), (topology.rows, topology.batch, topology.senders, topology.shifts, topology.z)
    with jax.enable_x64():
        edges = kernels.measure(lists, positions, cells, CUTOFF, padding_vector(CUTOFF), np.full(119, 0.7))
        senders, vectors = np.asarray(edges.senders), np.asarray(edges.vectors)
        padding = senders == capacity.atoms - 1
        # Whatever a network makes of padding must not reach the results.
        gradient = np.where(padding[:, None], np.nan, (vectors**2).sum(axis=1, keepdims=True) * vectors)
        forces, virials = jax.device_get(kernels.pull(*lists[:2], edges, gradient, capacity.structures))
    assert (vectors[padding] == padding_vector(CUTOFF).astype(dtype)).all()
    return forces, virials, float(edges.clearance)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-2), ("float64", 1e-7)])
def test_forces_virials_and_the_least_clearance_of_a_mixed_batch(toolchains, dtype, tolerance):
    large = bulk("Cu", cubic=True).repeat(6)  # enough edges for two threads
    large.rattle(0.1, seed=0)
    far = bulk("NaCl", "rocksalt", a=5.6)
    far.rattle(0.2, seed=1)
    far.positions += 3000 * far.cell[0]
    structures = [molecule("CH3OH"), Atoms("Ar"), far, large]
    forces, virials, clearance = step_of_a_pair_potential(structures, dtype)

    first, lengths = 0, []
    for atoms, virial in zip(structures, virials, strict=False):
        receivers, vectors = neighbor_list("iD", atoms, CUTOFF)
        gradient, expected = (vectors**2).sum(axis=1, keepdims=True) * vectors, np.zeros((len(atoms), 3))
        np.add.at(expected, receivers, 2 * gradient)
        np.testing.assert_allclose(forces[first : first + len(atoms)], expected, rtol=0, atol=tolerance)
        np.testing.assert_allclose(virial, vectors.T @ gradient, rtol=0, atol=tolerance * len(atoms))
        first += len(atoms)
        lengths += list(np.linalg.norm(vectors, axis=1))
    assert not forces[first:].any() and not virials[len(structures) :].any()
    assert clearance == pytest.approx(min(lengths) ** 2 - 1.4**2, rel=1e-6)


def test_a_nan_position_spoils_its_structure_alone():
    forces, virials, _ = step_of_a_pair_potential([molecule("H2O"), molecule("H2O")], "float32", spoil=4)
    assert np.isfinite(forces[:3]).all() and np.isfinite(virials[0]).all() and np.isnan(forces[3:6]).all()
