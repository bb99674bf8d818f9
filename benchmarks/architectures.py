"""Save published architectures with random weights, as the files that their authors' training would write.

Each model's last layer is scaled so that forces on a rattled five-element crystal are 1 eV/Å (root mean square).
The MACE files need mace-torch. Their settings are from the training scripts in ACEsuit/mace-foundations.
"""

import argparse
import functools
import warnings
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import torch
from ase.data import chemical_symbols
from contenders import diamond

NUMBERS = [*range(1, 84), *range(89, 95)]  # the elements of MPtrj
ELEMENTS = [chemical_symbols[number] for number in NUMBERS]


def scale_forces(weights, calculator):
    """Scale the last layer's `weights`, so that the network adds 1 eV/Å to the forces of any fixed repulsion."""

    def forces_after_scaling(factor):
        for weight in weights:
            weight.data *= factor
        calculator.reset()
        return calculator.get_forces(diamond("Si", 1, "five-element"))

    learnt = forces_after_scaling(2) - forces_after_scaling(0.5)
    forces_after_scaling(1 / np.sqrt(np.mean(learnt**2)))


def mace(path, first, later, hidden_irreps="128x0e+128x1o", edge_irreps=None, heads=("Default",), **settings):
    from mace import modules  # before e3nn 0.4, which cannot be imported without it
    from mace.calculators import MACECalculator
    from mace.tools.torch_tools import default_dtype

    irreps = modules.models.o3.Irreps
    with default_dtype("float64"):
        model = modules.ScaleShiftMACE(
            **{"r_max": 6.0, "num_bessel": 10, "num_polynomial_cutoff": 5, "num_interactions": 2},
            **{"MLP_irreps": irreps(f"{16 * len(heads)}x0e"), "gate": torch.nn.functional.silu},
            **{"num_elements": len(NUMBERS), "atomic_numbers": NUMBERS, "heads": list(heads)},
            **{"max_ell": 3, "correlation": 3, "use_reduced_cg": False, "avg_num_neighbors": 4.0} | settings,
            hidden_irreps=irreps(hidden_irreps),
            edge_irreps=edge_irreps and irreps(edge_irreps),
            interaction_cls_first=modules.interaction_classes[f"RealAgnostic{first}InteractionBlock"],
            interaction_cls=modules.interaction_classes[f"RealAgnostic{later}InteractionBlock"],
            atomic_energies=np.random.default_rng(0).uniform(-9, -1, (len(heads), len(NUMBERS))),
            atomic_inter_scale=np.linspace(0.8, 1.2, len(heads)).tolist(),
            atomic_inter_shift=np.linspace(0.2, 0.4, len(heads)).tolist(),
        )
        for block in model.interactions:
            if hasattr(block, "alpha"):  # MH-1's; as initialised, 1 eV/Å would come with hundreds of eV an atom
                block.skip_tp.weight.data *= 0.02
                block.linear_res.weight.data *= 0.02
        calculator = MACECalculator(models=model, default_dtype="float64", head=heads[0])
        scale_forces([model.readouts[0].linear.weight, model.readouts[1].linear_2.weight], calculator)
    torch.save(model.requires_grad_(), path)  # the calculator froze it


def sevennet_mf_ompa(path):
    import sevenn
    import yaml
    from sevenn.calculator import SevenNetCalculator
    from sevenn.model_build import build_E3_equivariant_model
    from sevenn.parse_input import init_model_config

    preset = distribution("sevenn").locate_file("sevenn/presets/mf_ompa_fine_tune.yaml")
    config = init_model_config(yaml.safe_load(preset.read_text())["model"])
    config |= {"version": sevenn.__version__, "conv_denominator": 6.0, "use_modality": True}
    config |= {"_modal_map": {"omat24": 0, "mpa": 1}, "_number_of_modalities": 2}
    config |= {"use_modal_wise_shift": True, "use_modal_wise_scale": False, "scale": [1.0] * len(chemical_symbols)}
    trained = np.isin(range(len(chemical_symbols)), NUMBERS)
    config["shift"] = (trained * np.random.default_rng(0).uniform(-9, -1, (2, len(trained)))).tolist()
    model = build_E3_equivariant_model(config)
    calculator = SevenNetCalculator(model, "model_instance", "cpu", modal="mpa")
    scale_forces([*model.reduce_hidden_to_energy.parameters()], calculator)
    torch.save({"config": config, "model_state_dict": model.state_dict()}, path)


def nequip(path, **settings):
    from nequip.model import PresetNequIPGNNModel
    from nequip.utils.global_state import set_global_state

    set_global_state()
    model = PresetNequIPGNNModel(
        **{"seed": 0, "model_dtype": "float32", "type_names": ELEMENTS, "per_type_energy_scales": 1.0},
        **{"r_max": 6.0, "avg_num_neighbors": 30.0} | settings,
        per_type_energy_shifts={symbol: -0.1 * index for index, symbol in enumerate(ELEMENTS)},
    ).eval()
    save_nequip(path, model, [*model.model.func.per_atom_energy_readout.parameters()])


def save_nequip(path, model, last_weights):
    """A package as `nequip-package build` writes it, less what only training and compiling read."""
    import yaml
    from nequip.data.transforms import ChemicalSpeciesToAtomTypeMapper, NeighborListTransform
    from nequip.integrations.ase import NequIPCalculator
    from nequip.scripts import _package_utils as packaging

    mapper = ChemicalSpeciesToAtomTypeMapper(ELEMENTS, {symbol: symbol for symbol in ELEMENTS})
    calculator = NequIPCalculator(
        model, "cpu", transforms=[mapper, NeighborListTransform(r_max=float(model.metadata["r_max"]))]
    )
    scale_forces(last_weights, calculator)
    metadata = {"package_version_id": 2, "available_models": ["eager"], "atom_types": dict(enumerate(ELEMENTS))}
    with torch.package.PackageExporter(path) as package:
        package.mock([f"{name}.**" for name in packaging._MOCK_MODULES])
        package.extern([f"{name}.**" for name in packaging._EXTERNAL_MODULES])
        package.intern([f"{name}.**" for name in packaging._INTERNAL_MODULES])
        package.save_text("model", "package_metadata.txt", yaml.dump(metadata))
        package.save_pickle("model", "eager_model.pkl", torch.nn.ModuleDict({"sole_model": model}))


SHORT_RANGE = {"pair_repulsion": True, "distance_transform": "Agnesi"}
ARCHITECTURES = {
    "mace-mp-0.model": functools.partial(mace, first="Residual", later="Residual"),
    "mace-mpa-0.model": functools.partial(mace, first="Density", later="DensityResidual", **SHORT_RANGE),
    "mace-mh-1.model": functools.partial(  # as pre-trained, with one head
        mace,
        **{"first": "ResidualNonLinear", "later": "ResidualNonLinear", "apply_cutoff": False},
        **{"hidden_irreps": "512x0e+512x1o", "edge_irreps": "128x0e+128x1o", "use_edge_irreps_first": True},
        **{"use_agnostic_product": True, **SHORT_RANGE},
    ),
    "mace-two-heads.model": functools.partial(  # small, with what the later foundation models add
        mace,
        **{"first": "Density", "later": "DensityResidual", "heads": ("pbe", "r2scan")},
        **{"hidden_irreps": "32x0e+32x1o", "max_ell": 2, "correlation": 2, **SHORT_RANGE},
    ),
    "sevennet-mf-ompa.pth": sevennet_mf_ompa,
    "nequip-l.nequip.zip": functools.partial(nequip, preset="L"),
    "nequip-small.nequip.zip": functools.partial(
        nequip, preset="M", r_max=5.0, num_features=32, parity=True, type_embed_num_features=None
    ),
}


def save(name, folder):
    torch.manual_seed(0)
    ARCHITECTURES[name](folder / name)
    return folder / name


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("files", nargs="+", choices=ARCHITECTURES, metavar="FILE", help=", ".join(ARCHITECTURES))
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    for name in arguments.files:
        print(save(name, arguments.folder), flush=True)


if __name__ == "__main__":
    main()
