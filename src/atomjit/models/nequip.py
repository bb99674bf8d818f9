"""NequIP's packaged models, which carry their own code, behind the converter's contract."""

import os
from pathlib import Path
from typing import Any

import torch
from ase.data import atomic_numbers
from nequip.integrations.ase import NequIPCalculator
from nequip.integrations.utils import basic_transforms
from nequip.model.saved_models import ModelFromPackage
from nequip.utils.global_state import set_global_state

from atomjit.models.allegro import with_sparse_allegro
from atomjit.models.built import BuiltModel, choose_head, species_table, symbols_of
from atomjit.models.locate import locate
from atomjit.support.errors import ModelError


class Nequip(torch.nn.Module):
    """The energy part of a `GraphModel`."""

    def __init__(self, model: Any, numbers: list[int]) -> None:
        super().__init__()
        self.energy = with_sparse_allegro(model.model.func)  # inside the wrapper that differentiates it
        self.species = torch.nn.Buffer(species_table(numbers))

    def forward(self, data: Any) -> torch.Tensor:
        senders, receivers = data.edge_index
        inputs = {
            "atom_types": self.species[data.z],
            "edge_index": torch.stack([receivers, senders]),
            "edge_vectors": data.edge_vec,
            "batch": data.batch,
            "num_atoms": data.ptr.diff(),
        }
        return self.energy(inputs)["atomic_energy"][:, 0]


def build(model: str | os.PathLike[str], head: str | None = None) -> BuiltModel:
    """Read a .nequip.zip, which must be trusted. `head` names one of several models in it."""
    path = locate(model)
    networks = _read_networks(path)
    network = list(networks.values())[choose_head(path.name, list(networks), head)]
    types, cutoff = list(network.type_names), float(network.metadata["r_max"])
    if unknown := [name for name in types if name not in atomic_numbers]:
        raise ModelError(
            f"{path} has atom types that are not chemical symbols: {', '.join(unknown)}. "
            "Pass the module to atomjit.convert, with a forward= that maps atomic numbers to its types."
        )
    numbers = [atomic_numbers[name] for name in types]

    def calculator() -> NequIPCalculator:
        transforms = basic_transforms(network.metadata, cutoff, types, {name: name for name in types})
        return NequIPCalculator(network, "cpu", transforms=transforms)

    return BuiltModel(Nequip(network, numbers).eval(), cutoff, symbols_of(numbers), calculator)


def _read_networks(path: Path) -> Any:
    set_global_state()  # NequIP insists on it; `load` calls this in a process of its own
    try:
        networks = ModelFromPackage(str(path)).eval()
    except Exception as error:
        raise ModelError(
            f"The installed nequip cannot open {path} ({type(error).__name__}: {error}). "
            "Check that 'nequip-package info' reads the file."
        ) from error
    # The package has its own copy of e3nn, under a prefix that would hide its layers from the converter.
    for kind in {type(layer) for layer in networks.modules()}:
        if kind.__module__.startswith("<torch_package_"):
            kind.__module__ = kind.__module__.partition(".")[2]
    return networks
