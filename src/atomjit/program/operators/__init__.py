"""The graph's operators. To add one, subclass `Operator` here: an export then stores it under its `stored_as`."""

from typing import Any

from atomjit.program.graph import Operator
from atomjit.program.operators.algebra import Argsort, Cumprod, Cumsum, Matmul, Reduce
from atomjit.program.operators.arranging import Broadcast, Concat, Reshape, Slice, Transpose, Update
from atomjit.program.operators.elementwise import FUNCTIONS, Cast, Elementwise, StopGradient
from atomjit.program.operators.equivariant import Polynomial, Product
from atomjit.program.operators.indexing import Scatter, Species, Take
from atomjit.program.operators.leaves import Constant, Input, Iota, Scalar, Weight
from atomjit.program.operators.structure import FirstStructure

__all__ = [
    "Argsort", "Broadcast", "Cast", "Concat", "Constant", "Cumprod", "Cumsum", "Elementwise", "FirstStructure", "Input",
    "Iota", "Matmul", "Polynomial", "Product", "Reduce", "Reshape", "Scalar", "Scatter", "Slice", "Species",
    "StopGradient", "Take", "Transpose", "Update", "Weight", "restore",
]  # fmt: skip

_STORED: dict[str, Any] = {kind.stored_as: kind for kind in globals().values() if getattr(kind, "stored_as", None)}


def restore(name: str, attributes: dict[str, Any]) -> Operator:
    """The inverse of `Operator.stored`."""
    if name in FUNCTIONS:
        return Elementwise(name, **attributes)
    if name not in _STORED:
        raise ValueError(f"the operator {name!r}")
    return _STORED[name](**attributes)
