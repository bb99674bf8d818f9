import subprocess
import sys

import pytest

SCRIPT = """
import torch
from allegro.model import AllegroModel
from nequip.utils.global_state import set_global_state
from atomjit.models.allegro import with_sparse_allegro

set_global_state()
inputs = {"atom_types": torch.tensor([0, 1, 1]), "edge_index": torch.randint(3, (2, 20)), "pos": torch.zeros(3, 3)}
inputs["edge_vectors"] = torch.randn(20, 3)
for settings in (
    {"l_max": 3, "num_layers": 3},
    {"l_max": 0, "num_layers": 1, "allegro_mlp_nonlinearity": None},
    {"l_max": 2, "parity": False, "tp_path_channel_coupling": False, "weight_individual_irreps": False},
):
    energy = AllegroModel(
        **{"seed": 0, "model_dtype": "float64", "type_names": ["H", "O"], "r_max": 4.0, "num_tensor_features": 3},
        **{"avg_num_neighbors": {"H": 3.0, "O": 7.0}, **settings},
        radial_chemical_embed={"_target_": "allegro.nn.TwoBodyBesselScalarEmbed"},
    ).model.func
    sparse = with_sparse_allegro(energy)
    assert sparse is not energy
    found, expected = (model(dict(inputs))["atomic_energy"] for model in (sparse, energy))
    assert expected.abs().max() > 1e-3
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)
"""


@pytest.mark.slow
def test_the_sparse_layers_equal_allegros_own_in_other_architectures():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)  # it changes torch's dtype
    assert done.returncode == 0, done.stderr
