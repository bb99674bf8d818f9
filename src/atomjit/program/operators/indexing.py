"""Operators that pick or combine rows by an index."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from ase.data import chemical_symbols

from atomjit.kernels.spec import Array
from atomjit.program.backends import Run
from atomjit.program.domains import (
    Domain,
    Kind,
    Reads,
    Rows,
    across_the_batch,
    for_one_row,
    reads_of,
    row_by_row,
    rows_in,
    unknown,
)
from atomjit.program.graph import Node, Operator, Shape, is_static, with_dim


def _points_into(index: Node, x: Node, axis: int) -> Rows | None:
    """x's rows, if they lie along this axis and `index` picks among those of its own structure."""
    rows, pointer = x.domain.rows or rows_in(x.shape), index.domain.pointer
    fits = rows and pointer and rows == Rows(pointer.kind, axis) and for_one_row(x.shape)[axis] == pointer.stride
    return rows if fits else None


def _stray(node: Node, index: Node) -> Domain:
    """For an index along rows that is not known to stay in its structure."""
    return unknown(node) if index.domain.pointer or Reads.UNKNOWN in index.domain.reads else across_the_batch(node)


@dataclass(frozen=True)
class Take(Operator):
    """Negative indices count from the end."""

    stored_as = "take"
    axis: int

    def shape(self, inputs: Sequence[Node], stated: Shape) -> Shape:
        return with_dim(inputs[0].shape, self.axis, *inputs[1].shape)

    def domain(self, node: Node) -> Domain:
        x, index = node.inputs
        values, picks, reads = x.domain, index.domain, reads_of(node.inputs)
        if is_static([x.shape[self.axis]]):
            if picks.pointer:
                return across_the_batch(node)
            if not (rows := values.rows or picks.rows):
                return Domain(None, reads)
            found = rows_in(node.shape)
            return Domain(found._replace(outer=rows.outer), reads, values.pointer) if found else unknown(node)
        if values == Domain():
            return Domain(None, reads)
        if not (_points_into(index, x, self.axis) and picks.pointer):
            return _stray(node, index)
        if not (picks.rows and (found := rows_in(node.shape))):
            return unknown(node)
        an_end = picks.rows.kind is Kind.EDGE and picks.pointer.kind is Kind.ATOM and values.reads in Reads.ELEMENT
        reads |= Reads.NOTHING if picks.pointer.own or an_end else Reads.STRUCTURE
        pointer = values.pointer and values.pointer._replace(own=False)
        return Domain(found._replace(outer=picks.rows.outer), reads, pointer)

    def evaluate(self, run: Run, node: Node, *values: Array) -> Array:
        # JAX fills a float picked from out of range with NaN, where plain indexing would clamp silently.
        shape = run.shape(node)
        return run.xp.take(*values, axis=self.axis) if all(shape) else run.xp.zeros(shape, run.dtype(node))


@dataclass(frozen=True)
class Scatter(Operator):
    """Of x, index and rows: combines rows[k] into x[index[k]]."""

    stored_as = "scatter"
    kind: str  # add, max, min or set

    def shape(self, inputs: Sequence[Node], stated: Shape) -> Shape:
        return inputs[0].shape

    def domain(self, node: Node) -> Domain:
        x, index, rows = node.inputs
        if x.domain.pointer or rows.domain.pointer:
            return unknown(node)
        if is_static((x.shape[0], *index.shape)):
            return row_by_row(node, (x, rows)).also(index.domain.reads)
        if not (into := _points_into(index, x, 0)):
            return _stray(node, index)
        lined_up = rows.domain.rows in (None, index.domain.rows)
        others = Reads.NOTHING if index.domain.pointer and index.domain.pointer.own else Reads.STRUCTURE
        return Domain(into, reads_of(node.inputs) | others) if lined_up else unknown(node)

    def evaluate(self, run: Run, node: Node, *values: Array) -> Array:
        return run.backend.scatter(self.kind, *values) if values[2].size else values[0]


@dataclass(frozen=True)
class Species(Operator):
    """From atomic numbers to their places among the model's elements, which index its tables."""

    numbers: tuple[int, ...]

    def shape(self, inputs: Sequence[Node], stated: Shape) -> Shape:
        return inputs[0].shape

    def dtype(self, inputs: Sequence[Node], stated: str) -> str:
        return "int32"

    def domain(self, node: Node) -> Domain:
        return node.inputs[0].domain

    def evaluate(self, run: Run, node: Node, *values: Array) -> Array:
        places = np.zeros(len(chemical_symbols), np.int32)
        places[list(self.numbers)] = np.arange(len(self.numbers))
        return run.xp.take(places, *values)
