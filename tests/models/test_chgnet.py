"""CHGNets with other settings than the published ones. The file runs itself in a process that has the package."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest


@pytest.mark.slow
def test_other_settings_match_the_authors_calculator_atom_by_atom_or_are_refused(tmp_path):
    from subjects import side

    with side() as call:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(call("packages", "chgnet"))}
    done = subprocess.run([sys.executable, __file__], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def main():
    import torch
    from chgnet.model import CHGNet

    from atomjit.interop.convert import capture
    from atomjit.models.chgnet import build
    from atomjit.support.errors import ModelError

    def built(**settings):
        torch.manual_seed(0)
        model = CHGNet(atom_fea_dim=8, bond_fea_dim=6, angle_fea_dim=4, n_conv=3, atom_graph_cutoff=4, **settings)
        model.bond_weights_bg.weight.data *= 10
        model.mlp.layers[-1].weight.data *= 10
        torch.save({"model": model.as_dict()}, "model.pth.tar")
        return build(Path("model.pth.tar"))

    for settings, elements in (
        ({"mlp_out_bias": True, "gMLP_norm": None}, 89),  # as 0.2.0, where a structure with no angle is special
        ({"conv_norm": "batch", "update_angle": False, "composition_model": "MP-r2SCAN"}, 88),
        ({"update_bond": False, "composition_model": None, "is_intensive": False}, 94),
    ):
        model = built(**settings)
        assert len(model.elements) == elements
        program = capture(model.module, cutoff=model.cutoff, elements=model.elements, angle_cutoff=model.angle_cutoff)
        assert program.paddable and len(program.probes) == 6  # among them a lone atom, and a dimer
        for probe in program.probes:
            atoms = probe.atoms
            atoms.calc = model.calculator()
            np.testing.assert_allclose(atoms.get_potential_energies(), probe.expected.energies, rtol=0, atol=2e-5)
            assert atoms.get_potential_energy() == pytest.approx(probe.expected.energy, abs=2e-5 * len(atoms))
            np.testing.assert_allclose(atoms.get_forces(), probe.expected.forces, rtol=0, atol=2e-4)

    for settings in {"mlp_first": False}, {"composition_model": "MPF"}:
        with pytest.raises(ModelError, match="not a sum over atoms"):
            built(**settings)


if __name__ == "__main__":
    main()
