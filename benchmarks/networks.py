"""Networks such as a user might write, with random weights, and eager PyTorch behind ASE to compare them with."""

import sys
from importlib import import_module
from pathlib import Path

import torch
from ase.calculators.calculator import Calculator
from ase.stress import full_3x3_to_voigt_6_stress
from torch import nn
from torch_geometric.data import Data
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.models import SchNet
from vesin import ase_neighbor_list

CUTOFF = 5.0  # Å


def example(name):
    sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))
    return import_module(f"convert_{name}")


def perceptron(inputs, hidden, outputs):
    return nn.Sequential(nn.Linear(inputs, hidden), nn.SiLU(), nn.Linear(hidden, outputs))


def radial(vectors, count=20):
    lengths = vectors.norm(dim=1, keepdim=True)
    basis = torch.sin(torch.arange(1, count + 1) * torch.pi * lengths / CUTOFF) / lengths
    return basis, (torch.cos(torch.pi * lengths / CUTOFF) + 1) / 2, vectors / lengths


class PainnLayer(MessagePassing):
    def __init__(self, width):
        super().__init__(aggr="sum", node_dim=0)
        self.context, self.filter = perceptron(width, width, 3 * width), nn.Linear(20, 3 * width)
        self.mix, self.gates = nn.Linear(width, 2 * width, bias=False), perceptron(2 * width, width, 3 * width)

    def forward(self, scalars, vectors, edge_index, basis, envelope, directions):
        inputs = {"context": self.context(scalars), "vectors": vectors, "directions": directions}
        total = self.propagate(edge_index, filters=self.filter(basis) * envelope, **inputs)
        scalars, vectors = scalars + total[:, 0], vectors + total[:, 1:]
        u, v = self.mix(vectors).chunk(2, dim=2)
        a, b, c = self.gates(torch.cat([scalars, (v.square().sum(1) + 1e-8).sqrt()], dim=1)).chunk(3, dim=1)
        return scalars + a + b * (u * v).sum(1), vectors + c[:, None] * u

    def message(self, context_j, vectors_j, filters, directions):
        scalar, carried, new = (context_j * filters)[:, None].chunk(3, dim=2)
        return torch.cat([scalar, vectors_j * carried + directions[:, :, None] * new], dim=1)


class Painn(nn.Module):
    """Scalar and vector features, after Schütt, Unke and Gastegger."""

    def __init__(self, width=128):
        super().__init__()
        self.embedding, self.readout = nn.Embedding(119, width), perceptron(width, width // 2, 1)
        self.layers = nn.ModuleList(PainnLayer(width) for _ in range(3))

    def forward(self, data):
        scalars, edges = self.embedding(data.z), radial(data.edge_vec)
        vectors = scalars.new_zeros(len(scalars), 3, scalars.shape[1])
        for layer in self.layers:
            scalars, vectors = layer(scalars, vectors, data.edge_index, *edges)
        return 30 * self.readout(scalars)


class GatedLayer(MessagePassing):
    def __init__(self, width):
        super().__init__(aggr="sum")
        self.gate, self.value = nn.Linear(2 * width + 20, width), nn.Linear(2 * width + 20, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, x, edge_index, basis, envelope):
        return self.norm(x + self.propagate(edge_index, x=x, basis=basis, envelope=envelope))

    def message(self, x_i, x_j, basis, envelope):
        both = torch.cat([x_i, x_j, basis], dim=1)
        return torch.sigmoid(self.gate(both)) * nn.functional.silu(self.value(both)) * envelope


class Gated(nn.Module):
    """Each message is gated by both of its atoms, after Xie and Grossman."""

    def __init__(self, width=128):
        super().__init__()
        self.embedding, self.readout = nn.Embedding(119, width), perceptron(width, width // 2, 1)
        self.layers = nn.ModuleList(GatedLayer(width) for _ in range(3))

    def forward(self, data):
        x, (basis, envelope, _) = self.embedding(data.z), radial(data.edge_vec)
        for layer in self.layers:
            x = layer(x, data.edge_index, basis, envelope)
        return 30 * self.readout(x)


def build(name, small=False):
    """The module, and its `forward=` for `convert`."""
    torch.manual_seed(0)
    if name == "schnet":
        sizes = {"hidden_channels": 16, "num_filters": 16, "num_interactions": 2} if small else {}
        return SchNet(cutoff=CUTOFF, **sizes), example("schnet").forward
    if name == "attention":
        return example("message_passing").Network(), None
    return {"painn": Painn, "gated": Gated}[name](16 if small else 128), None


class ModuleCalculator(Calculator):
    implemented_properties = ("energy", "forces", "stress")

    def __init__(self, module, forward=None):
        super().__init__()
        self.energy = module if forward is None else lambda data: forward(module, data)

    def calculate(self, atoms=None, properties=None, system_changes=None):
        super().calculate(atoms)
        receivers, senders, shifts = (torch.tensor(a.astype(int)) for a in ase_neighbor_list("ijS", atoms, CUTOFF))
        positions = torch.tensor(atoms.positions, requires_grad=True)
        strain = torch.zeros(3, 3, dtype=torch.float64, requires_grad=True)
        vectors = positions[senders] - positions[receivers] + shifts.double() @ torch.tensor(atoms.cell.array)
        data = Data(
            z=torch.tensor(atoms.numbers),
            edge_index=torch.stack([senders, receivers]),
            edge_vec=(vectors + vectors @ strain).float(),
            batch=torch.zeros(len(atoms), dtype=torch.long),
        )
        energy = self.energy(data).sum()
        gradient, virial = (part.numpy() for part in torch.autograd.grad(energy, [positions, strain]))
        stress = full_3x3_to_voigt_6_stress(virial) / atoms.get_volume()
        self.results = {"energy": energy.item(), "forces": -gradient, "stress": stress}
