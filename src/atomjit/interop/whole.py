"""Modules that capture records as one operator, instead of following their arithmetic."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from atomjit.kernels.spec import FlatPath, Monomial
from atomjit.program import build
from atomjit.program.graph import Node
from atomjit.program.operators import FirstStructure, Polynomial, Product
from atomjit.program.operators.equivariant import assemble_product, sum_monomials


class Whole(torch.nn.Module):
    operator: Callable[..., Node]

    def forward(self, *inputs: Tensor) -> Tensor:
        # Capture is a torch function mode, and takes the call from here.
        if torch.overrides.has_torch_function(inputs):
            return torch.overrides.handle_torch_function(Whole.forward, inputs, self, *inputs)
        return self.compute(functools.partial(torch.tensor, dtype=inputs[0].dtype, device=inputs[0].device), *inputs)

    def compute(self, like: functools.partial, *inputs: Tensor) -> Tensor:
        raise NotImplementedError


class ChannelProduct(Whole):
    """product(x, y, w) on [edges, width] tensors: x and the result in e3nn's flat layout, w by path and channel."""

    operator: Product

    def __init__(self, paths: Sequence[FlatPath], width: int | None = None) -> None:
        super().__init__()
        self.operator = Product(tuple(paths))
        self.width = width or max(path.out_offset + path.channels * path.coefficients.shape[2] for path in paths)

    def compute(self, like: functools.partial, *inputs: Tensor) -> Tensor:
        x, y, w = inputs
        return assemble_product(torch, self.operator.paths, self.width, x, y, w, like, torch.matmul)


class ChannelPolynomial(Whole):
    """polynomial(coefficients, x), as the operator of that name."""

    operator: Polynomial

    def __init__(self, monomials: Sequence[Monomial], rows: int) -> None:
        super().__init__()
        self.operator = Polynomial(tuple(monomials), rows)

    def compute(self, like: functools.partial, *inputs: Tensor) -> Tensor:
        coefficients, x = inputs
        return sum_monomials(self.operator.monomials, self.operator.rows, coefficients, x, like, torch.matmul)


class OnlyStructure(Whole):
    """From [structures, ...] to [...]. The program that uses it runs one structure a step."""

    operator = FirstStructure()

    def compute(self, like: functools.partial, *inputs: Tensor) -> Tensor:
        return inputs[0][0].clone()


class ChosenProduct(Whole):
    """x @ matrices[index], for x of [rows, k, features], without a copy of a matrix for every row."""

    def __init__(self) -> None:
        super().__init__()
        self.operator = lambda x, matrices, index, shape: build.matmul(x, build.take(matrices, index))

    def compute(self, like: functools.partial, *inputs: Tensor) -> Tensor:
        x, matrices, index = inputs
        result = x.new_zeros(*x.shape[:2], matrices.shape[2])
        for k, matrix in enumerate(matrices):
            result[index == k] = x[index == k] @ matrix
        return result
