"""Exact, cheaper equivalents of slow layers in other people's models.

Layers are recognised by class name, so no model's package is imported. A replacement keeps the original's parameters
under their names, and each conversion is checked against a copy that was not rewritten.
"""

import math
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from atomjit.interop.whole import ChannelPolynomial
from atomjit.kernels.spec import Monomial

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
    """MACE's symmetric contraction, from the few hundred distinct monomials among its tensors' million entries."""

    summary = "MACE SymmetricContraction, as its distinct non-zero monomials"

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.contractions = original.contractions  # for their weights
        self.polynomials = torch.nn.ModuleList()
        self.mixing: list[Tensor] = []  # [monomials, paths of every order] for each contraction
        for contraction in self.contractions:
            orders = range(contraction.correlation, 0, -1)
            tensors = [getattr(contraction, f"U_matrix_{order}").detach().numpy() for order in orders]
            found = [_monomials(tensor, order) for tensor, order in zip(tensors, orders, strict=True)]
            monomials = [monomial for part, _ in found for monomial in part]
            places = sorted(range(len(monomials)), key=monomials.__getitem__)
            rows = len(tensors[-1]) if tensors[-1].ndim == 3 else 1
            self.polynomials.append(ChannelPolynomial([monomials[k] for k in places], rows))
            self.mixing.append(torch.block_diag(*(torch.tensor(paths) for _, paths in found))[places])

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        """x is [atoms, channels, components] and y [atoms, elements]."""
        blocks = []
        for part, polynomial, mixing in zip(self.contractions, self.polynomials, self.mixing, strict=True):
            table = mixing @ torch.cat([part.weights_max, *part.weights], dim=1)  # [elements, monomials, channels]
            coefficients = (y @ table.flatten(1)).unflatten(1, table.shape[1:])
            blocks.append(polynomial(coefficients, x.transpose(1, 2)).transpose(1, 2).flatten(1))
        return torch.cat(blocks, dim=1)


def _monomials(tensor: np.ndarray, order: int) -> tuple[list[Monomial], np.ndarray]:
    """Those of [rows, components (order times), paths] that are not zero, and each one's share in every path."""
    components, paths = tensor.shape[-2:]
    factors = np.sort(np.indices((components,) * order).reshape(order, -1).T, axis=1)
    distinct, which = np.unique(factors, axis=0, return_inverse=True)
    by_row = tensor.reshape(-1, len(factors), paths)
    shares = np.zeros((len(by_row), len(distinct), paths))
    np.add.at(shares.swapaxes(0, 1), which.ravel(), by_row.swapaxes(0, 1))
    present = np.abs(shares).max(axis=2) > _ROUNDING
    present[0, 0] = True  # a polynomial needs a monomial, even where no path reaches its output
    return [(row, tuple(distinct[k].tolist())) for row, k in np.argwhere(present).tolist()], shares[present]
