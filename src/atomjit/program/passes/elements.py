"""What depends on an atom's element alone becomes a table, and each element's energy offset stays in float64."""

from collections.abc import Sequence

import numpy as np
from ase.data import chemical_symbols

from atomjit.program import build
from atomjit.program.evaluate import NUMPY, evaluate
from atomjit.program.graph import ATOMS, FLOAT, STRUCTURES, Counts, Node, is_static, ordered, rewrite
from atomjit.program.passes.simplify import is_zero

_LARGEST_TABLE = 1 << 25


def _is_elemental(node: Node) -> bool:
    return node.sources == {"z", "counts"}


def _table(node: Node, numbers: Sequence[int]) -> np.ndarray | None:
    """The node's row for each element, if a row depends on nothing but its own atom."""
    if node.dtype != FLOAT or node.shape[:1] != (ATOMS,) or not is_static(node.shape[1:]):
        return None
    if len(numbers) * np.prod(node.shape[1:]) > _LARGEST_TABLE:
        return None
    picks = np.random.default_rng(0).integers(len(numbers), size=len(numbers) + 5)
    rows, shuffled = (
        evaluate(node, NUMPY, Counts(len(z), 3 * len(z), len(z) // 2 + 1), {"z": z})
        for z in (np.array(numbers), np.array(numbers)[picks])
    )
    return rows if np.allclose(rows[picks], shuffled, rtol=0, atol=1e-13 * np.abs(rows).max()) else None


def _by_atomic_number(rows: np.ndarray, numbers: Sequence[int]) -> np.ndarray:
    table = np.zeros(len(chemical_symbols), rows.dtype)
    table[list(numbers)] = rows
    return table


def tabulate_elements(output: Node, numbers: Sequence[int]) -> Node:
    z = Node("input", (), (ATOMS,), "int32", {"name": "z"})
    species = build.take(build.constant(_by_atomic_number(np.arange(len(numbers), dtype=np.int32), numbers)), z)
    lookups: dict[Node, Node] = {}

    def looked_up(node: Node) -> Node:
        if not _is_elemental(node) or not node.inputs:
            return node
        if node not in lookups:
            rows = None if node.op == "broadcast" else _table(node, numbers)
            found = node.with_inputs(*map(looked_up, node.inputs)) if rows is None else None
            lookups[node] = found or build.take(build.constant(rows), species)
        return lookups[node]

    return rewrite(output, lambda n: n if _is_elemental(n) else n.with_inputs(*map(looked_up, n.inputs)))


def split_offsets(output: Node, numbers: Sequence[int]) -> tuple[Node, np.ndarray]:
    """Per-atom energies less each element's constant, and those constants by atomic number.

    A model that ends by adding its atoms into structures is opened up, so that this sum too is done in float64.
    """
    offsets = np.zeros(len(numbers))

    def peeled(node: Node) -> Node:
        if node.op == "reshape":
            return build.reshape(peeled(node.inputs[0]), node.shape)
        if node.op != "add" or any(child.shape != node.shape for child in node.inputs):
            return node
        for offset, rest in (node.inputs, node.inputs[::-1]):
            if _is_elemental(offset) and (rows := _table(build.reshape(offset, (ATOMS,)), numbers)) is not None:
                offsets[:] += rows
                return peeled(rest)
        return node

    output = _before_pooling(output) or output
    output = peeled(output) if output.shape == (ATOMS,) else output
    return output, _by_atomic_number(offsets, numbers)


def _before_pooling(node: Node) -> Node | None:
    if node.shape[:1] != (STRUCTURES,):
        return None
    if node.op == "reshape":
        return _before_pooling(node.inputs[0])
    if node.op == "add":
        parts = [_before_pooling(child) for child in node.inputs]
        return parts[0] and parts[1] and build.apply("add", parts[0], parts[1])
    if node.op == "scatter" and node.attrs["kind"] == "add" and is_zero(node.inputs[0]):
        index = node.inputs[1]
        if index.sources == {"batch", "counts"} and all(n.op in ("input", "reshape", "cast") for n in ordered(index)):
            return build.reshape(node.inputs[2], (ATOMS,))
    return None
