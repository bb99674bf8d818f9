"""UMA-S 1.1 with random weights."""

from pathlib import Path
from typing import Any

import hydra
import torch
from fairchem.core.units.mlip_unit.api.inference import MLIPInferenceCheckpoint

_TASKS = ["oc20", "odac", "omat", "omc", "omol"]
_UMA = "fairchem.core.models.uma"
_BACKBONE = {
    "model": f"{_UMA}.escn_moe.eSCNMDMoeBackbone",
    "num_experts": 32,
    "use_composition_embedding": True,
    "num_layers": 4,
    "cutoff": 6.0,
    "num_distance_basis": 64,
    "ff_type": "spectral",
    "chg_spin_emb_type": "rand_emb",
    "dataset_mapping": {task: task for task in _TASKS},
    "direct_forces": False,
    "regress_stress": True,
}
_SMALL = {
    "num_experts": 3,
    "num_layers": 2,
    "sphere_channels": 8,
    "hidden_channels": 6,
    "edge_channels": 4,
    "num_distance_basis": 10,
}


def _task(dataset: str, quantity: str) -> dict[str, Any]:
    package = "fairchem.core.modules.normalization"
    task = {
        "_target_": "fairchem.core.units.mlip_unit.mlip_unit.Task",
        "name": f"{dataset}_{quantity}",
        "level": "atom" if quantity == "forces" else "system",
        "property": quantity,
        "out_spec": {"dim": {"energy": [1], "forces": [3], "stress": [1, 9]}[quantity], "dtype": "float32"},
        "normalizer": {"_target_": f"{package}.normalizer.Normalizer", "mean": 0.0, "rmsd": 10.0},
        "datasets": [dataset],
    }
    if quantity == "energy":
        task["element_references"] = {
            "_target_": f"{package}.element_references.ElementReferences",
            "element_references": {"_target_": "torch.DoubleTensor", "_args_": [(-10 * torch.rand(100)).tolist()]},
        }
    return task


def write(folder: Path, small: bool, release: str = "UMA-1.1", **settings: Any) -> Path:
    """`settings` replace the backbone's own. Without experts it is an eSEN. Release 1.2 has a head for each task."""
    head = {
        "head_cls": f"{_UMA}.escn_md.MLP_EFS_Head",
        "head_kwargs": {"wrap_property": False},
        "dataset_names": _TASKS,
    }
    wrapper = "DatasetSpecificMoEWrapper" if release == "UMA-S-1.2" else "DatasetSpecificSingleHeadWrapper"
    config = {
        "_target_": "fairchem.core.models.base.HydraModel",
        "model_id": release,
        "backbone": _BACKBONE | (_SMALL if small else {}) | settings,
        "heads": {"energyandforcehead": {"module": f"{_UMA}.escn_moe.{wrapper}", **head}},
        "pass_through_head_outputs": True,
    }
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = hydra.utils.instantiate(config)
        for name, weight in model.named_parameters():
            if "affine" in name or "source_embedding" in name or "target_embedding" in name:
                weight += 0.2 * torch.randn_like(weight)  # as made, these would hide a mistake in their use
            elif name.startswith("backbone") and name.endswith(".weights"):
                weight *= 2 * len(weight) ** 0.5  # a mean of random experts would be too small to matter
            elif name.endswith(".weights"):
                weight *= 2  # the head's are chosen by task, not mixed
            elif name.endswith("rad_func.net.6.weight"):
                weight *= 4  # for forces of about 1 eV/Å
        tasks = [_task(dataset, quantity) for dataset in _TASKS for quantity in ("energy", "forces", "stress")]
    weights = model.state_dict()
    averaged = {"n_averaged": torch.tensor(1)} | {f"module.{name}": weight for name, weight in weights.items()}
    path = folder / "uma-random.pt"
    torch.save(MLIPInferenceCheckpoint(config, weights, averaged, tasks), path)
    return path
