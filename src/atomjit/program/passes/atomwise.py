"""Gather the per-atom layers between two convolutions into one operator.

XLA runs such layers as dozens of small operations, mostly on one thread, and keeps each result for the gradient.
"""

from collections import defaultdict

import numpy as np

from atomjit.kernels import spec
from atomjit.kernels.expressions import FUNCTIONS
from atomjit.kernels.spec import Atomwise, Block, Step
from atomjit.program.evaluate import value_of
from atomjit.program.graph import ATOMS, FLOAT, Node, is_static, ordered
from atomjit.program.operators import Broadcast, Constant, Elementwise, Matmul, Polynomial, Reduce, Scalar, Slice
from atomjit.program.operators.fused import Item, Layers
from atomjit.program.passes.elements import element_table, species_node

_LANES = 16  # the most in any machine's vectors; a matrix comes in panels of twice that


def _is_block(node: Node) -> bool:
    return node.dtype == FLOAT and len(node.shape) == 3 and node.shape[0] == ATOMS and is_static(node.shape[1:])


def _fixed(node: Node) -> np.ndarray | None:
    """[elements or 1, rows, channels], if the kernel can hold this among its constants."""
    if node.dtype != FLOAT or len(node.shape) > 3:
        return None
    if not node.sources:
        value = value_of(node)
        return value.reshape(1, *(1, 1, *node.shape)[-2:]) if node.shape[:-2] in ((), (1,)) else None
    match node:
        case Node(Broadcast(), (Node(Constant() | Scalar()) as x,)) if _is_block(node) and not x.sources:
            return np.broadcast_to(value_of(x), (1, *node.shape[1:]))
    return element_table(node) if _is_block(node) else None


def _step(node: Node) -> tuple[spec.Action, tuple[Node, ...], np.ndarray | None] | None:
    """What the kernel would do for this node, on which operands, and with which weights of its own."""
    if not (_is_block(node) and "edge_vec" in node.sources and all(node.shape)):
        return None
    if not all(_is_block(x) or _fixed(x) is not None for x in node.inputs):
        return None
    match node:
        case Node(Matmul(), (x, matrix)) if (weights := _fixed(matrix)) is not None:
            whole_rows = x.shape[1] == _unsliced(x).shape[1]
            fits = whole_rows and not any(n % (2 * _LANES) for n in weights.shape[1:])
            return (spec.Linear(len(weights)), (x,), weights) if fits else None
        case Node(Polynomial(monomials), (coefficients, *xs)) if (weights := _fixed(coefficients)) is not None:
            return None if node.shape[2] % _LANES else (spec.Monomials(len(weights), monomials), tuple(xs), weights)
        case Node(Slice(1 | 2 as axis, int(start), 1)):
            return spec.Part(start * (axis == 1), start * (axis == 2)), node.inputs, None
        case Node(Reduce("sum", axes)) if 0 not in axes:
            return spec.Apply("sum"), node.inputs, None
        case Node(Elementwise("power"), (x, Node(Scalar(2)))):
            return spec.Apply("square"), (x,), None
        case Node(Elementwise(function)) if function in FUNCTIONS:
            return spec.Apply(function), node.inputs, None
    return None


def _unsliced(node: Node) -> Node:
    return _unsliced(node.inputs[0]) if isinstance(node.op, Slice) else node


def fuse_atomwise(output: Node, numbers: tuple[int, ...]) -> Node:
    nodes = ordered(output)
    fusable, species = {node for node in nodes if _step(node)}, species_node(numbers)
    # A node's stage is how often the way to it leaves the kernel, so nothing in a stage waits for a later one.
    stage: dict[Node, int] = {}
    members: dict[int, list[Node]] = defaultdict(list)
    for node in nodes:
        stage[node] = max((stage[x] + (x in fusable and node not in fusable) for x in node.inputs), default=0)
        if node in fusable:
            members[stage[node]].append(node)
    # XLA fuses elementwise work well by itself.
    groups = {k: group for k, group in members.items() if any(isinstance(n.op, Matmul | Polynomial) for n in group)}
    group_of = {node: k for k, group in groups.items() for node in group}
    read_outside = {output} | {x for node in nodes for x in node.inputs if group_of.get(node) != group_of.get(x)}

    new: dict[Node, Node] = {}
    for node in sorted(nodes, key=lambda node: (stage[node], node in fusable)):
        if node not in group_of:
            new[node] = node.with_inputs(*(new[x] for x in node.inputs))
        elif node is (group := groups[stage[node]])[0]:
            results = [member for member in group if member in read_outside]
            inputs, layers = _describe(group, results)
            fused = layers(species, *(new[x] for x in inputs))
            new |= {x: Item(k)(fused, shape=x.shape) for k, x in enumerate(results)}
    return new[output]


def _describe(group: list[Node], results: list[Node]) -> tuple[list[Node], Layers]:
    steps: dict[Node, Step] = {}
    inputs, constants = [], []
    for node in group:
        found = _step(node)
        assert found
        action, operands, weights = found
        for x in (x for x in operands if x not in steps):
            if (value := _fixed(x)) is None:
                inputs.append(x)
                steps[x] = Step(spec.Given("edge_vec" in x.sources), (), Block(*x.shape[1:]))
            else:
                constants.append(value)
                steps[x] = Step(spec.Fixed(len(value)), (), Block(*value.shape[1:]))
        constants += [] if weights is None else [weights]
        steps[node] = Step(action, tuple(map(list(steps).index, operands)), Block(*node.shape[1:]))
    return inputs, Layers(Atomwise(tuple(steps.values()), tuple(map(list(steps).index, results))), tuple(constants))
