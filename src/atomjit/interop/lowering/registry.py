"""The table of lowerings, and what they share.

A lowering is called as `lower(out, *args, **kwargs)`: the operator's arguments with nodes in place of tensors, after
the shape and dtype of torch's own result. Taking those from torch is what keeps its rules of type promotion.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from atomjit.program import build
from atomjit.program.graph import FLOAT, Node
from atomjit.program.operators import Cast, Reshape

LOWERINGS: dict[str, Callable[..., Any]] = {}


class Out(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


class UnsupportedError(Exception):
    """This use of an operator has no lowering."""


def lowers(names: str) -> Callable[[Callable], Callable]:
    def register(function: Callable) -> Callable:
        LOWERINGS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def dtype_name(dtype: torch.dtype) -> str:
    return FLOAT if dtype.is_floating_point else str(dtype).removeprefix("torch.")


def operand(value: Node | float, dtype: str) -> Node:
    return build.cast(value, dtype) if isinstance(value, Node) else build.scalar(value, dtype)


def axis_of(x: Node, dim: int) -> int:
    return dim % max(len(x.shape), 1)


def axes_of(x: Node, dims: int | Sequence[int] | None) -> tuple[int, ...]:
    """Torch reads no axes as every axis."""
    if not x.shape:
        return ()
    listed = [dims] if isinstance(dims, int) else dims or range(len(x.shape))
    return tuple(sorted(axis_of(x, dim) for dim in listed))


def at_least_1d(x: Node) -> Node:
    return build.reshape(x, x.shape or (1,))


def unwrapped(node: Node) -> Node:
    """What an index or a count was before any change of shape or dtype."""
    while isinstance(node.op, Reshape | Cast):
        node = node.inputs[0]
    return node
