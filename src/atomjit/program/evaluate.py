"""Run a graph."""

import functools
from collections.abc import Callable, Mapping

import numpy as np

from atomjit.kernels.spec import Array
from atomjit.program.backends import JAX, NUMPY, Backend, Run
from atomjit.program.graph import Counts, Node, ordered
from atomjit.program.operators import Matmul, Take

__all__ = ["JAX", "NUMPY", "evaluate", "value_of"]


def evaluate(
    output: Node,
    backend: Backend,
    counts: Counts,
    inputs: Mapping[str, Array],
    *,
    weights: Mapping[str, Array] | None = None,
    precision: str = "float64",
    given: Mapping[Node, Callable] | None = None,
) -> Array:
    """`given` has functions of their inputs for some nodes, such as kernels, in place of the operators' own rules."""
    run = Run(backend, counts, inputs, weights or {}, precision)
    given, operands = dict(given or {}), {output: output.inputs}
    nodes = []
    for node in reversed(ordered(output)):
        if node in operands:
            if node not in given and (chosen := _chosen_matrices(node)):
                operands[node], given[node] = chosen, functools.partial(_multiply_by_chosen, backend)
            operands |= {child: child.inputs for child in operands[node]}
            nodes.append(node)
    nodes.reverse()
    last_use = {child: node for node in nodes for child in operands[node]}
    values: dict[Node, Array] = {}
    with np.errstate(all="ignore"):
        for node in nodes:
            arguments = [values[child] for child in operands[node]]
            if node in given:
                values[node] = given[node](*arguments)
            else:
                value, dtype = node.op.evaluate(run, node, *arguments), run.dtype(node)
                values[node] = value if value.dtype == dtype else value.astype(dtype)
            for child in operands[node]:
                if last_use[child] is node:
                    values.pop(child, None)
    return values[output]


def _chosen_matrices(node: Node) -> tuple[Node, Node, Node] | None:
    """Of x @ matrices[index], if a copy of its matrix for each row would dwarf x laid out once for each matrix."""
    match node:
        case Node(Matmul(), (x, Node(Take(0), (Node(_, _, (int(count), _, int(width))) as matrices, index)))):
            fits = len(x.shape) == 3 and x.shape[:1] == index.shape and isinstance(x.shape[1], int)
            return (x, matrices, index) if fits and 8 * count * x.shape[1] <= width else None
    return None


def _multiply_by_chosen(backend: Backend, x: Array, matrices: Array, index: Array) -> Array:
    count, depth, width = matrices.shape
    own = (index % count)[:, None, None, None] == np.arange(count)[:, None]
    spread = backend.xp.where(own, x[:, :, None], 0).reshape(-1, count * depth)
    return backend.matmul(spread, matrices.reshape(-1, width)).reshape(*x.shape[:2], width)


def value_of(node: Node) -> np.ndarray:
    """The value of a node that has no sources."""
    return evaluate(node, NUMPY, Counts(0, 0, 0), {})
