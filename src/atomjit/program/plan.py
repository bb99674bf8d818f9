"""A program made ready to run: its weights folded in, its convolutions fused."""

import math
import os
import sys
from dataclasses import dataclass

import numpy as np
from ase.data import chemical_symbols

from atomjit.kernels.table import Accuracy
from atomjit.program.graph import EDGES, Counts, Node, Record, flatten, ordered, resolve
from atomjit.program.listing import listing, verify
from atomjit.program.operators import Matmul, Polynomial, Product
from atomjit.program.operators.fused import Item
from atomjit.program.passes.atomwise import fuse_atomwise
from atomjit.program.passes.convolutions import Tabulation, recognise_convolutions
from atomjit.program.passes.elements import split_offsets, tabulate_elements
from atomjit.program.passes.layout import choose_layouts
from atomjit.program.passes.mixing import Messages
from atomjit.program.passes.simplify import bind_weights, simplify
from atomjit.program.program import Program


@dataclass(frozen=True)
class Fusion:
    """How far to go. Tables and the per-atom kernels are exact enough for float32 forces only."""

    tables: Accuracy | None = None
    by_pair: bool = False  # also a table for each pair of elements, where one table will not do
    atomwise: bool = False
    sums: bool = False  # also tables for plain sums over neighbours


@dataclass(frozen=True, eq=False)
class Plan:
    records: list[Record]  # flat, since pickling a deep graph would overflow the stack
    offsets: np.ndarray  # [atomic number] eV, to add to each atom's energy


def printing_passes() -> bool:
    return os.environ.get("ATOMJIT_PRINT_PASSES", "0") not in ("", "0")


def optimise(program: Program, fusion: Fusion) -> Plan:
    numbers = program.numbers
    tabulation = (
        Tabulation(program.cutoff, numbers, fusion.tables, fusion.by_pair, fusion.sums) if fusion.tables else None
    )

    def after(name: str, output: Node) -> Node:
        verify(output)
        if printing_passes():
            print(f"# {program.name} after {name}\n{listing(output)}\n", file=sys.stderr)
        return output

    output = after("simplify", simplify(bind_weights(program.output, program.weights)))
    output, offsets = split_offsets(output, numbers)
    output = after("elements", tabulate_elements(output, numbers))
    output = after("convolutions", recognise_convolutions(output, tabulation))
    if any(isinstance(node.op, Messages) for node in ordered(output)):
        output = after("layout", simplify(tabulate_elements(simplify(choose_layouts(output)), numbers)))
    if fusion.atomwise:
        output = after("atomwise", simplify(fuse_atomwise(output, numbers)))
    return Plan(flatten(output), offsets)


def as_captured(program: Program) -> Plan:
    """No optimisation at all: the standard that an optimised plan is checked against when PyTorch is not at hand."""
    return Plan(flatten(bind_weights(program.output, program.weights)), np.zeros(len(chemical_symbols)))


def has_edge_arithmetic(output: Node) -> bool:
    """Whether a padding edge costs anything outside the kernels, which skip it."""
    return any(EDGES in node.shape and node.inputs for node in ordered(output))


def least_numbers_held(output: Node, counts: Counts) -> int:
    """A low estimate of the array entries alive at once: the results of matrix products, which the gradient needs."""
    kept = (node for node in ordered(output) if isinstance(node.op, Matmul | Item | Product | Polynomial))
    return sum(math.prod(resolve(dim, counts) for dim in node.shape) for node in kept) // 2
