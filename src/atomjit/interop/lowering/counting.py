"""From an index to how often each row is named, and back. The lengths are known only for a model's own indices."""

import numpy as np

from atomjit.interop.lowering.registry import Out, lowers, operand, unwrapped
from atomjit.program import build
from atomjit.program.evaluate import value_of
from atomjit.program.graph import Node, ordered
from atomjit.program.operators import Broadcast, Cast, Input, Reshape, Scatter, Slice, Take, Transpose
from atomjit.program.operators.elementwise import is_ptr_difference
from atomjit.program.passes.simplify import fill_of


def is_countable(out: Out, index: Node, weights: Node | None = None, minlength: int = 0) -> bool:
    """Whether it names atoms or structures, so that its `bincount` has an entry for each of those."""
    # Some of them may be left out, if the length is given.
    while out.shape == (minlength,) and isinstance(index.op, Take | Slice | Reshape | Transpose):
        index = index.inputs[0]
    plain = Input | Slice | Reshape | Cast | Take
    return index.sources <= {"batch", "edge_index"} and all(isinstance(node.op, plain) for node in ordered(index))


@lowers("bincount")
def _bincount(out: Out, x: Node, weights: Node | None = None, minlength: int = 0) -> Node:
    rows = build.broadcast(operand(1 if weights is None else weights, out.dtype), x.shape)
    return build.scatter("add", build.full(out.shape, 0, out.dtype), x, rows)


def _fill(node: Node) -> float | None:
    while isinstance(node.op, Reshape | Cast | Broadcast):
        node = node.inputs[0]
    return fill_of(node)


def _is_sorted(index: Node) -> bool:
    """Atoms come by structure, and edges by receiver."""
    match unwrapped(index):
        case Node(Input("batch")) | Node(Slice(0, 1), (Node(Input("edge_index")),)):
            return True
        case Node(Take(0), (Node(Input("batch")), ends)) if (row := unwrapped(ends)).inputs:
            return row.op in (Slice(0, 0, 1), Slice(0, 1, 1)) and row.inputs[0].op == Input("edge_index")
    return False


def is_tally(counts: Node) -> bool:
    """Whether these are the atoms or edges in each structure, or the edges that each atom receives."""
    match unwrapped(counts):
        case Node(Scatter("add"), (start, index, ones), shape):
            return _fill(start) == 0 and _fill(ones) == 1 and set(shape[1:]) <= {1} and _is_sorted(index)
    return is_ptr_difference(unwrapped(counts))


@lowers("repeat_interleave.Tensor")
def _owners(out: Out, counts: Node, output_size: int | None = None) -> Node:
    """Gives back the index that was counted. That stays right where padding breaks up the runs."""
    if not counts.sources:
        return build.constant(np.repeat(np.arange(*counts.shape, dtype=out.dtype), value_of(counts)))
    if is_ptr_difference(unwrapped(counts)):
        return build.cast(Input("batch")(shape=out.shape, dtype="int64"), out.dtype)
    return build.cast(unwrapped(counts).inputs[1], out.dtype)
