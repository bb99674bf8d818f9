"""Small models that read triplets, reverses, slots, charge and spin, and a plain calculator to check them with."""

import numpy as np
import torch
from ase.neighborlist import neighbor_list
from toys import CUTOFF, Pair

ANGLE_CUTOFF = 2.8


def angular(self, data, features):
    first, second = data.triplet_index
    r = data.edge_vec.norm(dim=1)
    # Not clamped, so a triplet past the angle cutoff would show.
    fading, cosine = (1 - r / ANGLE_CUTOFF) ** 2, (data.edge_vec[first] * data.edge_vec[second]).sum(1)
    terms = torch.cos(cosine / r[first] / r[second]) * fading[first] * fading[second] * r[first]
    bonds = terms.new_zeros(len(r)).index_add(0, first, 20 * terms)
    bonds = torch.tanh(bonds + 0.3 * bonds[data.edge_reverse] * features[data.edge_index[0], 0])
    return features.sum(1).index_add(0, data.edge_index[1], bonds)


def attending(self, data, features):
    """Attention over an atom and its slots, which is then passed to the reverse edges."""
    r = data.edge_vec.norm(dim=1, keepdim=True)
    fading = (1 - r / CUTOFF) ** 2
    tokens = torch.cat([features[:, None], torch.sin(self.radial(r))[data.neighbour_edges]], 1)
    weights = torch.cat([torch.ones_like(features[:, :1]), fading[data.neighbour_edges, 0] * data.neighbour_mask], 1)
    flat = torch.tanh(tokens.reshape(-1, 4)).reshape(tokens.shape)
    mixed = torch.softmax(flat @ flat.transpose(1, 2) + torch.log(weights[:, None] + 1e-30), -1) @ tokens
    edges = mixed[:, 1:][data.edge_index[1], data.edge_slot][data.edge_reverse] * fading
    return mixed[:, 0].sum(1) + (edges[data.neighbour_edges] * data.neighbour_mask[..., None]).sum((1, 2))


def charged(self, data, features):
    state = self.embedding(data.charge + 5) + 0.5 * self.embedding(data.spin)
    return torch.sin(features + state[data.batch]).sum(1)


def everything(self, data, features):
    return angular(self, data, features) + attending(self, data, features) + charged(self, data, features)


def by_hand(finish, atoms):
    """Energy, forces and stress from PyTorch, on lists made by loops over ASE's neighbours."""
    receivers, senders, shifts, vectors = neighbor_list("ijSD", atoms, CUTOFF)
    places = {(i, j, *shift): k for k, (i, j, shift) in enumerate(zip(receivers, senders, shifts, strict=True))}
    rows = [np.flatnonzero(receivers == atom).tolist() for atom in range(len(atoms))]
    short, width = np.linalg.norm(vectors, axis=1) < ANGLE_CUTOFF, max(map(len, rows))
    triplets = [(a, b) for row in rows for a in row for b in row if a != b and short[a] and short[b]]
    dense = torch.tensor([row + [-1] * (width - len(row)) for row in rows]).long()

    class Data:
        z, batch = torch.tensor(atoms.numbers), torch.zeros(len(atoms), dtype=torch.long)
        edge_index, edge_vec = torch.tensor(np.stack([senders, receivers])), torch.tensor(vectors, requires_grad=True)
        edge_reverse = torch.tensor([places[j, i, -a, -b, -c] for i, j, a, b, c in places]).long()
        triplet_index = torch.tensor(triplets).long().reshape(-1, 2).T
        neighbour_edges, neighbour_mask = dense, dense >= 0
        edge_slot = torch.tensor([rows[atom].index(k) for k, atom in enumerate(receivers)]).long()
        charge, spin = torch.tensor([atoms.info.get("charge", 0)]), torch.tensor([atoms.info.get("spin", 1)])

    energy = Pair(finish).double()(Data).sum()
    gradient, forces = torch.autograd.grad(energy, Data.edge_vec)[0].numpy(), np.zeros((len(atoms), 3))
    np.add.at(forces, receivers, gradient)
    np.add.at(forces, senders, -gradient)
    stress = (vectors.T @ gradient).ravel()[[0, 4, 8, 5, 2, 1]] / atoms.cell.volume if atoms.cell.rank == 3 else None
    return energy.item(), forces, stress
