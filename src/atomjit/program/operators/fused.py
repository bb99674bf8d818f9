"""What the passes make for the kernels. The network runs these, so they have no evaluation of their own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from atomjit.kernels.spec import Array, Atomwise, Spec
from atomjit.kernels.table import Table
from atomjit.program.backends import Run
from atomjit.program.domains import (
    Domain,
    Kind,
    Reads,
    Rows,
    reads_of,
)
from atomjit.program.graph import FLOAT, Node, Operator
from atomjit.program.radial import PairRadial


@dataclass(frozen=True, eq=False)
class Fused(Operator):
    def identity(self) -> Any:
        return self

    def dtype(self, inputs: Sequence[Node], stated: str) -> str:
        return FLOAT

    def domain(self, node: Node) -> Domain:
        return Domain(Rows(Kind.ATOM, 0), reads_of(node.inputs) | Reads.STRUCTURE)


@dataclass(frozen=True, eq=False)
class Convolve(Fused):
    """Gives a list of blocks. Its inputs are x's blocks, then the edge vectors if tabulated, else y and w."""

    spec: Spec
    mixing: tuple[np.ndarray, ...]
    table: Table | PairRadial | None
    is_sum: bool = False  # it stands for plain sums over neighbours, not for a layer of the model

    def form(self) -> Any:
        return self.spec


@dataclass(frozen=True, eq=False)
class Layers(Fused):
    """Gives a list of blocks. Its inputs are the atoms' species, then one for each of the spec's input steps."""

    spec: Atomwise
    constants: tuple[np.ndarray, ...]

    def form(self) -> Any:
        return self.spec


@dataclass(frozen=True)
class Item(Operator):
    """One of a kernel's blocks."""

    index: int

    def domain(self, node: Node) -> Domain:
        return node.inputs[0].domain

    def evaluate(self, run: Run, node: Node, *values: Array) -> Array:
        return values[0][self.index]
