"""A model's identity: its weights, and what it computes.

The graph itself cannot be hashed, because another release of atomjit or torch captures the same model differently. What
it computes stays, and shows the buffers, the head and any other setting. Nothing here may change between releases.
"""

import numpy as np
from ase import Atoms

from atomjit.program.evaluate import NUMPY, evaluate
from atomjit.program.graph import Counts
from atomjit.program.program import Program
from atomjit.structures.graph import find_neighbours
from atomjit.structures.lattice import lattice_of
from atomjit.structures.padding import Capacity, build_topology, named_inputs
from atomjit.support.cache import digest

_RESOLUTION = 1e-6  # in eV, or relative for energies above 1 eV; far above float64's rounding


def fingerprint_of(program: Program) -> str:
    weights = sorted(digest(weight.astype(np.float32).tobytes()) for weight in program.weights.values())
    rounded = np.rint(np.arcsinh(_energies(program)) / _RESOLUTION).astype(int)
    return digest(repr((program.cutoff, program.numbers, rounded.tolist())), *weights)


def _energies(program: Program) -> np.ndarray:
    """In float64, for an uneven helix of all the elements, whose distances run from a fifth of the cutoff up to it."""
    k = np.arange(max(len(program.numbers), 48))
    along = k + 0.15 * np.sin(k * k)
    positions = np.stack([0.2 * np.cos(along), 0.2 * np.sin(along), 0.22 * along], axis=1) * max(program.cutoff, 1)
    atoms = Atoms(np.resize(program.numbers, len(k)), positions)
    graph = find_neighbours(atoms, lattice_of(atoms.cell.array, atoms.pbc, len(k)), program.cutoff, 0)
    counts = Counts(len(k), len(graph.senders), 1)
    topology = build_topology([graph], Capacity(*counts))
    inputs = named_inputs(np, topology, topology.senders, graph.vectors(positions, graph.cell))
    with np.errstate(all="ignore"):
        return np.nan_to_num(evaluate(program.output, NUMPY, counts, inputs, weights=program.weights))
