"""M3GNet, with the settings of the MatPES one, and TensorNet as matgl 4 saves them."""

from pathlib import Path

import torch
from architectures import ELEMENTS, scale_forces


def write(folder: Path, small: bool, kind: str = "M3GNet", **settings) -> Path:
    from matgl import models
    from matgl.apps.pes import Potential
    from matgl.ext.ase import PESCalculator

    torch.manual_seed(0)
    sizes = {"units": 16, "nblocks": 2} if small else {"units": 128}
    if small and kind == "M3GNet":
        sizes |= {"dim_node_embedding": 16, "dim_edge_embedding": 16}
    settings = {"rbf_type": "SphericalBessel", "use_smooth": True, "is_intensive": False} | sizes | settings
    model = getattr(models, kind)(tuple(ELEMENTS), **settings)
    for weight in model.parameters():
        if weight.ndim == 2:  # as initialised, the three-body term would hardly change the forces
            torch.nn.init.normal_(weight, std=1.3 * weight.shape[1] ** -0.5)
    potential = Potential(model, data_std=3.0, element_refs=-9 * torch.rand(len(ELEMENTS)))
    scale_forces([*model.final_layer.gated.layers[-1].parameters()], PESCalculator(potential, stress_unit="eV/A3"))
    potential.save(folder / kind.lower())
    return folder / kind.lower()
