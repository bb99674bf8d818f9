"""The operator of models whose weights depend on the structure."""

from collections.abc import Sequence
from dataclasses import dataclass

from atomjit.kernels.spec import Array
from atomjit.program.backends import Run
from atomjit.program.domains import Domain, Reads, reads_of
from atomjit.program.graph import Node, Operator, Shape


@dataclass(frozen=True)
class FirstStructure(Operator):
    """Of a value with a row for each structure, the first row. A program with this is padded, but never batched."""

    stored_as = "first_structure"
    since = 3

    def shape(self, inputs: Sequence[Node], stated: Shape) -> Shape:
        return inputs[0].shape[1:]

    def domain(self, node: Node) -> Domain:
        return Domain(None, reads_of(node.inputs) | Reads.STRUCTURE)

    def evaluate(self, run: Run, node: Node, *values: Array) -> Array:
        return values[0][0]
