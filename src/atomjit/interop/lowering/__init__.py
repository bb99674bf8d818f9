"""ATen operators in terms of the graph's own. What is not here goes through torch's decompositions."""

from atomjit.interop.lowering import counting, elementwise, indexing, reductions, shapes
from atomjit.interop.lowering.registry import LOWERINGS

__all__ = ["LOWERINGS", "counting", "elementwise", "indexing", "reductions", "shapes"]
