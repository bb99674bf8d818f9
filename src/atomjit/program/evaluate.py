"""Run a graph."""

from collections.abc import Callable, Mapping

import numpy as np

from atomjit.kernels.spec import Array
from atomjit.program.backends import JAX, NUMPY, Backend, Run
from atomjit.program.graph import Counts, Node, ordered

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
    nodes = ordered(output)
    last_use = {child: node for node in nodes for child in node.inputs}
    values: dict[Node, Array] = {}
    with np.errstate(all="ignore"):
        for node in nodes:
            arguments = [values[child] for child in node.inputs]
            if given and node in given:
                values[node] = given[node](*arguments)
            else:
                value, dtype = node.op.evaluate(run, node, *arguments), run.dtype(node)
                values[node] = value if value.dtype == dtype else value.astype(dtype)
            for child in node.inputs:
                if last_use[child] is node:
                    values.pop(child, None)
    return values[output]


def value_of(node: Node) -> np.ndarray:
    """The value of a node that has no sources."""
    return evaluate(node, NUMPY, Counts(0, 0, 0), {})
