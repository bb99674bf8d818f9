"""Gather the per-atom layers between two convolutions into one operator.

XLA runs such layers as dozens of small operations, mostly on one thread, and keeps each result for the gradient.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from atomjit.kernels.cpu.atomwise_source import FORMULAS
from atomjit.kernels.spec import Atomwise, Block, Step
from atomjit.program.graph import ATOMS, FLOAT, Node, is_static, ordered
from atomjit.program.passes.simplify import value_of

_PANEL = 32  # matrices must be whole panels on any machine


@dataclass(frozen=True, eq=False)
class Layers:
    """Attributes of an "atomwise" node."""

    spec: Atomwise
    constants: tuple[np.ndarray, ...]


def _is_block(node: Node) -> bool:
    return node.dtype == FLOAT and len(node.shape) == 3 and node.shape[0] == ATOMS and is_static(node.shape[1:])


def _step_name(node: Node) -> str | None:
    """The kernel's name for this node's operator, if it can run it."""
    if not (_is_block(node) and "edge_vec" in node.sources and all(node.shape)):
        return None
    if not all(_is_block(x) or (not x.sources and x.dtype == FLOAT) for x in node.inputs):
        return None
    match node.op:
        case "matmul":
            x, matrix = node.inputs
            whole_rows = x.op != "slice" or x.shape[1] == _unsliced(x).shape[1]
            fits = not matrix.sources and len(matrix.shape) == 2 and not any(n % _PANEL for n in matrix.shape)
            return "matmul" if fits and whole_rows else None
        case "slice":
            plain = node.attrs["axis"] > 0 and node.attrs["step"] == 1 and is_static(node.attrs.values())
            return "slice" if plain else None
        case "reduce":
            return "sum" if node.attrs["kind"] == "sum" and 0 not in node.attrs["axes"] else None
        case "power":
            return "square" if node.inputs[1].op == "scalar" and node.inputs[1].attrs["value"] == 2 else None
    return node.op if node.op in FORMULAS else None


def _unsliced(node: Node) -> Node:
    return _unsliced(node.inputs[0]) if node.op == "slice" else node


def fuse_atomwise(output: Node) -> Node:
    nodes = ordered(output)
    names = {node: name for node in nodes if (name := _step_name(node))}
    # A node's stage is how often the way to it leaves the kernel, so nothing in a stage waits for a later one.
    stage: dict[Node, int] = {}
    members: dict[int, list[Node]] = defaultdict(list)
    for node in nodes:
        stage[node] = max((stage[x] + (x in names and node not in names) for x in node.inputs), default=0)
        if node in names:
            members[stage[node]].append(node)
    # XLA fuses elementwise work well by itself.
    groups = {k: group for k, group in members.items() if any(node.op == "matmul" for node in group)}
    group_of = {node: k for k, group in groups.items() for node in group}
    read_outside = {output} | {x for node in nodes for x in node.inputs if group_of.get(node) != group_of.get(x)}

    new: dict[Node, Node] = {}
    for node in sorted(nodes, key=lambda node: (stage[node], node in names)):
        if node not in group_of:
            new[node] = node.with_inputs(*(new[x] for x in node.inputs))
        elif node is (group := groups[stage[node]])[0]:
            results = [member for member in group if member in read_outside]
            inputs, layers = _describe(group, results, names)
            fused = Node("atomwise", tuple(new[x] for x in inputs), (), FLOAT, {"layers": layers})
            new |= {x: Node("item", (fused,), x.shape, FLOAT, {"index": k}) for k, x in enumerate(results)}
    return new[output]


def _describe(group: list[Node], results: list[Node], names: dict[Node, str]) -> tuple[list[Node], Layers]:
    steps: dict[Node, Step] = {}
    inputs, constants = [], []
    for node in group:
        name = names[node]
        operands = node.inputs[:1] if name in ("matmul", "square") else node.inputs
        for x in operands:
            if x not in steps and x.sources:
                inputs.append(x)
                steps[x] = Step("input" if "edge_vec" in x.sources else "fixed_input", (), Block(*x.shape[1:]))
            elif x not in steps:
                constants.append(value_of(x))
                steps[x] = Step("constant", (), Block(*(1, 1, *x.shape)[-2:]))
        if name == "matmul":
            constants.append(value_of(node.inputs[1]))
        start = [node.attrs["start"] if name == "slice" and node.attrs["axis"] == axis else 0 for axis in (1, 2)]
        steps[node] = Step(name, tuple(map(list(steps).index, operands)), Block(*node.shape[1:]), (start[0], start[1]))
    return inputs, Layers(Atomwise(tuple(steps.values()), tuple(map(list(steps).index, results))), tuple(constants))
