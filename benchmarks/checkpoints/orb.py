"""Orb v3, conservative, with random weights."""

from pathlib import Path

import torch
from orb_models.forcefield.pretrained import orb_v3_conservative_architecture

_SMALL = {"latent_dim": 16, "base_mlp_hidden_dim": 24, "head_mlp_hidden_dim": 8, "num_message_passing_steps": 2}


def write(folder: Path, small: bool, molecules: bool = False) -> Path:
    """With `molecules`, it reads charge and spin, as the OMol model does."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = orb_v3_conservative_architecture(
            **_SMALL if small else {}, has_charge_spin_cond=molecules, device="cpu"
        )
        for name, weight in model.named_parameters():
            if name.endswith("layer_norm.weight"):
                weight.uniform_(0.5, 1.5)
        model.heads["energy"].mlp[-2].weight *= 15 if small else 6  # for forces of about 1 eV/Å
    path = folder / f"orb-random{'-omol' * molecules}.ckpt"
    torch.save(model.state_dict(), path)
    return path
