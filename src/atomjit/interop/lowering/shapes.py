"""Constructors, views and copies. A view must be a chain of reshape, transpose, slice and broadcast nodes."""

from collections.abc import Sequence
from typing import Any

from atomjit.interop.lowering.registry import LOWERINGS, Out, axis_of, lowers, operand
from atomjit.program import build
from atomjit.program.graph import FLOAT, Node, with_dim


def _filled(out: Out, value: Any) -> Node:
    return build.broadcast(operand(value, out.dtype), out.shape)


@lowers("zeros zeros_like new_zeros zero empty empty_like new_empty empty_strided new_empty_strided empty_permuted")
def _zeros(out: Out, *args: Any, **options: Any) -> Node:
    return _filled(out, 0)


@lowers("ones ones_like new_ones")
def _ones(out: Out, *args: Any, **options: Any) -> Node:
    return _filled(out, 1)


@lowers("full full_like new_full scalar_tensor fill")
def _full(out: Out, *args: Any, **options: Any) -> Node:
    return _filled(out, args[-1])


@lowers("arange")
def _arange(out: Out, *bounds: float, **options: Any) -> Node:
    start, step = (bounds[0] if len(bounds) > 1 else 0), (bounds[2] if len(bounds) > 2 else 1)
    steps = build.cast(build.iota(out.shape[0]), out.dtype)
    return steps if (start, step) == (0, 1) else build.apply("add", build.apply("multiply", steps, step), start)


@lowers("eye")
def _eye(out: Out, *args: Any, **options: Any) -> Node:
    rows, columns = map(build.iota, out.shape)
    return build.cast(build.apply("equal", build.reshape(rows, (out.shape[0], 1)), columns), out.dtype)


@lowers("clone alias lift_fresh lift_fresh_copy _to_copy")
def _same(out: Out, x: Node, **options: Any) -> Node:
    return build.cast(x, out.dtype)


@lowers("detach")
def _detach(out: Out, x: Node) -> Node:
    return build.stop_gradient(x) if x.dtype == FLOAT else x


@lowers("copy")
def _copy(out: Out, x: Node, source: Any, non_blocking: bool = False) -> Node:
    return _filled(out, source)


@lowers("view.default _unsafe_view _reshape_alias squeeze unsqueeze")
def _reshape(out: Out, x: Node, *args: Any) -> Node:
    return build.reshape(x, out.shape)


@lowers("expand")
def _expand(out: Out, x: Node, size: Any, implicit: bool = False) -> Node:
    return build.broadcast(x, out.shape)


@lowers("permute")
def _permute(out: Out, x: Node, dims: Sequence[int]) -> Node:
    return build.transpose(x, [axis_of(x, dim) for dim in dims])


@lowers("transpose t")
def _transpose(out: Out, x: Node, first: int = 0, second: int = -1) -> Node:
    swap = {axis_of(x, first): axis_of(x, second), axis_of(x, second): axis_of(x, first)}
    return build.transpose(x, [swap.get(axis, axis) for axis in range(len(x.shape))])


def _start(x: Node, axis: int, start: int | None) -> int:
    return slice(start, None).indices(x.shape[axis])[0]


@lowers("slice")
def _slice(out: Out, x: Node, dim: int = 0, start: int | None = None, end: Any = None, step: int = 1) -> Node:
    axis = axis_of(x, dim)
    return build.section(x, axis, _start(x, axis, start), out.shape[axis], step)


@lowers("select")
def _select(out: Out, x: Node, dim: int, index: int) -> Node:
    axis = axis_of(x, dim)
    return build.reshape(build.section(x, axis, _start(x, axis, index), 1), out.shape)


@lowers("split split_with_sizes unsafe_split unsafe_split_with_sizes")
def _split(outs: Sequence[Out], x: Node, sizes: Any, dim: int = 0) -> list[Node]:
    axis = axis_of(x, dim)
    lengths = [out.shape[axis] for out in outs]
    return [build.section(x, axis, sum(lengths[:k]), length) for k, length in enumerate(lengths)]


@lowers("unbind")
def _unbind(outs: Sequence[Out], x: Node, dim: int = 0) -> list[Node]:
    return [_select(out, x, dim, k) for k, out in enumerate(outs)]


@lowers("diagonal")
def _diagonal(out: Out, x: Node, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Node:
    pair = [axis_of(x, dim1), axis_of(x, dim2)]
    rows, columns = (x.shape[axis] for axis in pair)
    moved = build.transpose(x, [axis for axis in range(len(x.shape)) if axis not in pair] + pair)
    flat = build.reshape(moved, (*out.shape[:-1], rows * columns))
    start = offset if offset >= 0 else -offset * columns
    return build.section(flat, len(out.shape) - 1, start, out.shape[-1], columns + 1)


@lowers("slice_scatter")
def _slice_scatter(
    out: Out, x: Node, part: Node, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Node:
    axis = axis_of(x, dim)
    return build.update(x, build.cast(part, x.dtype), axis, _start(x, axis, start), step)


@lowers("select_scatter")
def _select_scatter(out: Out, x: Node, part: Node, dim: int, index: int) -> Node:
    return _slice_scatter(out, x, build.reshape(part, with_dim(x.shape, axis_of(x, dim), 1)), dim, index)


@lowers("cat")
def _cat(out: Out, parts: Sequence[Node], dim: int = 0) -> Node:
    filled = [build.cast(part, out.dtype) for part in parts if all(part.shape)]
    return build.concat(filled, dim % len(out.shape)) if filled else _filled(out, 0)


@lowers("stack")
def _stack(out: Out, parts: Sequence[Node], dim: int = 0) -> Node:
    shape = with_dim(out.shape, dim % len(out.shape), 1)
    return _cat(out, [build.reshape(part, shape) for part in parts], dim)


@lowers("repeat")
def _repeat(out: Out, x: Node, repeats: Sequence[int]) -> Node:
    dims = (1,) * (len(repeats) - len(x.shape)) + x.shape
    spaced = build.reshape(x, [n for dim in dims for n in (1, dim)])
    tiled = build.broadcast(spaced, [n for pair in zip(repeats, dims, strict=True) for n in pair])
    return build.reshape(tiled, out.shape)


@lowers("flip")
def _flip(out: Out, x: Node, dims: Sequence[int]) -> Node:
    for axis in (axis_of(x, dim) for dim in dims if x.shape):
        x = build.take(x, build.apply("subtract", -1, build.iota(x.shape[axis])), axis)
    return x


@lowers("constant_pad_nd")
def _pad(out: Out, x: Node, pad: Sequence[int], value: float = 0) -> Node:
    for k, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        axis = len(x.shape) - 1 - k
        kept = build.section(x, axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
        left, right = (build.full(with_dim(x.shape, axis, max(n, 0)), value, x.dtype) for n in (before, after))
        x = build.concat([left, kept, right], axis)
    return x


LOWERINGS.update({f"{name}_copy": LOWERINGS[name] for name in ("permute", "slice", "select", "expand", "diagonal")})
