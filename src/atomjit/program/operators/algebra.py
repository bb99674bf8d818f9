"""Operators in which the entries along an axis meet."""

from collections.abc import Sequence
from dataclasses import dataclass

from atomjit.kernels.spec import Array
from atomjit.program.backends import Run
from atomjit.program.domains import (
    Domain,
    Reads,
    combined_along,
    reads_of,
    unknown,
)
from atomjit.program.graph import FLOAT, Node, Operator, Shape, common_shape, is_static


def _summed_along(node: Node, axes: Sequence[int]) -> Domain:
    # Some models pool with a dense mask made from the indices. A sum that does take in other rows shows on any probe.
    return unknown(node) if Reads.UNKNOWN in reads_of(node.inputs) else combined_along(node, axes)


@dataclass(frozen=True)
class Reduce(Operator):
    """Keeps each of the axes, with length one."""

    stored_as = "reduce"
    kind: str  # NumPy's name
    axes: tuple[int, ...]

    def shape(self, inputs: Sequence[Node], stated: Shape) -> Shape:
        return tuple(1 if axis in self.axes else dim for axis, dim in enumerate(inputs[0].shape))

    def dtype(self, inputs: Sequence[Node], stated: str) -> str:
        return "int64" if self.kind.startswith("arg") else inputs[0].dtype

    def domain(self, node: Node) -> Domain:
        return _summed_along(node, self.axes) if self.kind == "sum" else combined_along(node, self.axes)

    def evaluate(self, run: Run, node: Node, *values: Array) -> Array:
        axes = self.axes[0] if self.kind.startswith("arg") else self.axes
        return getattr(run.xp, self.kind)(*values, axis=axes, keepdims=True)


@dataclass(frozen=True)
class _Along(Operator):
    axis: int

    def shape(self, inputs: Sequence[Node], stated: Shape) -> Shape:
        return inputs[0].shape

    def domain(self, node: Node) -> Domain:
        # Integers are summed and sorted along rows to make indices, which may well stay within a structure.
        makes_indices = node.inputs[0].dtype != FLOAT and not is_static([node.shape[self.axis]])
        return unknown(node) if makes_indices else combined_along(node, [self.axis])

    def evaluate(self, run: Run, node: Node, *values: Array) -> Array:
        return getattr(run.xp, str(self.stored_as))(*values, axis=self.axis)


class Cumsum(_Along):
    stored_as = "cumsum"


class Cumprod(_Along):
    stored_as = "cumprod"


class Argsort(_Along):
    stored_as = "argsort"

    def dtype(self, inputs: Sequence[Node], stated: str) -> str:
        return "int64"

    def evaluate(self, run: Run, node: Node, *values: Array) -> Array:
        return run.xp.argsort(*values, axis=self.axis, stable=True)


@dataclass(frozen=True)
class Matmul(Operator):
    stored_as = "matmul"

    def shape(self, inputs: Sequence[Node], stated: Shape) -> Shape:
        a, b = (x.shape for x in inputs)
        return (*common_shape(a[:-2], b[:-2]), a[-2], b[-1])

    def domain(self, node: Node) -> Domain:
        return _summed_along(node, [-1])

    def evaluate(self, run: Run, node: Node, *values: Array) -> Array:
        return run.backend.matmul(*values)
