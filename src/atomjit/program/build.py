"""Constructors for the graph's operators, which work out each result's shape and dtype."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from atomjit.program.graph import FLOAT, Dim, Node, Shape

PREDICATES = frozenset({"equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "isnan", "isinf"})


def constant(value: Any) -> Node:
    array = np.asarray(value)
    floating = array.dtype.kind == "f"
    array = array.astype(np.float64, copy=False) if floating else array
    return Node("constant", (), array.shape, FLOAT if floating else array.dtype.name, {"value": array})


def scalar(value: Any, dtype: str = FLOAT) -> Node:
    return Node("scalar", (), (), dtype, {"value": value})


def full(shape: Sequence[Dim], value: Any, dtype: str = FLOAT) -> Node:
    return broadcast(scalar(value, dtype), shape)


def iota(length: Dim) -> Node:
    return Node("iota", (), (length,), "int64")


def cast(x: Node, dtype: str) -> Node:
    return x if x.dtype == dtype else Node("cast", (x,), x.shape, dtype)


def stop_gradient(x: Node) -> Node:
    return Node("stop_gradient", (x,), x.shape, x.dtype)


def reshape(x: Node, shape: Sequence[Dim]) -> Node:
    return x if x.shape == tuple(shape) else Node("reshape", (x,), tuple(shape), x.dtype)


def broadcast(x: Node, shape: Sequence[Dim]) -> Node:
    return x if x.shape == tuple(shape) else Node("broadcast", (x,), tuple(shape), x.dtype)


def transpose(x: Node, axes: Sequence[int]) -> Node:
    if list(axes) == sorted(axes):
        return x
    return Node("transpose", (x,), tuple(x.shape[axis] for axis in axes), x.dtype, {"axes": tuple(map(int, axes))})


def move_axis(x: Node, source: int, target: int) -> Node:
    axes = [axis for axis in range(len(x.shape)) if axis != source]
    return transpose(x, [*axes[:target], source, *axes[target:]])


def with_dim(shape: Shape, axis: int, *dims: Dim) -> Shape:
    return (*shape[:axis], *dims, *shape[axis + 1 :])


def section(x: Node, axis: int, start: int, length: int, step: int = 1) -> Node:
    if length == x.shape[axis]:
        return x
    attrs = {"axis": axis, "start": int(start), "step": int(step)}
    return Node("slice", (x,), with_dim(x.shape, axis, int(length)), x.dtype, attrs)


def update(x: Node, part: Node, axis: int, start: int, step: int = 1) -> Node:
    return Node("update", (x, part), x.shape, x.dtype, {"axis": axis, "start": start, "step": step})


def concat(parts: Sequence[Node], axis: int) -> Node:
    if len(parts) == 1:
        return parts[0]
    shape = with_dim(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return Node("concat", tuple(parts), shape, parts[0].dtype, {"axis": axis})


def common_shape(*shapes: Shape) -> Shape:
    columns = zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(next((dim for dim in column if dim != 1), 1) for column in columns)[::-1]


def apply(op: str, *operands: Node | float) -> Node:
    """An elementwise operator, with NumPy's broadcasting. Numbers take the dtype of the last node."""
    values = operands[1:] if op == "where" else operands
    dtype = next((x.dtype for x in reversed(values) if isinstance(x, Node)), FLOAT)
    inputs = tuple(x if isinstance(x, Node) else scalar(x, dtype) for x in operands)
    return Node(op, inputs, common_shape(*(x.shape for x in inputs)), "bool" if op in PREDICATES else dtype)


def reduce(kind: str, x: Node, axes: Sequence[int]) -> Node:
    """Reduce over axes, keeping each with length one."""
    shape = tuple(1 if axis in axes else dim for axis, dim in enumerate(x.shape))
    dtype = "int64" if kind.startswith("arg") else x.dtype
    return Node("reduce", (x,), shape, dtype, {"kind": kind, "axes": tuple(axes)})


def along(op: str, x: Node, axis: int) -> Node:
    """cumsum, cumprod or argsort."""
    return Node(op, (x,), x.shape, "int64" if op == "argsort" else x.dtype, {"axis": axis})


def matmul(a: Node, b: Node) -> Node:
    return Node("matmul", (a, b), (*common_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), a.dtype)


def take(x: Node, index: Node, axis: int = 0) -> Node:
    """Pick along an axis. Negative indices count from the end."""
    return Node("take", (x, index), with_dim(x.shape, axis, *index.shape), x.dtype, {"axis": axis})


def scatter(kind: str, x: Node, index: Node, rows: Node) -> Node:
    """Combine rows[k] into x[index[k]]; kind is add, max, min or set."""
    return Node("scatter", (x, index, rows), x.shape, x.dtype, {"kind": kind})
