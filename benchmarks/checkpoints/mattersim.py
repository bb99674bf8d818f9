"""MatterSim-v1.0.0-1M's architecture."""

from pathlib import Path

import torch
from architectures import NUMBERS, scale_forces


def write(folder: Path, small: bool) -> Path:
    from mattersim.forcefield import MatterSimCalculator, Potential
    from mattersim.forcefield.m3gnet.m3gnet import M3Gnet

    torch.manual_seed(0)
    model = M3Gnet(num_blocks=2 if small else 3, units=16 if small else 128, device="cpu").eval()
    torch.nn.init.normal_(*model.atom_embedding.parameters())
    for block in model.graph_conv:
        for weight in block.three_body.edge_gate_mlp.parameters():
            weight.data *= 10  # as initialised, the three-body term would hardly change the forces
    model.normalizer.shift[NUMBERS] = -1 - 8 * torch.rand(len(NUMBERS))
    potential = Potential(model, device="cpu")
    scale_forces([*model.final.g[-1].parameters()], MatterSimCalculator(potential, device="cpu"))
    potential.save(str(folder / "mattersim.pth"))
    return folder / "mattersim.pth"
