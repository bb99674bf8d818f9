"""What the passes make for lines: arrays [rows, channels] of atoms, edges or triplets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from atomjit.kernels.spec import Array
from atomjit.kernels.table import Table
from atomjit.program.backends import Run
from atomjit.program.domains import Domain, computed
from atomjit.program.graph import FLOAT, Node, Operator, Shape
from atomjit.program.operators.elementwise import Elementwise


class Truth(Elementwise):
    """A comparison that gives the number one or zero."""

    def dtype(self, inputs: Sequence[Node], stated: str) -> str:
        return FLOAT


@dataclass(frozen=True, eq=False)
class Linear(Operator):
    """A line times a matrix. If there are several, a second input picks each row's."""

    matrices: np.ndarray  # [choices, depth, width]

    def shape(self, inputs: Sequence[Node], stated: Shape) -> Shape:
        return inputs[0].shape[0], self.matrices.shape[2]

    def domain(self, node: Node) -> Domain:
        return node.inputs[0].domain.also(node.inputs[-1].domain.reads)

    def evaluate(self, run: Run, node: Node, *values: Array) -> Array:
        return (values[0][:, None] @ self.matrices[values[1]])[:, 0] if values[1:] else values[0] @ self.matrices[0]


@dataclass(frozen=True, eq=False)
class Term(Operator):
    """The coefficients of one term of a polynomial. Its input picks each row's element."""

    coefficients: np.ndarray  # [elements or 1, terms, channels]
    term: int

    def shape(self, inputs: Sequence[Node], stated: Shape) -> Shape:
        return inputs[0].shape[0], self.coefficients.shape[2]

    def dtype(self, inputs: Sequence[Node], stated: str) -> str:
        return FLOAT

    def domain(self, node: Node) -> Domain:
        return node.inputs[0].domain

    def evaluate(self, run: Run, node: Node, *values: Array) -> Array:
        return self.coefficients[values[0] * (len(self.coefficients) > 1), self.term]


@dataclass(frozen=True, eq=False)
class Tabulated(Operator):
    """A function of a line of distances."""

    table: Table

    def identity(self) -> Any:
        return self

    def shape(self, inputs: Sequence[Node], stated: Shape) -> Shape:
        return inputs[0].shape[0], self.table.coefficients.shape[2]

    def domain(self, node: Node) -> Domain:
        return computed(node)

    def evaluate(self, run: Run, node: Node, *values: Array) -> Array:
        return self.table(values[0][:, 0])
