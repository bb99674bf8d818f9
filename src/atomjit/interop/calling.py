"""The contract with a module: what it is given, and what it must give back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from atomjit.support.errors import ConversionError


@dataclass(frozen=True)
class Model:
    module: torch.nn.Module
    forward: Callable | None
    dtype: torch.dtype  # that the module was given in
    data_type: Callable

    def __call__(self, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """Energies as a vector, with an entry for each atom or for each structure."""
        atoms, structures = len(inputs["z"]), len(inputs["ptr"]) - 1
        # The module may update edge_vec in place, which autograd forbids on a leaf.
        data = self.data_type(
            **{**inputs, "edge_vec": inputs["edge_vec"].clone()}, num_graphs=structures, num_nodes=atoms
        )
        energies = self.forward(self.module, data) if self.forward else self.module(data)
        if not isinstance(energies, torch.Tensor):
            raise ConversionError(
                f"The module returned a {type(energies).__name__}, not a tensor of energies. Pick the energies out "
                'with forward=, as in forward=lambda module, data: module(data)["energy"].'
            )
        shapes = {(atoms,), (structures,), (atoms, 1), (structures, 1), *[()] * (structures == 1)}
        if tuple(energies.shape) not in shapes or not energies.is_floating_point():
            raise ConversionError(
                f"The module returned {energies.dtype} of shape {tuple(energies.shape)} for {atoms} atoms in "
                f"{structures} structure(s). It must return one energy an atom, or one a structure."
            )
        return energies.reshape(-1)
