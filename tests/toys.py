"""Small models with random weights, for testing the converter."""

import numpy as np
import torch
from ase import Atoms

CUTOFF = 3.5
ELEMENTS = ["H", "O", "Si"]


class Pair(torch.nn.Module):
    """A pair potential. `finish(self, data, features)` turns its per-atom features into energies."""

    def __init__(self, finish=None, **attributes):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.embedding = torch.nn.Embedding(15, 4)
            self.radial = torch.nn.Linear(1, 4)
        self.finish = finish or (lambda self, data, features: features.sum(1))
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, data):
        senders, receivers = data.edge_index
        r = data.edge_vec.norm(dim=1, keepdim=True)
        messages = self.embedding(data.z)[senders] * torch.tanh(self.radial(r)) * (1 - r / CUTOFF) ** 2
        features = messages.new_zeros(len(data.z), 4).index_add_(0, receivers, messages)
        return self.finish(self, data, features)


class Equivariant(torch.nn.Module):
    """Two NequIP-like layers from e3nn's own parts, with odd irreps and awkward channel counts."""

    def __init__(self, by_element=False, normalise=True):
        from e3nn import nn, o3

        super().__init__()
        self.by_element, self.normalise = by_element, normalise
        self.harmonics = o3.Irreps.spherical_harmonics(2)
        self.layers = torch.nn.ModuleList()
        irreps = o3.Irreps("6x0e")
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.embedding = torch.nn.Embedding(15, 6)
            for gate in nn.Gate("5x0e", [torch.tanh], "5x0e", [torch.sigmoid], "3x1o+2x2e"), None:
                wanted = gate.irreps_in if gate else o3.Irreps("1x0e")
                paths = [
                    (a, b, (channels, out))
                    for a, (channels, first) in enumerate(irreps)
                    for b, (_, second) in enumerate(self.harmonics)
                    for out in first * second
                    if out.l <= 2
                ]
                middle = o3.Irreps([out for _, _, out in paths])
                steps = [(a, b, k, "uvu", True) for k, (a, b, _) in enumerate(paths)]
                product = o3.TensorProduct(irreps, self.harmonics, middle, steps, shared_weights=False)
                radial = nn.FullyConnectedNet([4, 8, product.weight_numel], torch.nn.functional.silu)
                self.layers.append(torch.nn.ModuleList([product, radial, o3.Linear(middle, wanted), gate]))
                irreps = gate and gate.irreps_out

    def forward(self, data):
        from e3nn import o3

        senders, receivers = data.edge_index
        r = data.edge_vec.norm(dim=1, keepdim=True)
        y = o3.spherical_harmonics(self.harmonics, data.edge_vec, normalize=self.normalise)
        basis = torch.cos(r * torch.arange(4)) * (1 - r / CUTOFF) ** 2
        basis = basis * data.z[senders, None] / 8 if self.by_element else basis
        x = self.embedding(data.z)
        for product, radial, linear, gate in self.layers:
            messages = product(x[senders], y, radial(basis))
            x = linear(messages.new_zeros(len(x), messages.shape[1]).index_add(0, receivers, messages))
            x = gate(x) if gate else x
        return x


def crystal(count=7, seed=0):
    random = np.random.default_rng(seed)
    sites = random.permutation(np.argwhere(np.ones((2, 2, 3))))[:count]
    positions = 1.9 * sites + random.uniform(-0.2, 0.2, (count, 3))
    return Atoms(random.choice(ELEMENTS, count), positions, cell=[[3.8, 0, 0], [0.4, 3.8, 0], [0, 0.3, 5.7]], pbc=True)


def in_torch(module, atoms):
    """Energy and forces from the module itself, on ASE's neighbour list."""
    from ase.neighborlist import neighbor_list
    from torch_geometric.data import Data

    receivers, senders, shifts = map(torch.tensor, neighbor_list("ijS", atoms, CUTOFF))
    positions = torch.tensor(atoms.positions, requires_grad=True)
    data = Data(
        z=torch.tensor(atoms.numbers),
        edge_index=torch.stack([senders, receivers]),
        edge_vec=(positions[senders] - positions[receivers] + shifts.double() @ torch.tensor(atoms.cell.array)).float(),
        batch=torch.zeros(len(atoms), dtype=torch.long),
        ptr=torch.tensor([0, len(atoms)]),
        num_graphs=1,
    )
    energy = module(data).sum()
    return energy.item(), -torch.autograd.grad(energy, positions)[0].numpy()


def assert_matches(potential, module, atoms):
    (result,) = potential.predict([atoms])
    energy, forces = in_torch(module, atoms)
    np.testing.assert_allclose(result.energy, energy, rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(result.forces, forces, rtol=0, atol=1e-4 * np.abs(forces).max())
