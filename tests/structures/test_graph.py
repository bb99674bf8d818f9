from dataclasses import replace

import numpy as np
from ase import Atoms
from ase.build import bulk
from ase.neighborlist import neighbor_list
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from atomjit.structures.graph import estimate_edges, find_neighbours, keep_edges
from atomjit.structures.lattice import lattice_of
from atomjit.structures.needs import NOTHING_MORE, Needs
from atomjit.structures.padding import (
    build_topology,
    choose_capacity,
    edge_vectors,
    exact_capacity,
    network_inputs,
    padded_capacity,
)
from atomjit.structures.triplets import find_reverses
from atomjit.support.errors import StructureError

CUTOFF = 4.0
ANGLES = Needs(angle_cutoff=3.0, slots=True)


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


def search(atoms, skin, needs=NOTHING_MORE):
    try:
        return find_neighbours(atoms, lattice_of(atoms.cell.array, atoms.pbc, len(atoms)), CUTOFF, skin, needs)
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


def triplets_in_ase(atoms):
    i, j, shifts = neighbor_list("ijS", atoms, ANGLES.angle_cutoff)
    short = list(map(tuple, np.column_stack([i, j, shifts]).tolist()))
    return sorted((a, b) for a in short for b in short if a != b and a[0] == b[0])


@settings(max_examples=60)
@given(structures())
@example(Atoms("H", cell=[1.3, 1.4, 9], pbc=True))  # nothing but its own images
def test_triplets_and_reverses_are_those_of_a_search_by_brute_force(atoms):
    graph = search(atoms, 0, ANGLES)
    edges = pairs(graph)
    assert sorted(edges) == sorted(pairs_in_ase(atoms))
    assert [edges[k] for k in graph.reverse] == [(j, i, -a, -b, -c) for i, j, a, b, c in edges]
    assert sorted((edges[a], edges[b]) for a, b in graph.triplets) == triplets_in_ase(atoms)
    assert (np.diff(graph.triplets[:, 0]) >= 0).all()


@settings(max_examples=40)
@given(st.lists(structures(), min_size=1, max_size=3), st.integers(0, 999))
def test_a_padded_batch_shows_real_rows_just_the_triplets_and_slots_of_the_moved_atoms(batch, seed):
    graphs = [search(atoms, 0.6, ANGLES) for atoms in batch]
    capacity = padded_capacity(exact_capacity(graphs), ANGLES, False)
    topology, last = build_topology(graphs, capacity), capacity.edges - 1
    for atoms in batch:
        atoms.positions += np.random.default_rng(seed).uniform(-0.17, 0.17, (len(atoms), 3))
    positions = np.resize(np.vstack([atoms.positions for atoms in batch]), (capacity.atoms, 3))
    cells = np.resize([graph.reduced(graph.cell) for graph in graphs], (capacity.structures, 3, 3))
    inputs, real = network_inputs(np, topology, edge_vectors(topology, positions, cells), CUTOFF)

    edges = [(k, edge) for k, graph in enumerate(graphs) for edge in pairs(graph)]
    found = sorted((edges[a], edges[b]) for a, b in inputs["triplet_index"].T if (a, b) != (last, last))
    assert found == [((k, a), (k, b)) for k, atoms in enumerate(batch) for a, b in triplets_in_ase(atoms)]
    assert (inputs["triplet_index"][:, -1] == last).all()
    owners = np.repeat(np.arange(capacity.edges), np.diff(topology.triplet_rows))
    assert np.array_equal(owners, topology.triplets[0, : exact_capacity(graphs).triplets])

    reverse, dense, mask = inputs["edge_reverse"], inputs["neighbour_edges"], inputs["neighbour_mask"]
    assert (real == real[reverse]).all() and (reverse[reverse] == np.arange(capacity.edges)).all()
    assert np.array_equal(inputs["edge_index"][::-1, reverse], inputs["edge_index"])
    np.testing.assert_allclose(inputs["edge_vec"][reverse][real], -inputs["edge_vec"][real], atol=1e-12)
    assert np.array_equal(dense[mask], np.flatnonzero(real)) and (dense[~mask] == last).all()
    assert np.array_equal(
        dense[inputs["edge_index"][1], inputs["edge_slot"]], np.where(real, np.arange(last + 1), last)
    )


def test_an_edge_whose_reverse_the_search_missed_is_dropped():
    atoms = bulk("Si")
    whole = search(atoms, 0, Needs(reverse=True))
    lists = {name: getattr(whole, name)[1:] for name in ("senders", "receivers", "shifts")}
    reverse = find_reverses(*lists.values(), lattice_of(atoms.cell.array, atoms.pbc, 2), CUTOFF)
    graph = keep_edges(replace(whole, **lists, reverse=reverse), reverse >= 0)
    edges = pairs(graph)
    assert set(pairs(whole)) - set(edges) == {pairs(whole)[k] for k in (0, whole.reverse[0])}
    assert [edges[k] for k in graph.reverse] == [(j, i, -a, -b, -c) for i, j, a, b, c in edges]


def test_a_stretch_that_makes_room_at_the_cutoff_may_not_at_the_angle_cutoff():
    atoms = Atoms("H3", [[0, 0, 0], [1, 0, 0], [0, 3.31, 0]], cell=[20] * 3, pbc=True)
    plain, angular = search(atoms, 0.3), search(atoms, 0.3, ANGLES)
    atoms.set_cell(atoms.cell * 1.2, scale_atoms=True)
    atoms.positions[[0, 2], 1] += 0.5, -0.5
    assert triplets_in_ase(atoms) and not len(angular.triplets)
    assert plain.covers(atoms.positions, atoms.cell.array) and not angular.covers(atoms.positions, atoms.cell.array)
