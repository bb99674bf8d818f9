"""Structures in, results out: validation, batching and the compiled step. Every interface goes through here."""

import functools
import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import jax
import numpy as np
from ase import Atoms

from atomjit.potential.executables import Executable, executable
from atomjit.potential.memory import require_memory
from atomjit.potential.network import Network
from atomjit.potential.step import make_step
from atomjit.program.graph import ATOMS, Counts
from atomjit.program.plan import has_edge_arithmetic, least_numbers_held
from atomjit.program.program import Program
from atomjit.structures.graph import Graph, estimate_edges, find_neighbours
from atomjit.structures.lattice import Lattice, lattice_of, volume_of
from atomjit.structures.padding import BATCH_ATOMS, Capacity, Topology, build_topology, choose_capacity
from atomjit.structures.result import Result
from atomjit.structures.validation import OVERLAP, check_atoms, overlap_error
from atomjit.support.errors import StructureError, TooLargeError

_HOST_BYTES_AN_EDGE = 100  # during the neighbour search
_MOST_EDGES = 2**31 - 1  # indices are int32
_MOST_EXECUTABLES = 64
_TO_VOIGT = (np.eye(9)[:, [0, 4, 8, 5, 2, 1]] + np.eye(9)[:, [0, 4, 8, 7, 6, 3]]) / 2


@dataclass(frozen=True, eq=False)
class Batch:
    graphs: tuple[Graph, ...]
    capacity: Capacity
    topology: Topology  # on the device
    starts: np.ndarray  # [structures + 1], each structure's first atom
    offsets: np.ndarray  # [atoms] eV
    executable: Executable


@dataclass(frozen=True, eq=False)
class Outputs:
    energy: np.ndarray  # [structures] eV
    energies: np.ndarray | None  # [atoms] eV
    forces: np.ndarray  # [atoms, 3] eV/Å
    virial: np.ndarray  # [structures, 3, 3] eV; stress times volume
    errors: dict[int, StructureError]


class Engine:
    """Safe to share between threads. A compilation holds up only the threads that need its result."""

    def __init__(self, program: Program, network: Network, device: Any) -> None:
        self.program, self.network, self.device = program, network, device
        self.batch_atoms = BATCH_ATOMS
        self.batch_structures = BATCH_ATOMS if program.paddable else 1
        self.compilations = 0
        self._energy_by_atom = network.output.shape == (ATOMS,)
        self._cheap_edges = not has_edge_arithmetic(network.output)
        # Å. An edge in the skin is nearly free if only the kernels see it.
        self.skin = 0.6 if self._cheap_edges else 0.3
        self._executables: dict[Capacity, Executable] = {}
        self._compiling = threading.Lock()

    @functools.cached_property
    def _bytes_each(self) -> tuple[int, int]:
        """Low estimates of the device memory for an atom and for an edge."""
        size = np.dtype(self.network.dtype).itemsize
        base, atom, edge = (least_numbers_held(self.network.output, Counts(*n, 1)) for n in ((1, 1), (2, 1), (1, 2)))
        return size * (atom - base), size * (edge - base) + 40

    def _admit(self, atoms: int, edges: int, max_edges: int | None, about: str) -> None:
        what = f"A structure of {atoms:,} atoms with {about}{edges:,} edges within {self.program.cutoff:g} Å"
        if edges > (limit := min(max_edges or _MOST_EDGES, _MOST_EDGES)):
            raise TooLargeError(f"{what} is past the limit of {limit:,} edges. Use a smaller or less dense one.")
        require_memory(edges * _HOST_BYTES_AN_EDGE, what)
        require_memory(atoms * self._bytes_each[0] + edges * self._bytes_each[1], what, self.device)

    def _examine(self, atoms: Atoms, max_edges: int | None) -> tuple[Lattice, int]:
        check_atoms(atoms, self.program.numbers, self.program.name)
        lattice = lattice_of(atoms.cell.array, atoms.pbc, len(atoms))
        edges = estimate_edges(atoms.positions, lattice, self.program.cutoff)
        self._admit(len(atoms), edges, max_edges, "about ")
        return lattice, edges

    def check(self, atoms: Atoms, max_edges: int | None = None) -> int:
        """Refuse what `graph` would refuse before its search. Returns an estimate of the edges."""
        return self._examine(atoms, max_edges)[1]

    def graph(self, atoms: Atoms, skin: float = 0.0, max_edges: int | None = None) -> Graph:
        lattice, _ = self._examine(atoms, max_edges)
        graph = find_neighbours(atoms, lattice, self.program.cutoff, skin if self.program.paddable else 0.0)
        self._admit(len(atoms), len(graph.senders), max_edges, "")
        return graph

    def _capacity(self, graphs: Sequence[Graph]) -> Capacity:
        atoms, edges = sum(len(g.numbers) for g in graphs), sum(len(g.senders) for g in graphs)
        if not self.program.paddable:
            return Capacity(atoms, edges, 1)
        wanted = choose_capacity(atoms, edges, len(graphs), self._cheap_edges)
        # A size that is compiled already serves if it wastes little, which also keeps a run from flipping between two.
        most = wanted.edges * (4 if self._cheap_edges and atoms <= 2 * BATCH_ATOMS else 1.5)
        usable = (c for c in list(self._executables) if c[::2] == wanted[::2] and edges < c.edges <= most)
        return min(usable, default=wanted)

    def _executable(self, capacity: Capacity, topology: Topology) -> Executable:
        if found := self._executables.get(capacity):
            return found

        def lower() -> Any:
            shapes = (capacity.atoms, 3), (capacity.structures, 3, 3)
            buffers = (jax.device_put(np.zeros(shape), self.device) for shape in shapes)
            return make_step(self.network, self.program.cutoff).lower(self.network.weights, topology, *buffers)

        key = repr((self.network.form, self.program.cutoff, self.program.paddable, capacity))
        with self._compiling:
            # A model that cannot be padded has a size for nearly every structure, which would fill the disk.
            found, new = executable(key, self.device, lower, lasting=self.program.paddable)
            self.compilations += new
            self._executables[capacity] = found
            if len(self._executables) > _MOST_EXECUTABLES:
                del self._executables[next(iter(self._executables))]
        return found

    def pack(self, graphs: Sequence[Graph]) -> Batch:
        capacity = self._capacity(graphs)
        topology = build_topology(graphs, capacity, sender_order=self.device.platform != "cpu")
        starts = topology.ptr[: len(graphs) + 1].copy()
        offsets = self.network.offsets[topology.z[: starts[-1]]]
        topology = jax.device_put(topology, self.device)
        found = self._executable(capacity, topology)
        require_memory(found.working_bytes, f"A step on {starts[-1]:,} atoms", self.device)
        return Batch(tuple(graphs), capacity, topology, starts, offsets, found)

    def run(self, batch: Batch, positions: np.ndarray, cells: np.ndarray) -> Outputs:
        """`positions` [atoms, 3] and `cells` [structures, 3, 3] must be covered by the batch's graphs."""
        atoms, structures, starts = len(positions), len(cells), batch.starts[:-1]
        buffers = np.zeros((batch.capacity.atoms, 3)), np.zeros((batch.capacity.structures, 3, 3))
        buffers[0][:atoms], buffers[1][:structures] = positions, cells
        try:
            with jax.enable_x64():
                results = batch.executable.call(self.network.weights, batch.topology, *buffers)
                forces, virial, values = (
                    jax.device_get(results) if self.device.platform != "cpu" else map(np.asarray, results)
                )
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise TooLargeError(
                f"{self.device} ran out of memory on {atoms:,} atoms. Use a smaller structure."
            ) from error
        forces, virial, energies = forces[:atoms].copy(), virial[:structures].copy(), None
        if self._energy_by_atom:
            energies = values[:atoms] + batch.offsets
            energy = np.add.reduceat(energies, starts)
        else:
            energy = values[:structures].astype(float)
        # A virial is finite if its forces are.
        sound = values.item(-1) >= OVERLAP**2 and math.isfinite(sum(energy.tolist(), forces.sum()))
        errors = {} if sound else self._diagnose(batch, positions, cells, energy, forces)
        return Outputs(energy, energies if self.program.per_atom else None, forces, virial, errors)

    def _diagnose(
        self, batch: Batch, positions: np.ndarray, cells: np.ndarray, energy: np.ndarray, forces: np.ndarray
    ) -> dict[int, StructureError]:
        errors = {}
        for k, graph in enumerate(batch.graphs):
            own = slice(*batch.starts[k : k + 2])
            distances = np.linalg.norm(graph.vectors(positions[own], cells[k]), axis=1)
            if (closest := distances.min(initial=np.inf)) < OVERLAP:
                edge = distances.argmin()
                errors[k] = overlap_error(graph.numbers, graph.senders[edge], graph.receivers[edge], closest)
            elif not np.isfinite(energy[k] + forces[own].sum()):
                errors[k] = StructureError(
                    f"{self.program.name} gives no finite result for this structure, whose closest atoms are "
                    f"{closest:.3g} Å apart. It is probably far from anything the model was trained on."
                )
        return errors

    def results(self, batch: Batch, positions: np.ndarray, cells: np.ndarray) -> list[Result | StructureError]:
        outputs = self.run(batch, positions, cells)
        virials = outputs.virial.reshape(-1, 9) @ _TO_VOIGT
        results: list[Result | StructureError] = []
        for k, (first, last) in enumerate(pairwise(batch.starts.tolist())):
            energies = None if outputs.energies is None else outputs.energies[first:last].copy()
            stress = virials[k] / volume if (volume := volume_of(cells[k])) else None
            result = Result(float(outputs.energy[k]), energies, outputs.forces[first:last].copy(), stress)
            results.append(outputs.errors.get(k, result))
        return results

    def _groups(self, graphs: Sequence[Graph]) -> Iterator[Sequence[Graph]]:
        first = atoms = 0
        for k, graph in enumerate(graphs):
            if k > first and (atoms + len(graph.numbers) > self.batch_atoms or k - first == self.batch_structures):
                yield graphs[first:k]
                first, atoms = k, 0
            atoms += len(graph.numbers)
        if graphs:
            yield graphs[first:]

    def evaluate(self, graphs: Sequence[Graph]) -> list[Result | StructureError]:
        results: list[Result | StructureError] = []
        for group in self._groups(graphs):
            positions, cells = np.concatenate([g.positions for g in group]), np.array([g.cell for g in group])
            try:
                results += self.results(self.pack(group), positions, cells)
            except TooLargeError as error:
                results += [error] if len(group) == 1 else [self.evaluate([graph])[0] for graph in group]
        return results

    def is_compiled(self, graphs: Sequence[Graph]) -> bool:
        return all(self._capacity(group) in self._executables for group in self._groups(graphs))

    def warm_up(self, most_atoms: int = 64) -> None:
        """Compile the sizes that small structures and batches of them need, at a solid's usual density."""
        cutoff, number = self.program.cutoff, self.program.numbers[0]
        spacing = max(0.36 * cutoff, 0.7)  # gives 80 neighbours
        cube = self.graph(Atoms([number], cell=[spacing] * 3, pbc=True).repeat((2, 2, 1)))
        doublings = (most_atoms // 8).bit_length() if self.program.paddable else 1
        for count in (2 << k for k in range(doublings)):
            self.evaluate([cube] * count)
