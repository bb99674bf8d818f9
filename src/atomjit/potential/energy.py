"""The energy of one structure as a pure JAX function of weights and positions, for use under any transformation."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from atomjit.kernels.spec import Array
from atomjit.program.evaluate import JAX, evaluate
from atomjit.program.graph import ATOMS, Counts, Node
from atomjit.program.program import Program
from atomjit.structures.graph import Graph, edges_within, keep_edges, with_triplets
from atomjit.structures.lattice import periodic_box
from atomjit.structures.needs import Needs
from atomjit.structures.padding import Capacity, Topology, build_topology, exact_capacity, network_inputs, round_up
from atomjit.structures.skin import within_skin
from atomjit.structures.validation import OVERLAP
from atomjit.support.errors import ModelError, StructureError, TooLargeError

SKIN = 1.0  # Å
_EXACT_INTEGERS = 2**24  # in float32
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class EnergyFunction:
    """energy(params, positions, cell=None) in eV. NaN once an atom has moved too far for the neighbour list."""

    # Indices are held as floats, because odeint cannot differentiate with an integer among its arguments.
    topology: Topology
    positions: Array  # [atoms, 3] Å, where the list was made
    cell: Array  # [3, 3] Å
    combination: Array  # [3, 3]; combination @ cell gives the vectors that the shifts count
    strain_of: Array  # [3, 3]; strain_of @ (a change of cell) is the strain along the periodic axes
    vectors: Array  # [edges, 3] Å, formed in float64; moves are added to these, so that float32 loses little
    # For a model that cannot be padded; else None.
    exact: Topology | None  # without the skin
    inside: Array  # [edges that start inside the cutoff]
    short: Array  # [the same], 1 for those inside the angle cutoff
    output: Node = field(metadata=_STATIC)
    cutoff: float = field(metadata=_STATIC)
    needs: Needs = field(metadata=_STATIC)
    dtype: str = field(metadata=_STATIC)

    def __call__(self, params: Mapping[str, Array], positions: Array, cell: Array | None = None) -> Array:
        _require_precision(self.dtype)
        positions = jnp.asarray(positions, self.dtype)
        if positions.shape != self.positions.shape:
            raise StructureError(
                f"This energy function is for positions of shape {self.positions.shape}, not {positions.shape}. "
                "Make one for each structure with potential.energy_fn(atoms)."
            )
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            change = jnp.zeros((3, 3), self.dtype) if cell is None else jnp.asarray(cell, self.dtype) - self.cell
            energy, valid = _energy(self, dict(params), positions - self.positions, change)
            # A product, so that gradients turn NaN as well.
            return energy * jnp.where(valid, 1, jnp.nan)


@jax.jit
def _energy(self: EnergyFunction, params: dict[str, Array], moves: Array, change: Array) -> tuple[Array, Array]:
    lists = self.topology, self.exact, self.inside
    topology, exact, inside = jax.tree.map(lambda indices: indices.astype(np.int32), lists)
    atoms = len(moves)
    padded = jnp.pad(moves, ((0, 1), (0, 0)))
    vectors = self.vectors + padded[topology.senders] - padded[topology.receivers]
    vectors += JAX.matmul(topology.shifts.astype(self.dtype), JAX.matmul(self.combination, change))

    strain = JAX.matmul(self.strain_of, change)
    unstrained = moves - JAX.matmul(self.positions, strain)
    farthest = jnp.sqrt(((unstrained - unstrained.mean(axis=0)) ** 2).sum(axis=1).max())
    valid = within_skin(farthest, 1 - jnp.sqrt((strain**2).sum()), self.cutoff, SKIN)
    squares = (vectors**2).sum(axis=1)
    valid &= (squares >= OVERLAP**2).all()
    angle_cutoff, most = self.needs.angle_cutoff, self.needs.most_neighbours
    if most is not None:
        neighbours = jnp.zeros(atoms + 1, int).at[topology.receivers].add(squares < self.cutoff**2)
        valid &= neighbours[:atoms].max() <= most

    if inside is not None:
        valid &= (squares[inside] < self.cutoff**2).all() & ((squares < self.cutoff**2).sum() == len(inside))
        if angle_cutoff is not None:
            valid &= ((squares[inside] < angle_cutoff**2) == self.short).all()
        topology, vectors = exact, vectors[inside]
    inputs, _ = network_inputs(jnp, topology._replace(angle_cutoff=angle_cutoff), vectors, self.cutoff)
    energies = evaluate(self.output, JAX, Counts.of(inputs), inputs, weights=params, precision=self.dtype)
    return energies[: atoms if self.output.shape == (ATOMS,) else 1].sum(), valid


def _require_precision(dtype: str) -> None:
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ModelError("A float64 potential needs JAX's 64-bit mode here. Work inside `with jax.enable_x64():`.")


def energy_function(program: Program, graph: Graph, dtype: str, device: Any) -> EnergyFunction:
    """`graph` must have been made with SKIN."""
    _require_precision(dtype)
    atoms, edges = len(graph.numbers), len(graph.senders)
    if max(atoms, edges, np.abs(graph.shifts).max(initial=0)) >= _EXACT_INTEGERS:
        raise TooLargeError(f"energy_fn takes up to {_EXACT_INTEGERS:,} atoms or edges. Use the calculator instead.")
    capacity, exact, inside, short = exact_capacity([graph]), None, None, None
    if program.paddable:
        slots = round_up(max(capacity.slots, 1), 3)
        capacity = Capacity(atoms + 1, round_up(edges + 1, 2), 2, round_up(capacity.triplets + 1, 2), slots)
    else:
        kept = edges_within(graph, graph.cutoff)
        bare = with_triplets(replace(keep_edges(graph, kept), skin=0.0))
        exact, inside = build_topology([bare], exact_capacity([bare])), np.flatnonzero(kept)
        short = edges_within(bare, program.angle_cutoff) if program.angle_cutoff else None
    vectors = np.ones((capacity.edges, 3))
    vectors[:edges] = graph.vectors(graph.positions, graph.cell)
    strain_of = np.linalg.inv(periodic_box(graph.cell, graph.pbc)) * graph.pbc
    topology, combination = build_topology([graph], capacity), graph.reduced(np.eye(3))
    arrays = topology, graph.positions, graph.cell, combination, strain_of, vectors, exact, inside, short
    on_host = EnergyFunction(*arrays, program.output, graph.cutoff, program.needs, dtype)
    return jax.device_put(jax.tree.map(lambda array: array.astype(dtype), on_host), device)
