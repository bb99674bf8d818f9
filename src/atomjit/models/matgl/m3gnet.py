"""matgl's M3GNet: its own layers, with the three-body sums made without triplets."""

from typing import Any

import torch
from matgl.utils.cutoff import polynomial_cutoff

from atomjit.models.angular import LegendreSums


class M3GNet(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        degrees = [degree for degree in range(model.max_l) for _ in range(model.max_n)]
        self.sums = LegendreSums(degrees)
        self.norms = torch.nn.Buffer(((2 * torch.tensor(degrees).double() + 1) / (4 * torch.pi)).sqrt())  # Y_l0 / P_l

    def forward(self, species: torch.Tensor, data: Any) -> torch.Tensor:
        model, (senders, receivers) = self.model, data.edge_index
        lengths = data.edge_vec.norm(dim=1)
        basis, envelope = model.bond_expansion(lengths), polynomial_cutoff(lengths, model.threebody_cutoff)[:, None]
        radial = model.basis_expansion.sbf(lengths) * self.norms * envelope
        angular = self.sums.angular(data.edge_vec / lengths[:, None])
        atoms, bonds, _ = model.embedding(species, basis, None)
        for three_body, block in zip(model.three_body_interactions, model.graph_layers, strict=True):
            weights = three_body.update_network_atom(atoms)[senders] * radial
            bonds = bonds + three_body.update_network_bond(
                self.sums(weights, angular, receivers, len(atoms)) * envelope
            )
            bonds = bonds + block.conv.edge_update_((receivers, senders), bonds, atoms, basis, None)
            atoms = atoms + block.conv.node_update_((receivers, senders), bonds, atoms, basis, None, len(atoms))
        return model.final_layer(atoms)
