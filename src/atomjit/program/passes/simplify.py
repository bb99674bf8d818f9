"""Fold what depends on the weights alone, drop what does nothing, and compute repeated expressions once."""

from collections.abc import Mapping

import numpy as np

from atomjit.program import build
from atomjit.program.evaluate import NUMPY, evaluate
from atomjit.program.graph import FLOAT, Counts, Node, is_static, rewrite

_NO_COUNTS = Counts(0, 0, 0)
_FEW, _MORE = Counts(3, 5, 2), Counts(7, 11, 4)


def value_of(node: Node) -> np.ndarray:
    """The value of a node that has no sources."""
    return evaluate(node, NUMPY, _NO_COUNTS, {})


def simplify(output: Node, weights: Mapping[str, np.ndarray] | None = None) -> Node:
    seen: dict[tuple, Node] = {}

    def change(node: Node) -> Node:
        if node.op == "weight" and weights is not None:
            return build.constant(weights[node.attrs["name"]])
        node = _simplified(node)
        # Constants are told apart by identity, so that the graph's form does not depend on the weights' values.
        attrs = tuple((k, repr(v) if np.isscalar(v) or k == "axes" else id(v)) for k, v in node.attrs.items())
        return seen.setdefault((node.op, node.inputs, node.shape, node.dtype, attrs), node)

    return rewrite(output, change)


def _simplified(node: Node) -> Node:
    if not node.inputs:
        return node
    first = node.inputs[0]
    if not node.sources and _fill(node) is None:
        return build.constant(value_of(node))
    if node.op in ("reshape", "transpose", "slice", "take", "stop_gradient") and (fill := _fill(first)) is not None:
        return build.full(node.shape, fill, node.dtype)
    if node.op == "reshape" and first.op == "reshape":
        return build.reshape(first.inputs[0], node.shape)
    if node.op == "take" and node.attrs["axis"] == 0 and (row := _repeated_row(first)) is not None:
        return build.broadcast(row, node.shape)
    if node.op in ("add", "subtract") and first.shape == node.shape and _fill(node.inputs[1]) == 0:
        return first
    if node.op == "add" and node.inputs[1].shape == node.shape and _fill(first) == 0:
        return node.inputs[1]
    if node.op in ("multiply", "divide") and first.shape == node.shape and _fill(node.inputs[1]) == 1:
        return first
    return node


def _fill(node: Node) -> float | None:
    """The literal that fills this node, if one does."""
    while node.op == "broadcast":
        node = node.inputs[0]
    return node.attrs["value"] if node.op == "scalar" and is_static(node.attrs.values()) else None


def is_zero(node: Node) -> bool:
    return _fill(node) == 0


def _repeated_row(node: Node) -> Node | None:
    """The row that a table of floats repeats whatever the counts, like the zero positions that adapters pass."""
    if node.sources != {"counts"} or node.dtype != FLOAT or is_static(node.shape[:1]) or not is_static(node.shape[1:]):
        return None
    rows = np.concatenate([evaluate(node, NUMPY, counts, {}) for counts in (_FEW, _MORE)])
    return build.constant(rows[0]) if len(rows) and (rows == rows[0]).all() else None
