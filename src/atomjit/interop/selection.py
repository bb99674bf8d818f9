"""Rows chosen by value, while a module is traced.

A selection is given a length of its own: a prime that divides no other, and changes from trace to trace. Every axis
that holds its rows can then be told by its length, even one made by `torch.zeros(len(rows))`; and a number that Python
works out from that length fits no formula in the counts, so it is refused. `masking` then puts all the rows back.
"""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from itertools import count

import numpy as np

from atomjit.program import build
from atomjit.program.graph import Node, Operator, ordered
from atomjit.program.operators import Constant, Input, Reshape, StopGradient

_SHORTEST = 67  # below this, primes are likely to divide a model's own widths


@dataclass(frozen=True)
class Selected(Operator):
    """The positions of a flat mask's true entries."""


@dataclass(frozen=True)
class Coordinate(Operator):
    """Of a `Selected` and its mask before flattening: where those entries lie along one axis."""

    axis: int


class Selections:
    def __init__(self, nodes_so_far: Callable[[], Iterable[Node]]) -> None:
        self.by_length: dict[int, Node] = {}
        self._nodes_so_far = nodes_so_far
        self._by_mask: dict[int, Node] = {}
        self._numbers: dict[Node, int] = {}
        self._expressions: dict[Hashable, int] = {}

    def coordinates(self, mask: Node) -> list[Node]:
        """As `torch.where(mask)`. A mask that is written out twice gives one selection."""
        mask = build.cast(mask, "bool")
        flat = build.reshape(mask, (math.prod(mask.shape),))
        if (key := self._number(flat)) not in self._by_mask:
            length = self._new_length(flat)
            self._by_mask[key] = self.by_length[length] = Node(Selected(), (flat,), (length,), "int64")
        rows = self._by_mask[key]
        if len(mask.shape) == 1:
            return [rows]
        return [Node(Coordinate(axis), (rows, mask), rows.shape, "int64") for axis in range(len(mask.shape))]

    def within(self, shape: Iterable[int]) -> set[int]:
        """The lengths of the selections whose rows lie in this shape."""
        return {length for dim in shape for length in self.by_length if dim and dim % length == 0}

    def _new_length(self, mask: Node) -> int:
        nodes, (size,) = [*self._nodes_so_far(), mask], mask.shape
        dims = {dim for node in nodes for dim in node.shape if dim}
        random = np.random.default_rng([dim for node in nodes if isinstance(node.op, Input) for dim in node.shape])
        # Shorter than the mask where there is room, so that slicing other rows by this length shows.
        start = int((size // 2 if size > 2 * _SHORTEST else 3 * _SHORTEST) * random.uniform(1, 1.4))
        primes = (n for n in count(start) if all(n % k for k in range(2, math.isqrt(n) + 1)))
        return next(n for n in primes if n not in self.by_length and all(dim % n for dim in dims))

    def _number(self, output: Node) -> int:
        """Equal for equal expressions."""
        for node in ordered(output, known=self._numbers.__contains__):
            inputs = tuple(self._numbers[x] for x in node.inputs)
            what = node.op.form() if isinstance(node.op, Constant) else node.op.identity()
            if isinstance(node.op, StopGradient):
                self._numbers[node] = inputs[0]
            elif isinstance(node.op, Reshape) and node.shape == (source := _unshaped(node)).shape:
                self._numbers[node] = self._numbers[source]
            else:
                key = what, inputs, node.shape, node.dtype
                self._numbers[node] = self._expressions.setdefault(key, len(self._expressions))
        return self._numbers[output]


def _unshaped(node: Node) -> Node:
    while isinstance(node.op, Reshape):
        node = node.inputs[0]
    return node
