"""Sums over pairs of an atom's edges, as two sums over edges: the addition theorem of the spherical harmonics."""

import math
from collections.abc import Sequence

import torch


def harmonics(directions: torch.Tensor, degree: int) -> torch.Tensor:
    """[edges, (degree + 1)²], ordered by l. For each l, two unit vectors' dot product of these is P_l(cos angle)."""
    x, y, z = directions.unbind(1)
    blocks: list[list[torch.Tensor]] = [[] for _ in range(degree + 1)]
    cosine, sine = torch.ones_like(x), torch.zeros_like(x)  # the parts of (x + iy)^m
    for m in range(degree + 1):
        below, polar = torch.zeros_like(z), torch.full_like(z, math.prod(range(1, 2 * m, 2)))  # d^m P_l / dz^m
        for n in range(m, degree + 1):
            scaled = polar * math.sqrt((2 if m else 1) * math.factorial(n - m) / math.factorial(n + m))
            blocks[n] += [scaled * cosine, scaled * sine] if m else [scaled]
            below, polar = polar, ((2 * n + 1) * z * polar - (n + m) * below) / (n - m + 1)
        cosine, sine = x * cosine - y * sine, x * sine + y * cosine
    return torch.stack([column for block in blocks for column in block], dim=1)


class LegendreSums(torch.nn.Module):
    """For each edge and channel, the sum of weight × P_l(cos angle) over the other edges of its receiver."""

    def __init__(self, degrees: Sequence[int]) -> None:
        """`degrees` has each channel's l."""
        super().__init__()
        self.degree = max(degrees)
        terms = [(channel, n * n + m) for channel, n in enumerate(degrees) for m in range(2 * n + 1)]
        channels, columns = torch.tensor(terms).T
        # Matrices that copy each channel, and each harmonic, to the terms that it is in.
        self.channels = torch.nn.Buffer(torch.eye(len(degrees))[:, channels])
        self.columns = torch.nn.Buffer(torch.eye((self.degree + 1) ** 2)[:, columns])

    def angular(self, directions: torch.Tensor) -> torch.Tensor:
        """What `forward` needs of the edges' unit vectors, which layers can share."""
        return harmonics(directions, self.degree) @ self.columns

    def forward(
        self, weights: torch.Tensor, angular: torch.Tensor, receivers: torch.Tensor, atoms: int
    ) -> torch.Tensor:
        terms = (weights @ self.channels) * angular
        moments = terms.new_zeros(atoms, terms.shape[1]).index_add(0, receivers, terms)
        return (moments[receivers] * angular) @ self.channels.T - weights  # its pair with itself has P_l(1) = 1
