"""matgl's TensorNet, with its own weights and layers, on 9 numbers a channel instead of three 3×3 matrices.

A tensor is three blocks of [rows, components, channels]: the mean of its diagonal; the axial vector of its
antisymmetric part; and xx, yy, xy, xz and yz of its traceless symmetric part.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from matgl.utils.cutoff import cosine_cutoff

Blocks = list[torch.Tensor]
Matrix = list[list[torch.Tensor]]  # 3×3, of [rows, channels]


class TensorNet(torch.nn.Module):
    """Until matgl 2.2 the embedding took an atom's edges as pointing to it. Since then they point `outward`."""

    def __init__(self, model: Any, outward: bool) -> None:
        super().__init__()
        self.model, self.outward = model, outward

    def forward(self, species: torch.Tensor, data: Any) -> torch.Tensor:
        model = self.model
        lengths = data.edge_vec.norm(dim=1)
        basis, envelope = model.bond_expansion(lengths), cosine_cutoff(lengths, model.cutoff)[:, None]
        directions = data.edge_vec / (lengths if self.outward else -lengths)[:, None]
        tensor = self._embed(species, data.edge_index, basis, envelope, directions)
        for layer in model.layers:
            tensor = _interact(layer, tensor, data.edge_index, basis, envelope)
        return model.final_layer.gated(model.linear(model.out_norm(torch.cat(_squares(tensor), dim=1))))

    def _embed(
        self,
        species: torch.Tensor,
        edges: torch.Tensor,
        basis: torch.Tensor,
        envelope: torch.Tensor,
        directions: torch.Tensor,
    ) -> Blocks:
        layer, (senders, receivers) = self.model.tensor_embedding, edges
        atoms, (first, second) = layer.emb(species), layer.emb2.weight.chunk(2, dim=1)
        own, other = (first, second) if self.outward else (second, first)
        pair = (atoms @ own.T + layer.emb2.bias)[receivers] + (atoms @ other.T)[senders]
        projections = layer.distance_proj1, layer.distance_proj2, layer.distance_proj3
        scalar, vector, traceless = ((pair * (linear(basis) * envelope))[:, None] for linear in projections)
        x, y, z = directions.unbind(1)
        quadratic = torch.stack([x * x - 1 / 3, y * y - 1 / 3, x * y, x * z, y * z], dim=1)
        messages = scalar, vector * directions[:, :, None], traceless * quadratic[:, :, None]
        tensor = [_summed(message, receivers, len(species)) for message in messages]
        gates = _radial(layer, layer.init_norm(_square(tensor)))
        return [block * gate[:, None] for block, gate in zip(_mixed(layer.linears_tensor, tensor), gates, strict=True)]


def _interact(layer: Any, tensor: Blocks, edges: torch.Tensor, basis: torch.Tensor, envelope: torch.Tensor) -> Blocks:
    senders, receivers = edges
    tensor = _damped(tensor)
    features = _mixed(layer.linears_tensor[:3], tensor)
    gathered = [
        _summed(block[senders] * (weight * envelope)[:, None], receivers, len(block))
        for block, weight in zip(features, _radial(layer, basis), strict=True)
    ]
    product = _product(features, gathered)
    other = _product(gathered, features) if layer.equivariance_invariance_group == "O(3)" else product
    change = _mixed(layer.linears_tensor[3:], _damped([a + b for a, b in zip(product, other, strict=True)]))
    return [a + b + c for a, b, c in zip(tensor, change, _product(change, change), strict=True)]


def _radial(layer: Any, values: torch.Tensor) -> Blocks:
    """A weight for each block and channel. The last layer's outputs are interleaved, so its rows are taken apart."""
    *hidden, last = layer.linears_scalar
    for linear in hidden:
        values = layer.act(linear(values))
    return [layer.act(torch.nn.functional.linear(values, last.weight[k::3], last.bias[k::3])) for k in range(3)]


def _summed(messages: torch.Tensor, receivers: torch.Tensor, atoms: int) -> torch.Tensor:
    return messages.new_zeros(atoms, *messages.shape[1:]).index_add(0, receivers, messages)


def _mixed(linears: Iterable[torch.nn.Module], tensor: Blocks) -> Blocks:
    return [linear(block) for linear, block in zip(linears, tensor, strict=True)]


def _components(tensor: Blocks) -> Sequence[torch.Tensor]:
    return [component for block in tensor for component in block.unbind(1)]


def _squares(tensor: Blocks) -> Blocks:
    """The squared Frobenius norm of each part."""
    mean, x, y, z, xx, yy, xy, xz, yz = _components(tensor)
    return [3 * mean * mean, 2 * (x * x + y * y + z * z), 2 * (xx * (xx + yy) + yy * yy + xy * xy + xz * xz + yz * yz)]


def _square(tensor: Blocks) -> torch.Tensor:
    scalar, vector, traceless = _squares(tensor)
    return scalar + vector + traceless


def _damped(tensor: Blocks) -> Blocks:
    factor = 1 / (_square(tensor) + 1)
    return [block * factor[:, None] for block in tensor]


def _matrix(tensor: Blocks) -> Matrix:
    mean, x, y, z, xx, yy, xy, xz, yz = _components(tensor)
    return [[mean + xx, xy - z, xz + y], [xy + z, mean + yy, yz - x], [xz - y, yz + x, mean - xx - yy]]


def _product(left: Blocks, right: Blocks) -> Blocks:
    a, b = _matrix(left), _matrix(right)
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = (
        [row[0] * b[0][k] + row[1] * b[1][k] + row[2] * b[2][k] for k in range(3)] for row in a
    )
    mean = (xx + yy + zz) / 3
    vector = [(zy - yz) / 2, (xz - zx) / 2, (yx - xy) / 2]
    traceless = [xx - mean, yy - mean, (xy + yx) / 2, (xz + zx) / 2, (yz + zy) / 2]
    return [torch.stack(block, dim=1) for block in ([mean], vector, traceless)]
