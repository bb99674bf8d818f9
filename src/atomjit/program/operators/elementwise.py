"""Operators on each entry alone, with NumPy's broadcasting."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from atomjit.kernels.spec import Array
from atomjit.program.backends import Run
from atomjit.program.domains import (
    Domain,
    Kind,
    Pointer,
    Reads,
    Rows,
    across_the_batch,
    computed,
    row_by_row,
)
from atomjit.program.graph import FLOAT, STRUCTURES, Node, Operator, Shape, common_shape
from atomjit.program.operators.arranging import Reshape, Slice
from atomjit.program.operators.leaves import Input, Iota, Scalar

COMPARISONS = {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}
_PREDICATES = COMPARISONS | {"isnan", "isinf"}
_SPECIAL = {"sigmoid", "erf", "erfc"}  # NumPy and JAX know all the others by these names
FUNCTIONS = _PREDICATES | _SPECIAL | {
    "add", "subtract", "multiply", "divide", "floor_divide", "remainder", "fmod", "power", "maximum", "minimum",
    "arctan2", "bitwise_and", "bitwise_or", "bitwise_xor", "invert", "where", "negative", "sign", "exp", "expm1",
    "log", "log1p", "sqrt", "sin", "cos", "tan", "arcsin", "arccos", "arctan", "sinh", "cosh", "tanh", "arcsinh",
    "arccosh", "arctanh", "floor", "ceil", "rint", "trunc",
}  # fmt: skip


def is_below(offset: Node, stride: int) -> bool:
    """Whether an integer surely lies in range(stride). These are the forms that indexing is lowered to."""
    match offset:
        case Node(Scalar(int(value))):
            return 0 <= value < stride
        case Node(Elementwise("remainder"), (_, Node(Scalar(int(length))))) | Node(Iota(), _, (int(length),)):
            return 0 < length <= stride
        case Node(Reshape(), (inner,)):
            return is_below(inner, stride)
    return False


def is_ptr_difference(node: Node) -> bool:
    """Whether this is ptr[1:] - ptr[:-1], the number of atoms in each structure."""
    match node:
        case Node(
            Elementwise("subtract"), (Node(Slice(0, 1, 1), (ptr,)) as ends, Node(Slice(0, 0, 1), (same,)) as starts)
        ):
            whole = ends.shape == starts.shape and node.shape in ((STRUCTURES,), _one_fewer(ptr))
            return whole and ptr.op == same.op == Input("ptr")
    return False


def _one_fewer(vector: Node) -> Shape:
    return tuple(dim - 1 for dim in vector.shape if isinstance(dim, int))


@dataclass(frozen=True)
class Elementwise(Operator):
    function: str  # one of FUNCTIONS

    def stored(self) -> tuple[str, dict[str, Any]]:
        return self.function, {}

    def shape(self, inputs: Sequence[Node], stated: Shape) -> Shape:
        return common_shape(*(x.shape for x in inputs))

    def dtype(self, inputs: Sequence[Node], stated: str) -> str:
        return "bool" if self.function in _PREDICATES else inputs[-1].dtype

    def domain(self, node: Node) -> Domain:
        if node.shape == (STRUCTURES,) and is_ptr_difference(node):
            return Domain(Rows(Kind.STRUCTURE, 0), Reads.STRUCTURE)
        pointers = [x.domain.pointer for x in node.inputs]
        match self.function, pointers, [x.op for x in node.inputs]:
            case "multiply", [Pointer() as pointer, None], [_, Scalar(int(factor))] if factor > 0:
                return replace(row_by_row(node), pointer=pointer._replace(stride=pointer.stride * factor))
            case "add", [Pointer() as pointer, None], _ if is_below(node.inputs[1], pointer.stride):
                return replace(row_by_row(node), pointer=pointer)
            case function, [Pointer() as a, Pointer() as b], _ if function in COMPARISONS and a[:2] == b[:2]:
                return row_by_row(node).also(Reads.STRUCTURE)
        return computed(node)

    def evaluate(self, run: Run, node: Node, *values: Array) -> Array:
        match self.function, node.inputs[-1].op:
            case "power", Scalar(int(exponent) | float(exponent)) if float(exponent).is_integer():
                return run.xp.asarray(values[0]) ** int(exponent)  # a few products, with a finite gradient at zero
        function = run.backend.special(self.function) if self.function in _SPECIAL else getattr(run.xp, self.function)
        return function(*values)


@dataclass(frozen=True)
class Cast(Operator):
    stored_as = "cast"

    def shape(self, inputs: Sequence[Node], stated: Shape) -> Shape:
        return inputs[0].shape

    def dtype(self, inputs: Sequence[Node], stated: str) -> str:
        return stated

    def domain(self, node: Node) -> Domain:
        domain = node.inputs[0].domain
        return across_the_batch(node) if domain.pointer and node.dtype in (FLOAT, "bool") else domain

    def evaluate(self, run: Run, node: Node, *values: Array) -> Array:
        return values[0]


@dataclass(frozen=True)
class StopGradient(Operator):
    stored_as = "stop_gradient"

    def shape(self, inputs: Sequence[Node], stated: Shape) -> Shape:
        return inputs[0].shape

    def domain(self, node: Node) -> Domain:
        return node.inputs[0].domain

    def evaluate(self, run: Run, node: Node, *values: Array) -> Array:
        return run.backend.stop_gradient(*values)
