"""CHGNet: its authors' layers from the `chgnet` package, on directed edges and the converter's triplets."""

import contextlib
import io
import math
import os
from pathlib import Path
from typing import Any

import torch
from chgnet.model import CHGNet, CHGNetCalculator
from chgnet.model.composition_model import AtomRef
from torch import Tensor

from atomjit.models.built import BuiltModel, choose_head, symbols_of
from atomjit.models.locate import locate
from atomjit.models.torch_file import read_torch_data
from atomjit.support.errors import ModelError

_SQUEEZE = 1e-6  # CHGNet takes this fraction off every cosine
_NOT_IN_MPTRJ = range(84, 89)  # Po to Ra


class Chgnet(torch.nn.Module):
    """CHGNet keeps one feature for a bond. Here each of its two edges holds a copy, and both get every update."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        # The authors skip the bond layers in a structure with no angle, which matters if they act on a sum of none.
        self.needs_an_angle = any(
            layer is not None and (layer.bond_norm is not None or layer.mlp_out.layers[-1].bias is not None)
            for layer in model.bond_conv_layers
        )

    def forward(self, data: Any) -> Tensor:
        model, (senders, receivers), (first, second) = self.model, data.edge_index, data.triplet_index
        centres, lengths = receivers[first], data.edge_vec.norm(dim=1)
        directions, radial = data.edge_vec / lengths[:, None], model.bond_basis_expansion
        basis = radial.rbf_expansion_ag(lengths)
        atoms, bonds = model.atom_embedding(data.z - 1), model.bond_embedding(basis)
        angles = model.angle_embedding(self._fourier(directions[first], directions[second]))
        fading, angle_fading = model.bond_weights_ag(basis), model.bond_weights_bg(radial.rbf_expansion_bg(lengths))

        def atom_update(layer: Any) -> Tensor:
            messages = layer.twoBody_atom(torch.cat([atoms[receivers], bonds, atoms[senders]], 1)) * fading
            sums = torch.zeros_like(atoms).index_add(0, receivers, messages)
            return _normed(layer.atom_norm, atoms + layer.mlp_out(sums))

        def on_triplets(layer: Any) -> Tensor:
            return layer.twoBody_bond(torch.cat([bonds[first], bonds[second], angles, atoms[centres]], 1))

        *earlier, last = model.atom_conv_layers
        for atom_layer, bond_layer, angle_layer in zip(
            earlier, model.bond_conv_layers, model.angle_layers, strict=True
        ):
            atoms = atom_update(atom_layer)
            if bond_layer is None:
                continue
            messages = on_triplets(bond_layer) * angle_fading[first] * angle_fading[second]
            sums = torch.zeros_like(bonds).index_add(0, first, messages)
            updated = _normed(bond_layer.bond_norm, bonds + bond_layer.mlp_out(sums + sums[data.edge_reverse]))
            bonds = torch.where(_has_an_angle(data), updated, bonds) if self.needs_an_angle else updated
            if angle_layer is not None:
                angles = _normed(angle_layer.angle_norm, angles + on_triplets(angle_layer))
        energies = model.mlp(_normed(model.readout_norm, atom_update(last)))[:, 0]
        return (
            energies if model.composition_model is None else energies + model.composition_model.fc.weight[0][data.z - 1]
        )

    def _fourier(self, a: Tensor, b: Tensor) -> Tensor:
        """The angle comes from its sine too: an arc cosine loses half of float32's digits on a straight line."""
        kept = 1 - _SQUEEZE
        sine = (kept**2 * torch.linalg.cross(a, b).square().sum(1, keepdim=True) + _SQUEEZE * (1 + kept)).sqrt()
        angle = torch.atan2(sine, kept * (a * b).sum(1, keepdim=True))
        phases = angle * self.model.angle_basis_expansion.fourier_expansion.frequencies
        return torch.cat([torch.full_like(angle, math.sqrt(0.5)), phases.sin(), phases.cos()], 1) / math.sqrt(math.pi)


def _normed(norm: Any, x: Tensor) -> Tensor:
    return x if norm is None else norm(x)


def _has_an_angle(data: Any) -> Tensor:
    """[edges, 1], for each edge's structure."""
    owners = data.batch[data.edge_index[1]]
    ones = data.edge_vec.new_ones(data.triplet_index.shape[1], 1)
    return ones.new_zeros(data.num_graphs, 1).index_add(0, owners[data.triplet_index[0]], ones)[owners] > 0


def build(model: str | os.PathLike[str], head: str | None = None) -> BuiltModel:
    """Read what CHGNet's trainer saves."""
    path = locate(model)
    choose_head(path.name, (), head)
    network = _read_network(path)
    module, lists = Chgnet(network).eval(), network.graph_converter
    jump = "As in its authors' code, the energy jumps when a structure gains its first angle or loses its last"
    return BuiltModel(
        module,
        float(lists.atom_graph_cutoff),
        symbols_of(_trained_numbers(network)),
        lambda: CHGNetCalculator(_read_network(path), use_device="cpu", return_site_energies=True),
        angle_cutoff=float(min(lists.bond_graph_cutoff, lists.atom_graph_cutoff)),
        notes=(jump,) * module.needs_an_angle,
    )


def _read_network(path: Path) -> Any:
    saved = read_torch_data(path)
    try:
        saved = saved.get("model", saved)
        # Version 0.2.0 has these biases, and its settings do not say so.
        biased = "atom_conv_layers.0.mlp_out.layers.1.bias" in saved["state_dict"]
        with contextlib.redirect_stdout(io.StringIO()):
            network = CHGNet.from_dict(saved | {"model_args": saved["model_args"] | {"mlp_out_bias": biased}})
    except Exception as error:
        raise ModelError(
            f"The installed chgnet cannot open {path} ({type(error).__name__}: {error}). Give a file that its trainer "
            "saved."
        ) from error
    reference = network.composition_model
    if not network.mlp_first or (reference is not None and reference.is_intensive != network.is_intensive):
        raise ModelError(
            f"The energy of {path} is not a sum over atoms: it needs mlp_first=True, and is_intensive as in its "
            "composition model. Use its authors' calculator."
        )
    return network


def _trained_numbers(network: Any) -> list[int]:
    """The tables have a row for every element up to Pu. Only their reference energies tell which were trained."""
    numbers = range(1, network.atom_embedding.embedding.num_embeddings + 1)
    if network.composition_model is None:
        return list(numbers)
    stock = AtomRef()
    stock.initialize_from("MPtrj")
    own, published = (reference.fc.weight[0].tolist() for reference in (network.composition_model, stock))
    return [
        z for z in numbers if abs(own[z - 1]) > 1e-4 and not (z in _NOT_IN_MPTRJ and own[z - 1] == published[z - 1])
    ]
