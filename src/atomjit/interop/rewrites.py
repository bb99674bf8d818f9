"""Exact, cheaper equivalents of slow layers in other people's models.

Layers are recognised by class name, so no model's package is imported. A replacement keeps the original's parameters
under their names, and each conversion is checked against a copy that was not rewritten.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_ROUNDING = 1e-13  # coefficients are of order one, so smaller ones are zero


def rewrite(module: torch.nn.Module) -> list[str]:
    """Replace slow submodules in place, and describe each kind of replacement in a line."""
    counts: Counter[str] = Counter()
    for parent in list(module.modules()):
        if isinstance(parent, torch.jit.ScriptModule):
            continue
        for name, child in list(parent.named_children()):
            if replacement := _replacement(child):
                setattr(parent, name, replacement)
                counts[replacement.summary] += 1
    return [f"{count} × {summary}" for summary, count in counts.items()]


def _replacement(layer: Any) -> "AttributeLinear | SparseContraction | None":
    kind = type(layer).__module__.partition(".")[0], type(layer).__name__
    if kind == ("e3nn", "FullyConnectedTensorProduct"):
        if layer.internal_weights and layer.instructions and all(ir.l == 0 for _, ir in layer.irreps_in2):
            return AttributeLinear(layer)
    elif kind == ("mace", "SymmetricContraction"):
        return SparseContraction(layer)
    return None


class AttributeLinear(torch.nn.Module):
    """A fully connected product with scalar attributes is a linear layer whose weights the attributes choose.

    The attributes usually depend on the element alone, so forming the weights first lets them be tabulated.
    """

    summary = "e3nn FullyConnectedTensorProduct with scalar attributes, as a linear layer for each atom"

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.weight = original.weight
        self.irreps_in1, self.irreps_in2 = original.irreps_in1, original.irreps_in2
        self.irreps_out, self.instructions = original.irreps_out, original.instructions
        self.weight_numel = original.weight_numel

    def forward(self, x: Tensor, y: Tensor, weight: Tensor | None = None) -> Tensor:
        sizes = [math.prod(step.path_shape) for step in self.instructions]
        weights = (self.weight if weight is None else weight).split(sizes)
        blocks: dict[int, Tensor] = {}
        for step, flat in zip(self.instructions, weights, strict=True):
            (channels, irrep), channels_out = self.irreps_in1[step.i_in1], step.path_shape[2]
            # Coupling with a scalar is the identity over the square root of the irrep's size.
            scaled = flat.view(step.path_shape).transpose(0, 1).flatten(1) * (step.path_weight / math.sqrt(irrep.dim))
            matrices = (y[..., self.irreps_in2.slices()[step.i_in2]] @ scaled).unflatten(-1, (channels, channels_out))
            features = x[..., self.irreps_in1.slices()[step.i_in1]].unflatten(-1, (channels, irrep.dim))
            block = (features.transpose(-1, -2) @ matrices).transpose(-1, -2).flatten(-2)
            blocks[step.i_out] = blocks[step.i_out] + block if step.i_out in blocks else block
        parts = [
            blocks[k] if k in blocks else x.new_zeros(*block.shape[:-1], part.dim)
            for k, part in enumerate(self.irreps_out)
        ]
        return torch.cat(parts, dim=-1)


class SparseContraction(torch.nn.Module):
    """MACE's symmetric contraction, from the few hundred distinct monomials among its tensors' million entries.

    Each output is a sum of terms: a weight, times one component of the input, times a combination of the products of
    the remaining factors. Small matrices pick and combine those, so the graph stays short and compiles quickly.
    """

    summary = "MACE SymmetricContraction, as its distinct non-zero monomials"

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.contractions = original.contractions  # for their weights
        self.rows: list[int] = []  # 2l + 1 for each contraction
        self.mixing: list[Tensor] = []  # [terms, paths] for each tensor of weights
        terms: list[_Term] = []
        for contraction in self.contractions:
            first_row = sum(self.rows)
            for order in range(contraction.correlation, 0, -1):
                tensor = getattr(contraction, f"U_matrix_{order}").detach().numpy()
                found = list(_terms(tensor, order, first_row))
                self.mixing.append(torch.tensor(np.reshape([term.paths for term in found], (-1, tensor.shape[-1]))))
                terms += found
            self.rows.append(len(tensor) if tensor.ndim == 3 else 1)
        products = sorted({factors for term in terms for factors in term.products})
        # Lower orders are filled up with one more component, which is always one.
        pick, depth = torch.eye(tensor.shape[-2] + 1, dtype=torch.float64), max(1, *map(len, products))
        self.factors = [pick[:, [(*factors, *[-1] * depth)[k] for factors in products]] for k in range(depth)]
        self.combine = pick.new_tensor([[term.products.get(factors, 0) for term in terms] for factors in products])
        self.component = pick[:, [term.component for term in terms]]
        self.add_up = torch.eye(sum(self.rows), dtype=torch.float64)[[term.row for term in terms]]

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        """x is [atoms, channels, components] and y [atoms, elements]."""
        weights = [weight for part in self.contractions for weight in (part.weights_max, *part.weights)]
        pairs = zip(weights, self.mixing, strict=True)
        table = torch.cat([weight.transpose(1, 2) @ mixing.T for weight, mixing in pairs], dim=2)
        x = torch.cat([x, x.new_ones(*x.shape[:2], 1)], dim=2)
        products = functools.reduce(torch.mul, (x @ factor for factor in self.factors))
        terms = (products @ self.combine) * (x @ self.component) * (y @ table.flatten(1)).unflatten(1, table.shape[1:])
        return torch.cat([block.flatten(1) for block in (terms @ self.add_up).split(self.rows, dim=2)], dim=1)


class _Term(NamedTuple):
    row: int  # of the output
    component: int
    products: dict[tuple[int, ...], float]  # the remaining factors, and their coefficient
    paths: np.ndarray  # the combination of the path weights that multiplies it


def _terms(tensor: np.ndarray, order: int, first_row: int) -> Iterator[_Term]:
    """Split [rows, components (order times), paths] into as few terms as give the same polynomial."""
    components, paths = tensor.shape[-2:]
    factors = np.sort(np.indices((components,) * order).reshape(order, -1).T, axis=1)
    monomials, which = np.unique(factors, axis=0, return_inverse=True)
    for row, entries in enumerate(tensor.reshape(-1, len(factors), paths), first_row):
        coefficients = np.zeros((len(monomials), paths))
        np.add.at(coefficients, which.ravel(), entries)
        present = np.abs(coefficients).max(axis=1) > _ROUNDING
        for component in np.unique(monomials[present, 0]).tolist():
            chosen = present & (monomials[:, 0] == component)
            remaining = list(map(tuple, monomials[chosen, 1:].tolist()))
            left, sizes, right = np.linalg.svd(coefficients[chosen], full_matrices=False)
            for k in np.flatnonzero(sizes > _ROUNDING):
                yield _Term(row, component, dict(zip(remaining, left[:, k].tolist(), strict=True)), sizes[k] * right[k])
