"""Allegro, as a NequIP package. Writing one needs nequip-allegro; loading it does not."""

from pathlib import Path

from architectures import ELEMENTS, save_nequip


def write(folder: Path, small: bool, **settings) -> Path:
    from allegro.model import AllegroModel
    from nequip.utils.global_state import set_global_state

    set_global_state()
    width = 16 if small else 64
    sizes = {"l_max": 2, "num_layers": 2, "num_scalar_features": width, "num_tensor_features": width // 2}
    sizes |= {f"{name}_mlp_hidden_layers_width": width for name in ("scalar_embed", "allegro", "readout")}
    model = AllegroModel(
        **{"seed": 0, "model_dtype": "float32", "type_names": ELEMENTS, "r_max": 5.0, "avg_num_neighbors": 30.0},
        **sizes | settings,
        radial_chemical_embed={"_target_": "allegro.nn.TwoBodyBesselScalarEmbed", "num_bessels": 8},
        per_type_energy_scales=1.0,
        per_type_energy_shifts={symbol: -0.1 * index for index, symbol in enumerate(ELEMENTS)},
    ).eval()
    save_nequip(folder / "allegro.nequip.zip", model, [*model.model.func.edge_readout.parameters()][-1:])
    return folder / "allegro.nequip.zip"
