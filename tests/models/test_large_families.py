"""Variants of Orb, PET and UMA against their authors' calculators, and what is refused of them.

Each family's checkpoints are written, converted and given to its authors' calculator in one process that has its
packages: this file, run as a script.
"""

import os
import pickle
import subprocess
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, molecule

from atomjit import load
from atomjit.models.capture_process import checked_program
from atomjit.models.families import FAMILIES
from atomjit.models.formats import family_of
from atomjit.models.install import install
from atomjit.models.packages import search_path
from atomjit.program.storage import save_program
from atomjit.support.errors import ModelError, StructureError

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
NEW_PET = {
    "d_node": 12,
    "normalization": "RMSNorm",
    "activation": "SwiGLU",
    "transformer_type": "PreLN",
    "featurizer_type": "feedforward",
    "cutoff_function": "Bump",
    "cutoff_width": 0.5,
    "cutoff": 5.5,
    "num_neighbors_adaptive": 8,
}
# Family, head and the checkpoint's settings.
VARIANTS = {
    "orb-omol": ("orb", None, {"molecules": True}),
    "pet-solver": ("pet", None, {**NEW_PET, "system_conditioning": True}),
    "pet-grid-zbl": (
        "pet",
        "b",
        {**NEW_PET, "adaptive_cutoff_method": "grid", "zbl": True, "targets": ("energy", "energy/b")},
    ),
    "uma-1.2": ("fairchem", "omol", {"release": "UMA-S-1.2", "charge_balanced_channels": [0, 1]}),
    "esen": (
        "fairchem",
        "omol",
        {"num_experts": 0, "lmax": 3, "chg_spin_emb_type": "pos_emb", "use_dataset_embedding": False},
    ),
}
# Family, the checkpoint's settings, and the reason given.
REFUSED = {
    "orb-direct": ("orb", {}, "forces directly"),
    "orb-long-range": ("orb", {}, "long-range"),
    "orb-v3-conservative-20": ("orb", {}, "20 nearest"),
    "orb-no-head": ("orb", {}, "heads.energy"),
    "pet-no-energy": ("pet", {"targets": ("mtt::gap",)}, "predicts no energy"),
    "esen-direct": ("fairchem", {"direct_forces": True}, "forces directly"),
    "esen-grid": ("fairchem", {"act_type": "s2"}, "random angle"),
}


def frames():
    """Unlike in composition, charge and spin. The perfect crystal has edges along the poles of UMA's frames."""
    salt, radical = bulk("NaCl", "rocksalt", a=5.3), molecule("CH3O", cell=[9, 9, 9])
    radical.rattle(0.05, seed=0)
    found = [salt, radical, radical.copy()]
    for atoms, (charge, spin) in zip(found, [(0, 1), (0, 2), (-2, 4)], strict=True):
        atoms.info = {"charge": charge, "spin": spin}
    return found


def orb_to_refuse(name, path):
    import torch
    from orb_models.forcefield import pretrained

    weights, sizes = torch.load(path), {"latent_dim": 8, "base_mlp_hidden_dim": 8}
    if name == "orb-direct":
        weights = pretrained.orb_v3_direct_architecture(**sizes).state_dict()
    elif name == "orb-long-range":
        weights = pretrained.orb_v3_conservative_architecture(**sizes, has_electrostatics=True).state_dict()
    elif name == "orb-no-head":
        del weights["heads.energy.reference.linear.weight"]
    torch.save(weights, path := path.with_stem(name))
    return path


def tune_and_wrap(path):
    """As PET's users fine-tune it, and as its authors publish it: inside a model of its error."""
    import torch
    from metatrain.llpr.model import LLPRUncertaintyModel
    from metatrain.pet.modules.finetuning import apply_finetuning_strategy
    from metatrain.utils.io import load_model

    torch.manual_seed(0)
    strategy = {"method": "lora", "config": {}, "inherit_heads": {}}
    model = apply_finetuning_strategy(load_model(path), strategy)
    wrapper = LLPRUncertaintyModel({"num_ensemble_members": {}}, model.dataset_info)
    wrapper.set_wrapped_model(model)
    checkpoint = wrapper.get_checkpoint()
    checkpoint["wrapped_model_checkpoint"]["best_model_state_dict"]["finetune_config"] = strategy
    torch.save(checkpoint, path)


def prepare(family, folder):
    """Export each variant, and keep its authors' results and the reasons for refusals."""
    write, adapter = import_module(f"checkpoints.{family}").write, import_module(f"atomjit.models.{family}")
    found = {}
    for name, (own, head, settings) in VARIANTS.items():
        if own == family:
            path = write(folder, True, **settings)
            if name == "pet-solver":
                tune_and_wrap(path)
            assert family_of(path) == FAMILIES[family]
            program = checked_program(FAMILIES[family], path, name, head)
            # Loading compiles a step for each size of probe, which the test of every family already pays for.
            save_program(replace(program, probes=program.probes[:1]), folder / f"{name}.atomjit")
            calculator, found[name] = adapter.build(path, head).calculator(), []
            for atoms in frames():
                calculator.reset()
                atoms.calc = calculator
                found[name].append((float(atoms.get_potential_energy()), atoms.get_forces()))
    for name, (own, settings, _) in REFUSED.items():
        if own == family:
            path = write(folder, True, **settings)
            with pytest.raises(ModelError) as refusal:
                adapter.build(orb_to_refuse(name, path) if family == "orb" else path)
            found[name] = str(refusal.value)
    (folder / "found").write_bytes(pickle.dumps(found))


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folders = {}

    def of(family):
        python = sys.executable if sys.version_info >= FAMILIES[family].python else ROOT / ".venv-orb/bin/python"
        if not os.path.exists(python):
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs a newer Python in {python}")
        if family not in folders:
            folder = tmp_path_factory.mktemp(family)
            process = subprocess.run([python, __file__, family, folder], capture_output=True, text=True)
            assert process.returncode == 0, process.stderr[-4000:]
            folders[family] = folder, pickle.loads((folder / "found").read_bytes())
        return folders[family]

    return of


@pytest.mark.filterwarnings("ignore:pet-grid-zbl ignores charge")
@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_its_authors_results_for_unlike_structures_in_one_call(prepared, name):
    folder, found = prepared(VARIANTS[name][0])
    results = load(folder / f"{name}.atomjit").predict(frames())
    for result, (energy, forces) in zip(results, found[name], strict=True):
        assert result.energy == pytest.approx(energy, abs=2e-5 * len(forces))
        np.testing.assert_allclose(result.forces, forces, atol=1e-4 * max(1, np.abs(forces).max()))
    if name != "pet-grid-zbl":
        assert abs(results[1].energy - results[2].energy) > 0.01


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_followed_is_refused_with_the_reason(prepared, name):
    family, _, reason = REFUSED[name]
    assert reason in prepared(family)[1][name]


@pytest.mark.parametrize(
    ("name", "atoms", "reason"),
    [
        ("orb-omol", bulk("C"), "158 neighbours"),
        ("esen", bulk("H", "sc", a=1.3), "neighbours"),
        ("esen", Atoms("O"), "lone atoms"),
        ("pet-solver", Atoms("O", info={"charge": -11}), "from -10 to 10"),
    ],
)
def test_a_structure_that_the_authors_treat_in_another_way_is_refused(prepared, name, atoms, reason):
    potential = load(prepared(VARIANTS[name][0])[0] / f"{name}.atomjit")
    with pytest.raises(StructureError, match=reason):
        potential.predict([atoms])


if __name__ == "__main__":
    if sys.argv[-1] == "ready":
        prepare(sys.argv[1], Path(sys.argv[2]))
    else:
        install(FAMILIES[sys.argv[1]])
        path = os.pathsep.join([*search_path(FAMILIES[sys.argv[1]]), str(ROOT / "benchmarks")])
        os.execve(sys.executable, [sys.executable, *sys.argv, "ready"], os.environ | {"PYTHONPATH": path})
