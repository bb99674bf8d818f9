"""What a value's rows stand for, and what each row may depend on. Padding and tables follow from this."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum, Flag, auto
from typing import NamedTuple

from atomjit.program.graph import Formula, Node, Shape, is_static


class Kind(Enum):
    """By the powers of the counts in the length of its axis."""

    ATOM = (1, 0, 0)
    EDGE = (0, 1, 0)
    STRUCTURE = (0, 0, 1)
    TRIPLET = (0, 0, 0, 1)


class Reads(Flag):
    """Besides weights and constants."""

    NOTHING = 0
    ELEMENT = auto()  # an atom's own element, or those at an edge's two ends
    VECTOR = auto()  # an edge's own vector
    STRUCTURE = auto()  # anything else in the row's own structure
    UNKNOWN = auto()  # the rules cannot follow it
    BATCH = auto()  # other structures, the padding, or the row's place among them


class Rows(NamedTuple):
    kind: Kind
    axis: int
    outer: int = 1  # that axis is (outer, rows, inner), flattened


class Pointer(NamedTuple):
    """Integers that are `stride` times the number of a row in the same structure, plus less than `stride`."""

    kind: Kind
    stride: int = 1
    own: bool = False  # each row points at itself


@dataclass(frozen=True)
class Domain:
    rows: Rows | None = None  # None if the value is the same all along any axis whose length varies
    reads: Reads = Reads.NOTHING
    pointer: Pointer | None = None

    def also(self, reads: Reads) -> "Domain":
        return replace(self, reads=self.reads | reads)

    def is_function_of(self, reads: Reads) -> bool:
        return self.pointer is None and self.reads in reads

    def __str__(self) -> str:
        rows = self.rows.kind.name if self.rows else "same"
        return f"{rows} <- {self.reads.name}{f' -> {self.pointer.kind.name}' if self.pointer else ''}".lower()


def rows_in(shape: Shape) -> Rows | None:
    """The only axis that varies, if its length is a multiple of one count."""
    axes = [axis for axis, dim in enumerate(shape) if isinstance(dim, Formula)]
    if len(axes) != 1 or len(terms := shape[axes[0]].terms) != 1:
        return None
    return next((Rows(kind, axes[0]) for kind in Kind if kind.value == terms[0][1]), None)


def for_one_row(shape: Shape) -> tuple[int, ...]:
    return tuple(int(dim.terms[0][0]) if isinstance(dim, Formula) else dim for dim in shape)


def reads_of(nodes: Iterable[Node]) -> Reads:
    reads = Reads.NOTHING
    for node in nodes:
        reads |= node.domain.reads
    return reads


def unknown(node: Node) -> Domain:
    return Domain(None, reads_of(node.inputs) | Reads.UNKNOWN)


def across_the_batch(node: Node) -> Domain:
    return Domain(None, reads_of(node.inputs) | Reads.BATCH)


def row_by_row(node: Node, operands: Iterable[Node] | None = None) -> Domain:
    """Each row comes from the same row of the operands, which are lined up from their last axes. It is no pointer."""
    operands = node.inputs if operands is None else tuple(operands)
    found = {
        rows._replace(axis=rows.axis + len(node.shape) - len(x.shape)) for x in operands if (rows := x.domain.rows)
    }
    if not found:
        return Domain(None, reads_of(operands))
    rows = found.pop()
    if found or rows_in(node.shape) != rows._replace(outer=1):
        return unknown(node)
    return Domain(rows, reads_of(operands))


def rearranged(node: Node) -> Domain:
    """As `row_by_row`, for an operator that only moves numbers within rows, so that pointers stay pointers."""
    pointers = {x.domain.pointer for x in node.inputs}
    return replace(row_by_row(node), pointer=pointers.pop()) if len(pointers) == 1 else unknown(node)


def computed(node: Node) -> Domain:
    """As `row_by_row`, for arithmetic."""
    return unknown(node) if any(x.domain.pointer for x in node.inputs) else row_by_row(node)


def combined_along(node: Node, axes: Iterable[int]) -> Domain:
    """For arithmetic in which the first input's entries meet along these axes."""
    lengths = [node.inputs[0].shape[axis] for axis in axes]
    if is_static(lengths):
        return computed(node)
    # An atom's slots are its own, but the rules cannot see whether the empty ones are masked.
    terms = (powers for dim in lengths if isinstance(dim, Formula) for _, powers in dim.terms)
    return across_the_batch(node) if any(any(powers[:4]) for powers in terms) else unknown(node)
