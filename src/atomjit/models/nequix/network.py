"""The Nequix network. Features are a list with one [atoms, 2l + 1, channels] tensor for each degree l."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from e3nn import o3
from torch import Tensor, nn
from torch.nn.functional import one_hot, silu

from atomjit.interop.whole import ChannelProduct
from atomjit.kernels.spec import FlatPath
from atomjit.models.built import species_table


@dataclass(frozen=True)
class Architecture:
    numbers: tuple[int, ...]  # atomic numbers, ascending
    cutoff: float  # Å
    channels: tuple[int, ...]  # of the hidden features, by degree
    harmonic_degree: int
    layers: int
    radial_sizes: tuple[int, ...]  # the basis, then the radial network's hidden layers
    envelope_power: float
    mean_neighbours: float
    layer_norm: bool
    skip_by_element: bool
    scale: float  # eV
    shift: float  # eV


class Nequix(nn.Module):
    """Per-atom energies in eV. It is built in float64, with zero weights for a checkpoint to fill."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        elements, hidden = len(architecture.numbers), architecture.channels
        widths = [(elements,), *[hidden] * (architecture.layers - 1), hidden[:1]]
        self.layers = nn.ModuleList(Interaction(architecture, *pair) for pair in pairwise(widths))
        self.readout = Linear(hidden[:1], (1,))
        self.species = nn.Buffer(species_table(architecture.numbers))
        self.isolated_energies = nn.Buffer(torch.zeros(elements, dtype=torch.float64))

    def forward(self, data: Any) -> Tensor:
        architecture = self.architecture
        species = self.species[data.z]
        degrees = list(range(architecture.harmonic_degree + 1))
        harmonics = o3.spherical_harmonics(degrees, data.edge_vec, normalize=True, normalization="component")
        basis = _radial_basis(torch.linalg.vector_norm(data.edge_vec, dim=1, keepdim=True), architecture)
        features = [one_hot(species, len(architecture.numbers)).to(basis.dtype)[:, None, :]]
        for layer in self.layers:
            features = layer(features, species, data.edge_index, harmonics, basis)
        learnt = self.readout(features)[0][:, 0, 0] * architecture.scale
        return learnt + (self.isolated_energies + architecture.shift)[species]


class Interaction(nn.Module):
    """Convolution plus a skip connection, normalised, then gated."""

    def __init__(self, architecture: Architecture, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> None:
        super().__init__()
        self.outputs = outputs
        with_gates = (sum(outputs), *outputs[1:])  # one more scalar for each channel of higher degree
        paths, self.messages = _paths(architecture, inputs, len(outputs))
        self.product = ChannelProduct(paths)
        self.radial = _zeros(*pairwise((*architecture.radial_sizes, sum(self.messages))))
        self.before = Linear(inputs, inputs)
        self.after = Linear(self.messages, with_gates)
        self.skip = Linear(inputs, with_gates, len(architecture.numbers) if architecture.skip_by_element else None)
        self.gains = _zeros(*[(channels,) for channels in with_gates if architecture.layer_norm])
        self.activation_scale = _activation_scale()

    def forward(
        self, features: list[Tensor], species: Tensor, edge_index: Tensor, harmonics: Tensor, basis: Tensor
    ) -> list[Tensor]:
        updated = self.after(self._convolve(self.before(features), edge_index, harmonics, basis))
        for degree, block in enumerate(self.skip(features, species)):
            updated[degree] = updated[degree] + block
        if self.gains:
            updated = self._normalise(updated)
        scalars, *gates = (silu(updated[0]) * self.activation_scale).split(self.outputs, dim=2)
        return [scalars, *(block * gate for block, gate in zip(updated[1:], gates, strict=True))]

    def _convolve(self, features: list[Tensor], edge_index: Tensor, harmonics: Tensor, basis: Tensor) -> list[Tensor]:
        senders, receivers = edge_index
        *hidden, last = self.radial
        for weight in hidden:
            basis = silu(basis @ weight)
        flat = torch.cat([block.transpose(1, 2).flatten(1) for block in features], dim=1)
        messages = self.product(flat[senders], harmonics, basis @ last)
        summed = messages.new_zeros(flat.shape[0], messages.shape[1]).index_add(0, receivers, messages)
        blocks = summed.split(_block_sizes(self.messages), dim=1)
        return [block.unflatten(1, (-1, 2 * degree + 1)).transpose(1, 2) for degree, block in enumerate(blocks)]

    def _normalise(self, features: list[Tensor]) -> list[Tensor]:
        squares = [block.square().sum((1, 2), keepdim=True) / block.shape[1] ** 2 for block in features]
        factor = torch.rsqrt(functools.reduce(torch.add, squares) / len(features) + 1e-12)
        return [block * gain * factor for block, gain in zip(features, self.gains, strict=True)]


class Linear(nn.Module):
    """Mixes channels within each degree that both sides have, with weights for each element if asked."""

    def __init__(self, inputs: Sequence[int], outputs: Sequence[int], elements: int | None = None) -> None:
        super().__init__()
        leading = () if elements is None else (elements,)
        self.weights = _zeros(*[(*leading, *shape) for shape in zip(inputs, outputs, strict=False)])

    def forward(self, features: list[Tensor], species: Tensor | None = None) -> list[Tensor]:
        scaled = [weight / math.sqrt(weight.shape[-2]) for weight in self.weights]
        return [
            block @ (weight if weight.dim() == 2 else weight[species])
            for block, weight in zip(features, scaled, strict=False)
        ]


def _zeros(*shapes: tuple[int, ...]) -> nn.ParameterList:
    return nn.ParameterList(torch.zeros(shape, dtype=torch.float64) for shape in shapes)


def _block_sizes(channels: Sequence[int]) -> list[int]:
    return [count * (2 * degree + 1) for degree, count in enumerate(channels)]


def _paths(architecture: Architecture, inputs: Sequence[int], degrees: int) -> tuple[list[FlatPath], tuple[int, ...]]:
    """Every product that keeps parity, in the order of the radial weights, and the channels it gives each degree."""
    starts = [0, *accumulate(_block_sizes(inputs))]
    paths, channels = [], [0] * degrees
    for out in range(degrees):
        for degree, count in enumerate(inputs):
            for harmonic in range(abs(out - degree), min(out + degree, architecture.harmonic_degree) + 1, 2):
                coefficients = o3.wigner_3j(degree, harmonic, out, dtype=torch.float64).numpy()
                scale = math.sqrt((2 * out + 1) / architecture.mean_neighbours)
                offsets = starts[degree], harmonic**2, sum(channels), sum(_block_sizes(channels))
                paths.append(FlatPath(count, *offsets, coefficients * scale))
                channels[out] += count
    return paths, tuple(channels)


def _radial_basis(lengths: Tensor, architecture: Architecture) -> Tensor:
    """Bessel functions under a polynomial envelope that reaches zero at the cutoff: [edges, 1] to [edges, basis]."""
    x, p = lengths / architecture.cutoff, architecture.envelope_power
    orders = torch.arange(1, architecture.radial_sizes[0] + 1, dtype=x.dtype, device=x.device)
    envelope = 1 - x**p * ((p + 1) * (p + 2) / 2 - x * (p * (p + 2) - x * (p * (p + 1) / 2)))
    return torch.sin(math.pi * orders * x) * (2 / architecture.cutoff * torch.where(x < 1, envelope, 0.0) / lengths)


@functools.cache
def _activation_scale() -> float:
    """Gives SiLU a unit second moment over evenly spaced normal quantiles, as the weights were trained with."""
    quantiles = torch.special.ndtri(torch.linspace(0, 1, 1_000_003, dtype=torch.float64)[1:-1])
    return float(silu(quantiles).square().mean().rsqrt())
