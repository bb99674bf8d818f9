import numpy as np
from ase import Atoms
from ase.build import bulk
from ase.neighborlist import neighbor_list
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from atomjit.structures.graph import estimate_edges, find_neighbours
from atomjit.structures.lattice import lattice_of
from atomjit.structures.padding import build_topology, choose_capacity, edge_vectors, network_inputs
from atomjit.support.errors import StructureError

CUTOFF = 4.0


@st.composite
def structures(draw):
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    count, pbc = draw(st.integers(1, 8)), np.array(draw(st.tuples(*[st.booleans()] * 3)))
    cell = (np.eye(3) + random.uniform(-0.3, 0.3, (3, 3))) * random.uniform(2, 9, (3, 1)) * random.choice([-1, 1])
    cell[1] += draw(st.integers(-4, 4)) * cell[0]
    positions = random.uniform(-6, 6, (count, 3))
    if draw(st.booleans()):
        cell[~pbc] = 0
    return Atoms(["H"] * count, positions, cell=cell, pbc=pbc)


def search(atoms, skin):
    try:
        return find_neighbours(atoms, lattice_of(atoms.cell.array, atoms.pbc, len(atoms)), CUTOFF, skin)
    except StructureError:
        assume(False)


def pairs_in_ase(atoms):
    i, j, shifts = neighbor_list("ijS", atoms, CUTOFF)
    return set(map(tuple, np.column_stack([i, j, shifts]).tolist()))


def pairs(graph):
    shifts = graph.shifts @ graph.reduced(np.eye(3, dtype=int))
    return list(map(tuple, np.column_stack([graph.receivers, graph.senders, shifts]).tolist()))


@settings(max_examples=80)
@given(structures())
def test_neighbours_are_those_that_ase_finds(atoms):
    graph = search(atoms, 0)
    assert sorted(pairs(graph)) == sorted(pairs_in_ase(atoms))
    assert (np.diff(graph.receivers) >= 0).all()


@settings(max_examples=80)
@given(structures(), st.integers(0, 999), st.sampled_from([0, 0.01, 0.05, 0.2]), st.sampled_from([0, 0.03, 0.1, 0.4]))
def test_a_list_that_claims_to_cover_a_move_misses_no_pair(atoms, seed, strain, rattle):
    graph, random = search(atoms, 0.6), np.random.default_rng(seed)
    assert graph.covers(atoms.positions + 0.1, atoms.cell.array)
    atoms.set_cell(atoms.cell @ (np.eye(3) + strain * random.normal(size=(3, 3))), scale_atoms=seed % 2)
    atoms.rattle(rattle, seed=seed)
    if graph.covers(atoms.positions, atoms.cell.array):
        assert pairs_in_ase(atoms) <= set(pairs(graph))


@given(st.lists(structures(), min_size=1, max_size=4), st.booleans())
def test_real_atoms_see_exactly_their_edges_inside_the_cutoff_in_a_padded_batch(batch, cheap):
    graphs = [search(atoms, 0.6) for atoms in batch]
    atoms, edges = sum(map(len, batch)), sum(len(graph.senders) for graph in graphs)
    capacity = choose_capacity(atoms, edges, len(batch), cheap)
    topology = build_topology(graphs, capacity)
    positions = np.resize(np.concatenate([a.positions for a in batch]), (capacity.atoms, 3))
    cells = np.resize([graph.reduced(graph.cell) for graph in graphs], (capacity.structures, 3, 3))
    inputs, real = network_inputs(np, topology, edge_vectors(topology, positions, cells), CUTOFF)
    lengths = np.linalg.norm(inputs["edge_vec"], axis=1)
    expected = np.concatenate([neighbor_list("d", a, CUTOFF) for a in batch])
    np.testing.assert_allclose(np.sort(lengths[real]), np.sort(expected), atol=1e-9)
    assert (inputs["edge_index"][:, ~real] == capacity.atoms - 1).all() and not real[-1]
    assert ((lengths > 0) & (lengths < CUTOFF)).all()


def test_the_edge_estimate_is_close_for_solids_and_sees_a_clump():
    for repeat in 1, 3, 7:
        atoms = bulk("Cu", cubic=True).repeat(repeat)
        estimate = estimate_edges(atoms.positions, lattice_of(atoms.cell.array, atoms.pbc, len(atoms)), 6.0)
        assert 0.8 < estimate / (78 * len(atoms)) < 1.3
    clump = np.random.default_rng(0).uniform(0, 2, (3000, 3))
    assert estimate_edges(clump, lattice_of(11.9 * np.eye(3), np.ones(3, bool), 3000), 6.0) > 3000**2 / 8
