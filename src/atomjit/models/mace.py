"""MACE: its authors' modules from the `mace-torch` package, behind the converter's contract."""

import os
from pathlib import Path
from typing import Any

import torch
from mace.calculators import MACECalculator

from atomjit.models.built import BuiltModel, choose_head, species_table, symbols_of
from atomjit.models.locate import locate
from atomjit.support.errors import ModelError


class Mace(torch.nn.Module):
    """One head of a `MACE` or `ScaleShiftMACE`, which it takes over."""

    def __init__(self, model: Any, head: int = 0) -> None:
        super().__init__()
        self.model = model
        self.head = head
        self.species = torch.nn.Buffer(species_table(model.atomic_numbers.tolist()))
        # Taken out of the model and added last, where they can stay in float64: they reach thousands of eV.
        isolated = model.atomic_energies_fn.atomic_energies
        self.isolated_energies = torch.nn.Buffer(torch.atleast_2d(isolated)[head])
        model.atomic_energies_fn.atomic_energies = torch.zeros_like(isolated)

    def forward(self, data: Any) -> torch.Tensor:
        species, vectors = self.species[data.z], data.edge_vec
        inputs = {
            "node_attrs": torch.nn.functional.one_hot(species, len(self.isolated_energies)).to(vectors),
            "edge_index": data.edge_index,
            # MACE's edge vector is receiver minus sender plus shift, so the shift can carry all of it.
            "positions": vectors.new_zeros(len(data.z), 3),
            "shifts": -vectors,
            "cell": vectors.new_zeros(3 * data.num_graphs, 3),
            "batch": data.batch,
            "ptr": data.ptr,
            "head": torch.full_like(data.ptr[1:], self.head),
        }
        return self.model(inputs, compute_force=False)["node_energy"] + self.isolated_energies[species]


def build(model: str | os.PathLike[str], head: str | None = None) -> BuiltModel:
    """Read a MACE .model file, which is a pickle and so must be trusted."""
    path = locate(model)
    network = _read_network(path)
    index = choose_head(path.name, list(getattr(network, "heads", ())), head)

    def calculator() -> MACECalculator:
        # Read again, because the adapter changes its model.
        return MACECalculator(models=_read_network(path), default_dtype="float64", head=head)

    elements = symbols_of(network.atomic_numbers.tolist())
    return BuiltModel(Mace(network, index).eval(), float(network.r_max), elements, calculator)


def _read_network(path: Path) -> Any:
    try:
        network = torch.load(path, map_location="cpu", weights_only=False)
    except Exception as error:
        raise ModelError(
            f"The installed mace-torch cannot open {path} ({type(error).__name__}: {error}). Run 'atomjit "
            "install mace', which mends a clash of versions. If the file was saved on a GPU, rewrite it there with "
            "'mace_convert_device'."
        ) from error
    # Subclasses add long-range or magnetic terms, which per-atom energies from edges would silently leave out.
    kind = type(network).__name__
    if kind not in ("MACE", "ScaleShiftMACE"):
        raise ModelError(f"{path} holds a {kind}. Only short-range energy models load: MACE and ScaleShiftMACE.")
    if inputs := getattr(network, "embedding_specs", None):
        raise ModelError(
            f"{path} also takes {', '.join(inputs)} as input. "
            "Pass the module to atomjit.convert, with a forward= that supplies fixed values."
        )
    return network
