"""ANI-2x's architecture."""

from pathlib import Path

import torch
from ase.build import molecule


def write(folder: Path, small: bool) -> Path:
    from atomjit.models.ani import assembled

    torch.manual_seed(0)
    model = assembled("ani2x", 2 if small else 8)
    if small:
        model.energy_shifter.self_energies /= 1000  # torchani adds them in float32, which would hide small mistakes
    atoms = molecule("CH3CONH2", calculator=model.ase())
    size = float((atoms.get_forces() ** 2).mean() ** 0.5)
    for name, weight in model.named_parameters():
        if name.endswith("final_layer.weight"):
            weight.data /= size
    torch.save(model.state_dict(), folder / "ani.pt")
    return folder / "ani.pt"


def calculator(path: Path, head: str | None):
    """In float32, as torchani gives its models."""
    from atomjit.models.ani import read_network

    return read_network(path)[1].float().requires_grad_(False).ase()
