"""ANI: the descriptors' terms from the `torchani` package, with each atom's networks looked up by its element."""

import copy
from pathlib import Path
from typing import Any

import torch
from ase.data import atomic_numbers
from ase.units import Hartree
from torch import Tensor
from torchani.arch import Assembler
from torchani.utils import SYMBOLS_1X, SYMBOLS_2X

from atomjit.interop.whole import ChosenProduct
from atomjit.models.built import BuiltModel, choose_head, species_table, symbols_of
from atomjit.models.torch_file import read_torch_data
from atomjit.support.errors import ModelError

_SYMBOLS = {"ani1x": SYMBOLS_1X, "ani2x": SYMBOLS_2X}


def _stacked(tensors: list[Tensor]) -> Tensor:
    """One for each element, filled out with zeros. A unit that is added so has the value CELU(0), which is 0."""
    shape = [max(sides) for sides in zip(*(tensor.shape for tensor in tensors), strict=True)]
    stack = tensors[0].new_zeros(len(tensors), *shape)
    for row, tensor in zip(stack, tensors, strict=True):
        row[tuple(map(slice, tensor.shape))] = tensor.detach()
    return stack


class _Member(torch.nn.Module):
    """One of the ensemble, from its network for each element. `order` is that of the features it is given."""

    def __init__(self, networks: list[Any], order: Tensor) -> None:
        super().__init__()
        depths = list(zip(*(network.layers for network in networks), strict=True))
        self.weights = torch.nn.ParameterList(_stacked([layer.weight.T for layer in layers]) for layers in depths)
        self.weights[0].data = self.weights[0].data[:, order]
        self.biases = torch.nn.ParameterList(_stacked([layer.bias for layer in layers]) for layers in depths)
        self.readout = torch.nn.Parameter(_stacked([network.final_layer.weight[0] for network in networks]))
        self.offset = torch.nn.Parameter(torch.cat([network.final_layer.bias.detach() for network in networks]))
        self.activation, self.product = networks[0].activation, ChosenProduct()

    def forward(self, x: Tensor, species: Tensor) -> Tensor:
        """x is [atoms, 1, features]."""
        for weight, bias in zip(self.weights, self.biases, strict=True):
            x = self.activation(self.product(x, weight, species) + bias[species][:, None])
        return (x * self.readout[species][:, None]).sum(2)[:, 0] + self.offset[species]


class Ani(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.radial, self.angular = model.aev_computer.radial, model.aev_computer.angular
        self.species = torch.nn.Buffer(species_table([atomic_numbers[symbol] for symbol in model.symbols]))
        self.pairs = torch.nn.Buffer(model.aev_computer.triu_index)
        self.self_energies = torch.nn.Buffer(model.energy_shifter.self_energies * Hartree)
        # The angular terms go by section and then by distance, so that each section's are one vector.
        order, start = torch.arange(model.aev_computer.out_dim), model.aev_computer.radial_len
        order[start:] = order[start:].view(-1, len(self.angular.shifts), len(self.angular.sections)).mT.flatten()
        members = getattr(model.neural_networks, "members", [model.neural_networks])
        self.members = torch.nn.ModuleList(_Member([one[symbol] for symbol in model.symbols], order) for one in members)

    def forward(self, data: Any) -> Tensor:
        species = self.species[data.z]
        features = self._descriptors(data, species)[:, None]
        total = sum(member(features, species) for member in self.members)
        # Added last, where they can stay in float64: they reach thousands of eV.
        return total * (Hartree / len(self.members)) + self.self_energies[species]

    def _descriptors(self, data: Any, species: Tensor) -> Tensor:
        (senders, receivers), (first, second), angular = data.edge_index, data.triplet_index, self.angular
        lengths, neighbours, kinds = data.edge_vec.norm(dim=1, keepdim=True), species[senders], len(self.pairs)
        directions, envelope = data.edge_vec / lengths, angular.cutoff_fn(lengths, angular.cutoff)
        # torchani's function of the angle, with the cosine of a difference expanded to spare an arccos.
        cosine = 0.95 * (directions[first] * directions[second]).sum(1, keepdim=True)
        shifted = cosine * angular.sections.cos() + (1 - cosine**2).sqrt() * angular.sections.sin()
        # It has a factor of 2, which here comes from meeting each angle in both orders.
        angles = ((1 + shifted) / 2) ** angular.zeta * (envelope[first] * envelope[second])
        terms = (angles[:, :, None] * angular.compute_radial(lengths[first], lengths[second])[:, None]).flatten(1)

        def summed(rows: Tensor, atoms: Tensor, slots: Tensor, count: int) -> Tensor:
            # The remainder changes nothing, but proves that a row stays with its atom.
            sums = rows.new_zeros(len(species) * count, rows.shape[1]).index_add(0, atoms * count + slots % count, rows)
            return sums.view(len(species), -1)

        by_element = summed(self.radial(lengths[:, 0]), receivers, neighbours, kinds)
        pairs = self.pairs[neighbours[first], neighbours[second]]
        return torch.cat([by_element, summed(terms, receivers[first], pairs, kinds * (kinds + 1) // 2)], dim=1)


def build(path: Path, head: str | None = None) -> BuiltModel:
    """Read the state dict of an ANI-1x or ANI-2x model: the ensemble, or some of its members."""
    choose_head(path.name, (), head)
    kind, model = read_network(path)
    aev = model.aev_computer
    return BuiltModel(
        Ani(model).eval(),
        float(aev.radial.cutoff),
        symbols_of([atomic_numbers[symbol] for symbol in model.symbols]),
        model.ase,
        angle_cutoff=float(aev.angular.cutoff),
        notes=(f"A state dict holds no cutoffs or activations, so those of ANI-{kind[3:]} were taken",),
    )


def assembled(kind: str, members: int) -> Any:
    """The published architecture, with random weights."""
    assembler = Assembler()
    assembler.set_symbols(_SYMBOLS[kind])
    assembler.set_global_cutoff_fn("cosine")
    assembler.set_aev_computer(radial=kind, angular=kind)
    assembler.set_atomic_networks(ctor=kind)
    assembler.set_gsaes_as_self_energies("wb97x-631gd")
    return assembler.assemble(members)


def read_network(path: Path) -> tuple[str, Any]:
    state = read_torch_data(path)
    # The last layer of hydrogen's network, under its present and its former name.
    members = sum(str(name).endswith((".H.final_layer.weight", ".H.6.weight")) for name in state)
    kind = "ani2x" if any(".Cl." in str(name) for name in state) else "ani1x"
    refusal = ModelError(
        f"{path} is not the state dict of an ANI-1x, ANI-1ccx or ANI-2x model. Others differ in ways that a state dict "
        "does not record, or add dispersion, repulsion or charges. Save torch.save(model.state_dict(), path) from one "
        "of those three."
    )
    try:
        model = assembled(kind, members).double().eval()
        published = copy.deepcopy(model.aev_computer.state_dict())
        model.load_state_dict(state)
    except Exception as error:
        raise refusal from error
    if not all(torch.allclose(value, published[name]) for name, value in model.aev_computer.state_dict().items()):
        raise refusal
    return kind, model
