"""What the passes make for the kernels. The network runs these, so they have no evaluation of their own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from atomjit.kernels.adjoint import Pair
from atomjit.kernels.spec import Array, Spec
from atomjit.kernels.table import Table
from atomjit.program.backends import Run
from atomjit.program.domains import (
    Domain,
    Kind,
    Reads,
    Rows,
    reads_of,
    rows_in,
)
from atomjit.program.graph import FLOAT, Dim, Node, Operator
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
class RowKernel(Fused):
    """Gives a list of matrices. Its inputs are the routine's indices, then its arrays."""

    routines: Pair
    constants: tuple[np.ndarray, ...]
    lengths: tuple[Dim, ...]  # of what each index picks from; the first is that of the kernel's own rows
    result_lengths: tuple[Dim, ...]

    def form(self) -> Any:
        return self.routines, self.lengths, self.result_lengths


@dataclass(frozen=True)
class Item(Operator):
    """One of a kernel's blocks."""

    index: int

    def domain(self, node: Node) -> Domain:
        return Domain(rows_in(node.shape), node.inputs[0].domain.reads)

    def evaluate(self, run: Run, node: Node, *values: Array) -> Array:
        return values[0][self.index]
