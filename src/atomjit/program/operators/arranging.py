"""Operators that only move or repeat entries, in a pattern that the shapes fix."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from atomjit.kernels.spec import Array
from atomjit.program.backends import Run
from atomjit.program.domains import (
    Domain,
    for_one_row,
    rearranged,
    rows_in,
    unknown,
)
from atomjit.program.graph import Dim, Node, Operator, Shape, is_static, resolve, with_dim


@dataclass(frozen=True)
class Reshape(Operator):
    stored_as = "reshape"

    def domain(self, node: Node) -> Domain:
        (x,) = node.inputs
        if is_static(x.shape):
            return x.domain
        before, after = x.domain.rows or rows_in(x.shape), rows_in(node.shape)
        if not (before and after):
            return unknown(node)
        old, new = for_one_row(x.shape), for_one_row(node.shape)
        if not (all(old) and all(new)):
            return unknown(node)
        outer, spare = divmod(math.prod(old[: before.axis]) * before.outer, math.prod(new[: after.axis]))
        if spare or new[after.axis] % outer:
            return unknown(node)
        still_uniform = x.domain.rows is None and new[after.axis] == 1
        return x.domain if still_uniform else replace(x.domain, rows=after._replace(outer=outer))

    def evaluate(self, run: Run, node: Node, *values: Array) -> Array:
        return run.xp.reshape(*values, run.shape(node))


@dataclass(frozen=True)
class Broadcast(Operator):
    stored_as = "broadcast"

    def domain(self, node: Node) -> Domain:
        return rearranged(node)

    def evaluate(self, run: Run, node: Node, *values: Array) -> Array:
        return run.xp.broadcast_to(*values, run.shape(node))


@dataclass(frozen=True)
class Transpose(Operator):
    stored_as = "transpose"
    axes: tuple[int, ...]

    def shape(self, inputs: Sequence[Node], stated: Shape) -> Shape:
        return tuple(inputs[0].shape[axis] for axis in self.axes)

    def domain(self, node: Node) -> Domain:
        domain = node.inputs[0].domain
        rows = domain.rows
        return replace(domain, rows=rows._replace(axis=self.axes.index(rows.axis))) if rows else domain

    def evaluate(self, run: Run, node: Node, *values: Array) -> Array:
        return run.xp.transpose(*values, self.axes)


@dataclass(frozen=True)
class _Window(Operator):
    axis: int
    start: Dim
    step: int

    def window(self, length: int, start: int) -> tuple[slice, ...]:
        """The index of a part of this length."""
        return (*[slice(None)] * self.axis, slice(start, start + max(0, (length - 1) * self.step + 1), self.step))

    def domain(self, node: Node) -> Domain:
        whole = node.inputs[0]
        return rearranged(node) if is_static((whole.shape[self.axis], self.start, *self._part(node))) else unknown(node)

    def _part(self, node: Node) -> Shape:
        return (node.shape[self.axis], node.inputs[-1].shape[self.axis])


@dataclass(frozen=True)
class Slice(_Window):
    stored_as = "slice"

    def shape(self, inputs: Sequence[Node], stated: Shape) -> Shape:
        return with_dim(inputs[0].shape, self.axis, stated[self.axis])

    def evaluate(self, run: Run, node: Node, *values: Array) -> Array:
        return values[0][self.window(run.shape(node)[self.axis], resolve(self.start, run.counts))]


@dataclass(frozen=True)
class Update(_Window):
    """The first input, with a part replaced by the second."""

    stored_as = "update"

    def shape(self, inputs: Sequence[Node], stated: Shape) -> Shape:
        return inputs[0].shape

    def evaluate(self, run: Run, node: Node, *values: Array) -> Array:
        whole, part = values
        where = self.window(part.shape[self.axis], resolve(self.start, run.counts))
        return run.backend.scatter("set", whole, where, part)


@dataclass(frozen=True)
class Concat(Operator):
    stored_as = "concat"
    axis: int

    def shape(self, inputs: Sequence[Node], stated: Shape) -> Shape:
        lengths = [x.shape[self.axis] for x in inputs]
        return with_dim(inputs[0].shape, self.axis, sum(lengths) if is_static(lengths) else stated[self.axis])

    def domain(self, node: Node) -> Domain:
        return rearranged(node) if is_static([node.shape[self.axis]]) else unknown(node)

    def evaluate(self, run: Run, node: Node, *values: Array) -> Array:
        return run.xp.concatenate(values, self.axis)
