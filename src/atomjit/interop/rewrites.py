"""Exact, cheaper equivalents of slow layers in other people's models.

Layers are recognised by class name, so no model's package is imported. A replacement keeps the original's parameters
under their names, and each conversion is checked against a copy that was not rewritten.
"""

import functools
import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_ROUNDING = 1e-13  # coefficients of order one that differ by less are the same number
_MOST_TERMS = 2000  # a longer polynomial takes XLA too long to compile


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
    elif kind == ("mace", "Contraction"):
        contraction = SparseContraction(layer)
        if all(contraction.polynomials) and sum(map(len, contraction.polynomials)) <= _MOST_TERMS:
            return contraction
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


class _Term(NamedTuple):
    weight: int  # which combination of the path weights multiplies it
    factors: tuple[int, ...]  # components of the input, ascending
    coefficient: float


class SparseContraction(torch.nn.Module):
    """MACE's symmetric contraction, written out as a polynomial in each channel's components.

    Its dense tensors have about 700,000 entries, for about 400 distinct monomials. Written term by term, they fuse into
    loops over the channels with nothing wide in memory, which gathers and matrix products do not.
    """

    summary = "MACE Contraction, as its distinct non-zero monomials"

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.weights_max, self.weights = original.weights_max, original.weights
        self.combinations: list[Tensor] = []  # [combinations, paths] for each order, the highest first
        terms: dict[int, list[_Term]] = {}
        for order in range(original.correlation, 0, -1):
            monomials, coefficients = _symmetrise(getattr(original, f"U_matrix_{order}").detach().numpy(), order)
            rows, columns = np.nonzero(np.abs(coefficients).max(axis=2, initial=0) > _ROUNDING)
            directions, which, scales = _directions(coefficients[rows, columns])
            first = sum(map(len, self.combinations))
            for row, column, index, scale in zip(rows, columns, which, scales, strict=True):
                terms.setdefault(int(row), []).append(_Term(first + index, tuple(monomials[column].tolist()), scale))
            self.combinations.append(torch.from_numpy(directions))
        self.polynomials = [terms.get(row, []) for row in range(len(coefficients))]

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        """x is [atoms, channels, components] and y [atoms, elements]."""
        pairs = zip(self.combinations, (self.weights_max, *self.weights), strict=True)
        table = torch.cat([combination.to(weight) @ weight for combination, weight in pairs], dim=1)
        weights = (y @ table.flatten(1)).unflatten(1, table.shape[1:]).unbind(1)
        components = x.transpose(1, 2).unbind(1)

        @functools.cache
        def monomial(factors: tuple[int, ...]) -> Tensor:
            return components[factors[0]] * monomial(factors[1:]) if factors[1:] else components[factors[0]]

        rows = []
        for polynomial in self.polynomials:
            sums: dict[int, Tensor] = {}
            for weight, factors, coefficient in polynomial:
                term = monomial(factors) if coefficient == 1 else monomial(factors) * coefficient
                sums[weight] = sums[weight] + term if weight in sums else term
            rows.append(functools.reduce(torch.add, (weights[k] * total for k, total in sums.items())))
        return torch.stack(rows, dim=1).transpose(1, 2).flatten(1)


def _symmetrise(tensor: np.ndarray, order: int) -> tuple[np.ndarray, np.ndarray]:
    """Add up the entries of each monomial. Returns factors [monomials, order] and sums [rows, monomials, paths]."""
    components, paths = tensor.shape[-2:]
    factors = np.sort(np.indices((components,) * order).reshape(order, -1).T, axis=1)
    monomials, which = np.unique(factors, axis=0, return_inverse=True)
    entries = tensor.reshape(-1, len(factors), paths)
    coefficients = np.zeros((len(entries), len(monomials), paths))
    np.add.at(coefficients.swapaxes(0, 1), which.ravel(), entries.swapaxes(0, 1))
    return monomials, coefficients


def _directions(vectors: np.ndarray) -> tuple[np.ndarray, list[int], list[float]]:
    """Group parallel vectors. Returns one vector for each group, then every vector's group and multiple of it."""
    directions, which, scales = np.empty((0, vectors.shape[1])), [], []
    for vector in vectors:
        multiples = directions @ vector / np.square(directions).sum(axis=1)
        (matches,) = np.nonzero(np.abs(multiples[:, None] * directions - vector).max(axis=1) < _ROUNDING)
        if len(matches):
            multiple = float(multiples[matches[0]])
            which.append(int(matches[0]))
            scales.append(1.0 if abs(multiple - 1) < _ROUNDING else multiple)
        else:
            which.append(len(directions))
            scales.append(1.0)
            directions = np.vstack([directions, vector])
    return directions, which, scales
