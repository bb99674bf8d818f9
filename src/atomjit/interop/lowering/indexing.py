"""Gathers and scatters, all reduced to picking or combining whole rows."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from atomjit.interop.lowering.registry import Out, UnsupportedError, at_least_1d, axis_of, lowers, operand
from atomjit.interop.selection import Coordinate
from atomjit.program import build
from atomjit.program import operators as ops
from atomjit.program.build import apply
from atomjit.program.evaluate import NUMPY, evaluate
from atomjit.program.graph import FLOAT, Counts, Node, with_dim


def _flat(x: Node) -> Node:
    return build.reshape(x, (math.prod(x.shape),))


@lowers("index_select")
def _index_select(out: Out, x: Node, dim: int, index: Node) -> Node:
    if x.op == ops.Iota():
        return build.reshape(build.cast(index, out.dtype), out.shape)
    return build.reshape(build.take(at_least_1d(x), _flat(index), axis_of(x, dim)), out.shape)


@lowers("embedding")
def _embedding(out: Out, table: Node, index: Node, padding_idx: int = -1, *options: Any) -> Node:
    rows = build.take(table, index)
    if padding_idx < 0:
        return rows
    padding = build.reshape(apply("equal", index, padding_idx), (*index.shape, 1))
    return apply("where", padding, build.stop_gradient(rows), rows)


def _row_index(index: Node, axis: int) -> Node | None:
    """The vector that `index` repeats along every other axis, if it is such an expansion."""
    base = index
    while isinstance(base.op, ops.Broadcast):
        base = base.inputs[0]
    shape = (1,) * (len(index.shape) - len(base.shape)) + base.shape
    return _flat(base) if shape == with_dim((1,) * len(shape), axis, index.shape[axis]) else None


def _covers(x: Node, index: Node, axis: int) -> bool:
    return with_dim(x.shape, axis) == with_dim(index.shape, axis)


def _flat_positions(x: Node, index: Node, axis: int) -> Node:
    """Where in flattened `x` each element of a gather's or scatter's index points."""
    position = None
    for other, length in enumerate(index.shape):
        coordinate = build.reshape(build.iota(length), with_dim((1,) * len(x.shape), other, length))
        if other == axis:
            # The remainder changes no valid index, and shows the analysis that it stays in its row.
            coordinate = apply("remainder", build.cast(index, "int64"), max(x.shape[axis], 1))
        position = apply("add", apply("multiply", position, x.shape[other]), coordinate) if position else coordinate
    assert position
    return position


@lowers("gather")
def gather(out: Out, x: Node, dim: int, index: Node, sparse_grad: bool = False) -> Node:
    if not all(index.shape):
        return build.full(index.shape, 0, x.dtype)
    shape, x, index, axis = index.shape, at_least_1d(x), at_least_1d(index), axis_of(x, dim)
    if _covers(x, index, axis) and (rows := _row_index(index, axis)):
        return build.reshape(build.take(x, rows, axis), shape)
    return build.reshape(build.take(_flat(x), _flat_positions(x, index, axis)), shape)


def _combine(kind: str, x: Node, index: Node, rows: Node, include_self: bool) -> Node:
    if kind not in ("set", "sum", "add", "mean", "amax", "amin"):
        raise UnsupportedError(f"with reduce={kind!r}")
    op = {"sum": "add", "mean": "add", "amax": "max", "amin": "min"}.get(kind, kind)
    if include_self and kind != "mean":
        return build.scatter(op, x, index, rows)
    counts = build.scatter("add", build.full(x.shape[:1], 0, "int64"), index, build.full(index.shape, 1, "int64"))
    counts = build.reshape(counts, x.shape[:1] + (1,) * (len(x.shape) - 1))
    start = x if include_self else build.full(x.shape, neutral(op, x.dtype), x.dtype)
    combined = build.scatter(op, start, index, rows)
    if kind == "mean":
        divisor = build.cast(apply("maximum", apply("add", counts, int(include_self)), 1), x.dtype)
        combined = apply("divide" if x.dtype == FLOAT else "floor_divide", combined, divisor)
    return apply("where", apply("greater", counts, 0), combined, x)


def neutral(op: str, dtype: str) -> float:
    if op == "add":
        return 0
    if dtype == "bool":
        return op == "min"
    # int64 becomes int32 wherever JAX's 64-bit mode is off.
    limits = None if dtype == FLOAT else np.iinfo("int32" if dtype == "int64" else dtype)
    lowest, highest = (limits.min, limits.max) if limits else (-math.inf, math.inf)
    return lowest if op == "max" else highest


def _combine_along(kind: str, x: Node, axis: int, index: Node, rows: Node, include_self: bool = True) -> Node:
    moved = _combine(kind, build.move_axis(x, axis, 0), index, build.move_axis(rows, axis, 0), include_self)
    return build.move_axis(moved, 0, axis)


@lowers("scatter scatter_reduce")
def _scatter(
    out: Out, x: Node, dim: int, index: Node, values: Any, reduce: str = "set", include_self: bool = True
) -> Node:
    if not all(index.shape):
        return x
    x, index, axis = at_least_1d(x), at_least_1d(index), axis_of(x, dim)
    values = operand(values, x.dtype)
    for other in range(len(values.shape)):
        values = build.section(values, other, 0, index.shape[other])
    values = build.broadcast(values, index.shape)
    if _covers(x, index, axis) and (rows := _row_index(index, axis)):
        return build.reshape(_combine_along(reduce, x, axis, rows, values, include_self), out.shape)
    positions = _flat(_flat_positions(x, index, axis))
    return build.reshape(_combine(reduce, _flat(x), positions, _flat(values), include_self), out.shape)


@lowers("scatter_add")
def _scatter_add(out: Out, x: Node, dim: int, index: Node, values: Node) -> Node:
    return _scatter(out, x, dim, index, values, "add")


@lowers("index_copy index_fill index_reduce")
def _index_reduce(
    out: Out, x: Node, dim: int, index: Node, rows: Any, kind: str = "set", include_self: bool = True
) -> Node:
    x, index, axis = at_least_1d(x), _flat(index), axis_of(x, dim)
    rows = build.broadcast(operand(rows, x.dtype), with_dim(x.shape, axis, *index.shape))
    return build.reshape(_combine_along(kind, x, axis, index, rows, include_self), out.shape)


@lowers("index_add")
def _index_add(out: Out, x: Node, dim: int, index: Node, rows: Node, alpha: float = 1) -> Node:
    return _index_reduce(out, x, dim, index, rows if alpha == 1 else apply("multiply", rows, alpha), "add")


def is_mask(index: Node | None) -> bool:
    return index is not None and index.dtype in ("bool", "uint8")


def _whole_selection(x: Node, indexed: dict[int, Node]) -> Node | None:
    """If the indices are all the coordinates of one mask, its positions in the flattened axes."""
    first = next(iter(indexed.values()))
    expected = [(Coordinate(k), first.inputs) for k in range(len(indexed))]
    if [(index.op, index.inputs) for index in indexed.values()] != expected:
        return None
    rows, mask = first.inputs
    return rows if mask.shape == tuple(x.shape[axis] for axis in indexed) else None


def _advanced(x: Node, indices: Sequence[Node | None]) -> tuple[Node, Node, list[int], int]:
    """x with the indexed axes merged in front; the rows to pick; the order of axes; where torch puts the picks."""
    listed: list[Node | None] = []
    for index in indices:
        if index is not None and is_mask(index):
            listed += map(build.constant, np.nonzero(evaluate(index, NUMPY, Counts(0, 0, 0), {})))
        else:
            listed.append(index)
    indexed = {axis: index for axis, index in enumerate(listed) if index is not None}
    first, *others = indexed
    row = indexed[first]
    if whole := _whole_selection(x, indexed):
        row, others = whole, []
    for axis in others:
        wrapped = apply("remainder", build.cast(indexed[axis], "int64"), max(x.shape[axis], 1))
        row = apply("add", apply("multiply", build.cast(row, "int64"), x.shape[axis]), wrapped)
    order = [*indexed, *(axis for axis in range(len(x.shape)) if axis not in indexed)]
    moved = build.transpose(x, order)
    merged = build.reshape(moved, (math.prod(moved.shape[: len(indexed)]), *moved.shape[len(indexed) :]))
    adjacent = list(indexed) == list(range(first, first + len(indexed)))
    return merged, row, order, first if adjacent else 0


def _picks_first(picks: int, place: int, rank: int) -> list[int]:
    """The axes of an indexing result, with those of the index in front."""
    return [*range(place, place + picks), *range(place), *range(place + picks, rank)]


@lowers("index _unsafe_index")
def _index(out: Out, x: Node, indices: Sequence[Node | None]) -> Node:
    merged, row, _, place = _advanced(x, indices)
    return build.transpose(
        build.take(merged, row), np.argsort(_picks_first(len(row.shape), place, len(out.shape))).tolist()
    )


@lowers("index_put _index_put_impl _unsafe_index_put")
def _index_put(
    out: Out, x: Node, indices: Sequence[Any], values: Node, accumulate: bool = False, unsafe: bool = False
) -> Node:
    values = build.cast(values, x.dtype)
    if any(is_mask(index) and index.sources for index in indices):
        return _masked_put(x, indices, values, accumulate)
    merged, row, order, place = _advanced(x, indices)
    rest = merged.shape[1:]
    values = build.broadcast(values, (*rest[:place], *row.shape, *rest[place:]))
    values = build.transpose(values, _picks_first(len(row.shape), place, len(values.shape)))
    rows = build.reshape(values, (math.prod(row.shape), *rest))
    merged = build.scatter("add" if accumulate else "set", merged, _flat(row), rows)
    return build.transpose(build.reshape(merged, [x.shape[axis] for axis in order]), np.argsort(order).tolist())


def fills_a_mask(x: Node, indices: Sequence[Node | None], values: Node) -> bool:
    """Whether an assignment gives one value to all that a mask picks, which needs no selection."""
    (axis, mask), *others = ((axis, index) for axis, index in enumerate(indices) if index is not None)
    trailing = len(x.shape) - axis - len(mask.shape)
    return not others and math.prod(values.shape[: max(len(values.shape) - trailing, 0)]) == 1


def _masked_put(x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool) -> Node:
    if not fills_a_mask(x, indices, values):
        raise UnsupportedError("with a boolean mask and one value for each true entry")
    axis, mask = next((axis, index) for axis, index in enumerate(indices) if index is not None)
    trailing = len(x.shape) - axis - len(mask.shape)
    values = build.reshape(values, values.shape[max(len(values.shape) - trailing, 0) :])
    mask = build.reshape(build.cast(mask, "bool"), mask.shape + (1,) * trailing)
    return apply("where", mask, apply("add", x, values) if accumulate else values, x)
