"""PET with random weights, in the architecture of PET-MAD 1.0."""

from pathlib import Path
from typing import Any

import metatensor.torch as metatensor
import torch
from metatrain.pet import PET
from metatrain.utils.architectures import get_default_hypers
from metatrain.utils.data import DatasetInfo
from metatrain.utils.data.target_info import get_energy_target_info

_MAD = {
    "cutoff": 4.5,
    "cutoff_function": "Cosine",
    "cutoff_width": 0.2,
    "d_pet": 256,
    "d_node": 256,
    "d_head": 128,
    "d_feedforward": 512,
    "normalization": "LayerNorm",
    "activation": "SiLU",
    "transformer_type": "PostLN",
    "featurizer_type": "residual",
}
_SMALL = {"d_pet": 8, "d_node": 8, "d_head": 6, "d_feedforward": 12, "num_heads": 2, "num_attention_layers": 1}


def write(folder: Path, small: bool, targets: tuple[str, ...] = ("energy",), **settings: Any) -> Path:
    """`settings` replace the architecture's own."""
    hypers = get_default_hypers("pet")["model"] | _MAD | (_SMALL if small else {}) | settings
    energies = {name: get_energy_target_info(name, {"unit": "eV"}, True, True) for name in targets}
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = PET(hypers, DatasetInfo("angstrom", [z for z in range(1, 87) if z != 85], energies))
        for name, weight in model.named_parameters():
            if "norm" in name or not weight.any():  # as made, these would hide a layer that was left out
                weight += 0.2 * torch.randn_like(weight)
        # Scales and the elements' energies are kept as serialised tables.
        for name, buffer in model.named_buffers():
            if name.endswith(("composition_buffer", "scaler_buffer")):
                table = metatensor.load_buffer(buffer)
                values = table.block().values
                values.copy_(-10 * torch.rand_like(values) if "composition" in name else 1.5 if small else 0.3)
                buffer.copy_(metatensor.save_buffer(table))
    path = folder / "pet-random.ckpt"
    torch.save(model.get_checkpoint(), path)
    return path
