"""A torch_geometric MessagePassing network with attention. It follows the contract, so it needs no adapter."""

import torch
from ase.build import bulk
from torch import nn
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import scatter, softmax

import atomjit


class Attention(MessagePassing):
    def __init__(self, channels, aggregation):
        super().__init__(aggr=aggregation)
        self.score, self.value = nn.Linear(2 * channels, 1), nn.Linear(channels, channels)
        self.update_network = nn.Sequential(nn.Linear(channels, channels), nn.SiLU(), nn.LayerNorm(channels))

    def forward(self, x, edge_index, filters):
        return x + self.update_network(self.propagate(edge_index, x=x, filters=filters))

    def message(self, x_i, x_j, filters, index, size_i):
        attention = softmax(self.score(torch.cat([x_i, x_j * filters], dim=1)), index, num_nodes=size_i)
        return (1 + attention) * self.value(x_j) * filters


class Network(nn.Module):
    def __init__(self, cutoff=5.0, channels=64):
        super().__init__()
        self.cutoff = cutoff
        self.centres = torch.linspace(0, cutoff, 16)
        self.embedding, self.radial = nn.Embedding(119, channels), nn.Linear(16, channels)
        self.layers = nn.ModuleList(Attention(channels, aggregation) for aggregation in ("sum", "mean", "max"))
        self.readout = nn.Linear(channels, 1)

    def forward(self, data):
        lengths = data.edge_vec.norm(dim=1, keepdim=True)
        envelope = (1 - lengths / self.cutoff) ** 2
        filters = self.radial(torch.exp(-4 * (lengths - self.centres) ** 2)) * envelope
        x = self.embedding(data.z)
        for layer in self.layers:
            x = layer(x, data.edge_index, filters)
        return scatter(self.readout(x)[:, 0], data.batch, reduce="sum")  # one energy for each structure


if __name__ == "__main__":
    torch.manual_seed(0)
    potential = atomjit.convert(Network(), cutoff=5.0, elements=["Na", "Cl"])
    print(potential.report)
    print(potential.predict([bulk("NaCl", "rocksalt", a=5.64)])[0].energy, "eV")
