"""Probe structures, PyTorch's results for them, and the first comparison with the captured graph."""

from collections.abc import Sequence

import numpy as np
import torch
from ase import Atoms
from ase.stress import full_3x3_to_voigt_6_stress

from atomjit.interop.calling import Model
from atomjit.interop.isolation import InFloat64, OnCpu
from atomjit.program.evaluate import NUMPY, evaluate
from atomjit.program.graph import Counts
from atomjit.program.program import Probe, Program
from atomjit.structures.graph import Graph, find_neighbours
from atomjit.structures.lattice import lattice_of, volume_of
from atomjit.structures.padding import Capacity, build_topology, edge_vectors, network_inputs
from atomjit.structures.result import Result
from atomjit.support.errors import ConversionError

# Lattice sites along each axis, and how many are filled. In the first, atoms meet their own images.
_LAYOUTS = (((1, 2, 3), 5), ((2, 2, 3), 11))
_SKIN = 0.5  # Å


def _structure(sites: tuple[int, ...], count: int, numbers: Sequence[int], cutoff: float) -> Atoms:
    random = np.random.default_rng(count)
    basis = (np.eye(3) + random.uniform(-0.08, 0.08, (3, 3))) * max(min(2.5, 0.7 * cutoff), 0.8)
    grid = random.permutation(np.argwhere(np.ones(sites)))[:count]
    positions = (grid + random.uniform(-0.1, 0.1, grid.shape)) @ basis
    elements = np.resize(random.permutation(numbers), count)
    return Atoms(elements, positions, cell=np.array(sites)[:, None] * basis, pbc=True)


def _graph(atoms: Atoms, cutoff: float, skin: float) -> Graph:
    return find_neighbours(atoms, lattice_of(atoms.cell.array, atoms.pbc, len(atoms)), cutoff, skin)


def _inputs(graphs: Sequence[Graph], padded: bool) -> tuple[Counts, dict[str, np.ndarray]]:
    sizes = sum(len(graph.numbers) for graph in graphs), sum(len(graph.senders) for graph in graphs), len(graphs)
    counts = Counts(*(size + 3 * padded for size in sizes))
    topology = build_topology(graphs, Capacity(*counts))
    positions = np.resize(np.concatenate([graph.positions for graph in graphs]), (counts.atoms, 3))
    cells = np.resize([graph.reduced(graph.cell) for graph in graphs], (counts.structures, 3, 3))
    return counts, network_inputs(np, topology, edge_vectors(topology, positions, cells), graphs[0].cutoff)[0]


def run_probes(model: Model, numbers: Sequence[int], cutoff: float) -> tuple[Probe, ...]:
    """What the module itself gives, with forces and stress from torch's autograd."""
    probes = []
    for sites, count in _LAYOUTS:
        graph = _graph(_structure(sites, count, numbers, cutoff), cutoff, 0)
        arrays = _inputs([graph], padded=False)[1]
        inputs = {name: torch.tensor(array).long() for name, array in arrays.items()}
        vectors = inputs["edge_vec"] = torch.tensor(arrays["edge_vec"], requires_grad=True)
        with OnCpu(), InFloat64():
            output = model(inputs)
            total = output.sum() + 0 * vectors.sum()
            gradient = torch.autograd.grad(total, vectors)[0].numpy()
        energies, forces = output.detach().numpy().copy(), np.zeros((count, 3))
        np.add.at(forces, graph.receivers, gradient)
        np.add.at(forces, graph.senders, -gradient)
        if not (np.isfinite(energies).all() and np.isfinite(forces).all()):
            raise ConversionError(
                f"In PyTorch the module gives a NaN or infinite energy or force for an ordinary {count}-atom crystal. "
                "Check the cutoff, the elements and the forward= adapter."
            )
        stress = full_3x3_to_voigt_6_stress(arrays["edge_vec"].T @ gradient) / volume_of(graph.cell)
        expected = Result(float(energies.sum()), energies if len(energies) == count else None, forces, stress)
        probes.append(Probe(graph.numbers, graph.positions, graph.cell, expected))
    return tuple(probes)


def energies_agree(program: Program, padded: bool) -> bool:
    """Whether the graph gives PyTorch's energies to rounding: for each probe alone, and if padded also for a batch."""
    structures = [Atoms(p.numbers, p.positions, cell=p.cell, pbc=True) for p in program.probes]
    graphs = [_graph(atoms, program.cutoff, _SKIN * padded) for atoms in structures]
    alone = [[k] for k in range(len(graphs))]
    for members in alone + padded * [list(range(len(graphs)))]:
        counts, inputs = _inputs([graphs[k] for k in members], padded)
        results = [program.probes[k].expected for k in members]
        expected = np.hstack([result.energy if result.energies is None else result.energies for result in results])
        found = evaluate(program.output, NUMPY, counts, inputs, weights=program.weights)[: len(expected)]
        if not np.abs(found - expected).max() <= 1e-10 * np.abs(expected).max():
            return False
    return True
