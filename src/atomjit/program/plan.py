"""A program made ready to run: its weights folded in, its convolutions fused."""

import math
from dataclasses import dataclass

import numpy as np
from ase.data import chemical_symbols

from atomjit.kernels.table import CPU_DEGREE, DEGREE
from atomjit.program.graph import EDGES, Counts, Node, Record, flatten, ordered, resolve, rewrite
from atomjit.program.passes.atomwise import fuse_atomwise
from atomjit.program.passes.convolutions import recognise_convolutions
from atomjit.program.passes.elements import split_offsets, tabulate_elements
from atomjit.program.passes.layout import choose_layouts
from atomjit.program.passes.simplify import simplify
from atomjit.program.program import Program


@dataclass(frozen=True, eq=False)
class Plan:
    records: list[Record]  # flat, since pickling a deep graph would overflow the stack
    offsets: np.ndarray  # [atomic number] eV, to add to each atom's energy


def optimise(program: Program, tables: bool, for_cpu: bool = False) -> Plan:
    """`tables` is exact enough for float32 forces only. `for_cpu` adds what the float32 CPU kernels want."""
    output, offsets = split_offsets(simplify(program.output, program.weights), program.numbers)
    output = recognise_convolutions(output, program.cutoff, (CPU_DEGREE if for_cpu else DEGREE) if tables else None)
    if any(node.op == "messages" for node in ordered(output)):
        output = simplify(choose_layouts(output))
    output = tabulate_elements(output, program.numbers)
    return Plan(flatten(fuse_atomwise(output) if for_cpu else output), offsets)


def as_captured(program: Program) -> Plan:
    """No optimisation at all: the standard that an optimised plan is checked against when PyTorch is not at hand."""

    def bind(node: Node) -> Node:
        if node.op != "weight":
            return node
        return Node("constant", (), node.shape, node.dtype, {"value": program.weights[node.attrs["name"]]})

    return Plan(flatten(rewrite(program.output, bind)), np.zeros(len(chemical_symbols)))


def has_edge_arithmetic(output: Node) -> bool:
    """Whether a padding edge costs anything outside the kernels, which skip it."""
    return any(EDGES in node.shape and node.inputs for node in ordered(output))


def least_numbers_held(output: Node, counts: Counts) -> int:
    """A low estimate of the array entries alive at once: the results of matrix products, which the gradient needs."""
    kept = (node for node in ordered(output) if node.op in ("matmul", "item", "product"))
    return sum(math.prod(resolve(dim, counts) for dim in node.shape) for node in kept) // 2
