"""The two operators of equivariant networks that are captured whole, because their sparsity would be lost otherwise."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from atomjit.kernels.spec import Array, FlatPath, Monomial
from atomjit.program.backends import Run
from atomjit.program.domains import (
    Domain,
    computed,
)
from atomjit.program.graph import Node, Operator, Shape, with_dim


def assemble_product(
    xp: Any, paths: Sequence[FlatPath], width: int, x: Array, y: Array, w: Array, like: Any, matmul: Any
) -> Array:
    """In NumPy, JAX or torch. `like` turns a NumPy array into one of x's kind."""
    blocks: dict[int, Array] = {}
    for path in paths:
        (rows_x, rows_y, rows_out), edges, channels = path.coefficients.shape, len(x), path.channels
        features = x[:, path.x_offset : path.x_offset + channels * rows_x].reshape(edges, channels, rows_x)
        coefficients = like(path.coefficients.transpose(1, 0, 2).reshape(rows_y, -1))
        coupling = matmul(y[:, path.y_offset : path.y_offset + rows_y], coefficients).reshape(edges, rows_x, rows_out)
        weighted = features * w[:, path.w_offset : path.w_offset + channels, None]
        block = matmul(weighted, coupling).reshape(edges, channels * rows_out)
        blocks[path.out_offset] = blocks[path.out_offset] + block if path.out_offset in blocks else block
    parts, end = [], 0
    for offset, block in sorted(blocks.items()):
        parts += [like(np.zeros((len(x), offset - end))), block]
        end = offset + block.shape[1]
    return xp.concatenate([*parts, like(np.zeros((len(x), width - end)))], axis=1)


def sum_monomials(
    monomials: Sequence[Monomial], rows: int, coefficients: Array, x: Array, like: Any, matmul: Any
) -> Array:
    """In NumPy, JAX or torch. Small matrices pick the factors, since the gradient of a gather is a slow scatter."""
    pick = np.eye(x.shape[1])
    terms = coefficients
    for depth in range(max(len(factors) for _, factors in monomials)):
        present = np.array([depth < len(factors) for _, factors in monomials])[:, None]
        chosen = pick[[factors[min(depth, len(factors) - 1)] for _, factors in monomials]] * present
        terms = terms * (matmul(like(chosen), x) + like(1.0 - present))
    return matmul(like(np.eye(rows)[:, [row for row, _ in monomials]]), terms)


@dataclass(frozen=True, eq=False)
class Product(Operator):
    """The channel-wise tensor product of x, y and w, each [rows, width] in e3nn's flat layout."""

    stored_as = "product"
    paths: tuple[FlatPath, ...]

    def form(self) -> Any:
        return [{**vars(path), "coefficients": path.coefficients.tolist()} for path in self.paths]

    def domain(self, node: Node) -> Domain:
        return computed(node)

    def evaluate(self, run: Run, node: Node, *values: Array) -> Array:
        like = functools.partial(np.asarray, dtype=values[0].dtype)
        x, y, w = values
        return assemble_product(run.xp, self.paths, node.shape[1], x, y, w, like, run.backend.matmul)


@dataclass(frozen=True)
class Polynomial(Operator):
    """A sparse polynomial for each atom and channel, as in MACE's symmetric contraction.

    Its inputs are the coefficients [atoms, monomials, channels], then the variables [atoms, rows, channels] in one or
    more blocks, whose rows are numbered on through them.
    """

    stored_as = "polynomial"
    since = 2
    monomials: tuple[Monomial, ...]
    rows: int

    def shape(self, inputs: Sequence[Node], stated: Shape) -> Shape:
        return with_dim(inputs[1].shape, 1, self.rows)

    def domain(self, node: Node) -> Domain:
        return computed(node)

    def evaluate(self, run: Run, node: Node, *values: Array) -> Array:
        like = functools.partial(np.asarray, dtype=values[0].dtype)
        x = run.xp.concatenate(values[1:], axis=1)
        return sum_monomials(self.monomials, self.rows, values[0], x, like, run.backend.matmul)
