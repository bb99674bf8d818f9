"""A program made ready to run: its weights folded in, its convolutions fused."""

import os
import sys
from dataclasses import dataclass

import numpy as np
from ase.data import chemical_symbols

from atomjit.kernels.table import Accuracy
from atomjit.program.graph import EDGES, FLOAT, Node, Record, flatten, ordered
from atomjit.program.listing import listing, verify
from atomjit.program.passes.convolutions import Tabulation, recognise_convolutions
from atomjit.program.passes.elements import split_offsets, tabulate_elements
from atomjit.program.passes.grouping import fuse_rows
from atomjit.program.passes.hoisting import hoist, tabulate_lines
from atomjit.program.passes.layout import choose_layouts
from atomjit.program.passes.lines import into_lines
from atomjit.program.passes.mixing import Messages
from atomjit.program.passes.simplify import bind_weights, simplify
from atomjit.program.program import Program

_MOST_LINES = 40_000  # more would keep the C compiler busy for many minutes


@dataclass(frozen=True)
class Fusion:
    """How far to go. Tables and the row kernels are exact enough for float32 forces only."""

    tables: Accuracy | None = None
    by_pair: bool = False  # also a table for each pair of elements, where one table will not do
    rows: bool = False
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
    if fusion.rows:
        lines = after("lines", simplify(into_lines(output, numbers)))
        if len(ordered(lines)) <= _MOST_LINES:
            lines = after(
                "hoisting", simplify(tabulate_lines(hoist(lines), tabulation) if tabulation else hoist(lines))
            )
            output = after("grouping", simplify(fuse_rows(lines)))
    return Plan(flatten(output), offsets)


def as_captured(program: Program) -> Plan:
    """No optimisation at all: the standard that an optimised plan is checked against when PyTorch is not at hand."""
    return Plan(flatten(bind_weights(program.output, program.weights)), np.zeros(len(chemical_symbols)))


def has_edge_arithmetic(output: Node) -> bool:
    """Whether a padding edge costs anything outside the kernels, which skip it."""
    return any(EDGES in node.shape and node.inputs and node.dtype == FLOAT for node in ordered(output))
