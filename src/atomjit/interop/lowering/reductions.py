"""Reductions, sorting and matrix products."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from atomjit.interop.lowering.elementwise import absolute
from atomjit.interop.lowering.indexing import gather
from atomjit.interop.lowering.registry import LOWERINGS, Out, at_least_1d, axes_of, axis_of, lowers
from atomjit.program import build
from atomjit.program import operators as ops
from atomjit.program.build import apply
from atomjit.program.graph import FLOAT, Node


def _reduction(kind: str) -> Callable:
    def lower(out: Out, x: Node, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Node:
        x = build.cast(x, "bool" if kind in ("any", "all") else out.dtype)
        return build.cast(build.reshape(build.reduce(kind, x, axes_of(x, dim)), out.shape), out.dtype)

    return lower


LOWERINGS.update({kind: _reduction(kind) for kind in ("sum", "prod", "any", "all", "mean")})


def _position(kind: str) -> Callable:
    def lower(out: Out, x: Node, dim: int | None = None, keepdim: bool = False) -> Node:
        x = build.reshape(x, (math.prod(x.shape),)) if dim is None else at_least_1d(x)
        return build.reshape(build.reduce(f"arg{kind}", x, [axis_of(x, dim or 0)]), out.shape)

    return lower


def _value_and_position(kind: str) -> Callable:
    def lower(outs: Sequence[Out], x: Node, dim: int, keepdim: bool = False) -> list[Node]:
        x = at_least_1d(x)
        index = build.reduce(f"arg{kind}", x, [axis_of(x, dim)])
        return [build.reshape(node, outs[0].shape) for node in (gather(outs[0], x, dim, index), index)]

    return lower


for _kind in ("max", "min"):
    LOWERINGS[f"a{_kind}"] = LOWERINGS[f"{_kind}.default"] = _reduction(_kind)
    LOWERINGS[f"arg{_kind}"] = _position(_kind)
    LOWERINGS[f"{_kind}.dim"] = _value_and_position(_kind)


def _running(op: type[ops.Cumsum | ops.Cumprod]) -> Callable:
    def lower(out: Out, x: Node, dim: int, dtype: Any = None) -> Node:
        return build.reshape(op(axis_of(x, dim))(at_least_1d(build.cast(x, out.dtype))), out.shape)

    return lower


LOWERINGS.update(cumsum=_running(ops.Cumsum), cumprod=_running(ops.Cumprod))


@lowers("var")
def _variance(out: Out, x: Node, dim: Any = None, correction: float | None = None, keepdim: bool = False) -> Node:
    axes = axes_of(x, dim)
    squares = apply("power", apply("subtract", x, build.reduce("mean", x, axes)), 2)
    count = max(0, math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction))
    return build.reshape(apply("divide", build.reduce("sum", squares, axes), count), out.shape)


@lowers("var_mean")
def _variance_and_mean(outs: Sequence[Out], x: Node, dim: Any = None, **options: Any) -> list[Node]:
    return [_variance(outs[0], x, dim, **options), LOWERINGS["mean"](outs[1], x, dim)]


def _root(total: Node, order: float) -> Node:
    """The gradient at zero is zero, as in torch."""
    zero = apply("equal", total, 0)
    safe = apply("where", zero, 1, total)
    return apply("where", zero, 0, apply("sqrt", safe) if order == 2 else apply("power", safe, 1 / order))


@lowers("std")
def _deviation(out: Out, *args: Any, **options: Any) -> Node:
    return _root(_variance(out, *args, **options), 2)


@lowers("linalg_vector_norm")
def _norm(out: Out, x: Node, order: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Node:
    axes = axes_of(x, dim)
    if order == 0:
        norm = build.reduce("sum", build.cast(apply("not_equal", x, 0), FLOAT), axes)
    elif math.isinf(order):
        norm = build.reduce("max" if order > 0 else "min", absolute(out, x), axes)
    else:
        norm = _root(build.reduce("sum", apply("power", x if order == 2 else absolute(out, x), order), axes), order)
    return build.reshape(norm, out.shape)


def _below_maximum(x: Node, dim: int) -> tuple[Node, Node]:
    """x less its maximum, and the sum of the exponentials of that."""
    axes = axes_of(x, dim)
    shifted = apply("subtract", x, build.stop_gradient(build.reduce("max", x, axes))) if all(x.shape) else x
    return shifted, build.reduce("sum", apply("exp", shifted), axes)


@lowers("_softmax")
def _softmax(out: Out, x: Node, dim: int, half_to_float: bool) -> Node:
    shifted, total = _below_maximum(x, dim)
    return apply("divide", apply("exp", shifted), total)


@lowers("_log_softmax")
def _log_softmax(out: Out, x: Node, dim: int, half_to_float: bool) -> Node:
    shifted, total = _below_maximum(x, dim)
    return apply("subtract", shifted, apply("log", total))


@lowers("native_layer_norm")
def _layer_norm(outs: Sequence[Out], x: Node, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> list[Node]:
    axes = axes_of(x, range(-len(shape), 0))
    mean = build.reduce("mean", x, axes)
    centred = apply("subtract", x, mean)
    scale = apply("divide", 1, apply("sqrt", apply("add", build.reduce("mean", apply("power", centred, 2), axes), eps)))
    y = apply("multiply", centred, scale)
    y = y if weight is None else apply("multiply", y, weight)
    return [y if bias is None else apply("add", y, bias), mean, scale]


@lowers("native_group_norm")
def _group_norm(outs: Sequence[Out], x: Node, weight: Any, bias: Any, *sizes: Any) -> list[Node]:
    items, channels, positions, groups, eps = sizes
    grouped = build.reshape(x, (items, groups, channels // groups * positions))
    y, *statistics = _layer_norm(outs, grouped, grouped.shape[2:], None, None, eps)
    y = build.reshape(y, (items, channels, positions))
    for op, parameter in (("multiply", weight), ("add", bias)):
        y = y if parameter is None else apply(op, y, build.reshape(parameter, (channels, 1)))
    return [build.reshape(node, out.shape) for node, out in zip((y, *statistics), outs, strict=True)]


@lowers("sort")
def _sort(outs: Sequence[Out], x: Node, dim: int = -1, descending: bool = False, stable: bool = False) -> list[Node]:
    x = at_least_1d(x)
    keys = apply("negative" if x.dtype == FLOAT else "invert", x) if descending else x
    index = ops.Argsort(axis_of(x, dim))(keys)
    return [build.reshape(node, outs[0].shape) for node in (gather(outs[0], x, dim, index), index)]


@lowers("topk")
def _topk(outs: Sequence[Out], x: Node, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Node]:
    whole = _sort([Out(x.shape, x.dtype)], x, dim, largest)
    return [build.section(node, axis_of(x, dim), 0, k) if x.shape else node for node in whole]


@lowers("mm bmm")
def _matmul(out: Out, a: Node, b: Node) -> Node:
    # einsum writes plain products as matrix products over an axis of length one.
    return apply("multiply", a, b) if a.shape[-1] == 1 else build.matmul(a, b)


@lowers("addmm baddbmm")
def _add_matmul(out: Out, bias: Node, a: Node, b: Node, beta: float = 1, alpha: float = 1) -> Node:
    product = _matmul(out, a, b) if alpha == 1 else apply("multiply", _matmul(out, a, b), alpha)
    return apply("add", product, bias if beta == 1 else apply("multiply", bias, beta)) if beta else product


@lowers("mv dot")
def _matrix_vector(out: Out, a: Node, b: Node) -> Node:
    return build.reshape(build.reduce("sum", apply("multiply", a, b), [len(a.shape) - 1]), out.shape)
