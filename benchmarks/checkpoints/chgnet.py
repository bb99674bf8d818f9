"""CHGNet 0.3.0's architecture. Its trained weights are in the authors' package, so this serves the tests."""

from pathlib import Path

import torch
from architectures import scale_forces


def write(folder: Path, small: bool) -> Path:
    from chgnet.model import CHGNet, CHGNetCalculator

    torch.manual_seed(0)
    widths = ["atom_fea_dim", "bond_fea_dim", "angle_fea_dim", "atom_conv_hidden_dim", "bond_conv_hidden_dim"]
    tiny = dict.fromkeys(widths, 16) | {"n_conv": 3, "num_radial": 9, "num_angular": 9, "mlp_hidden_dims": [16]}
    model = CHGNet(**(tiny if small else {})).eval()
    model.bond_weights_bg.weight.data *= 10  # as initialised, the angles would hardly change the forces
    scale_forces([*model.mlp.layers[-1].parameters()], CHGNetCalculator(model, use_device="cpu"))
    torch.save({"model": model.as_dict()}, folder / "chgnet.pth.tar")
    return folder / "chgnet.pth.tar"
