"""Orb v3, conservative: its authors' modules from the `orb-models` package, behind the converter's contract."""

import os
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from orb_models.common.models.nn_util import get_cutoff
from orb_models.forcefield.forcefield_adapter import ForcefieldAtomsAdapter
from orb_models.forcefield.inference.calculator import ORBCalculator
from orb_models.forcefield.pretrained import orb_v3_conservative_architecture
from torch import Tensor

from atomjit.models.built import BuiltModel, choose_head, symbols_of
from atomjit.models.locate import locate
from atomjit.models.torch_file import read_torch_data
from atomjit.support.errors import ModelError

# A checkpoint is bare weights. These settings are in the authors' code, and the elements are those of their data.
_CUTOFF, _MOST_NEIGHBOURS = 6.0, 120
_ASSUMED = "Run with every neighbour, as Orb's 'inf' models are. That is wrong for weights tuned from a '20' model"
_IN_MOLECULES = range(1, 84)
_IN_CRYSTALS = (*_IN_MOLECULES, *range(89, 95))
_BOHR, _COULOMB = 0.529, 14.3996  # Å and eV Å, rounded as the authors round them


class Orb(torch.nn.Module):
    """The energy of a `ConservativeForcefieldRegressor`. It is a function of the atoms' mean features."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.network, self.head, self.repulsion = model.model, model.heads["energy"], model.pair_repulsion_fn

    def forward(self, data: Any) -> Tensor:
        def summed(values: Tensor) -> Tensor:
            return values.new_zeros(data.num_graphs, *values.shape[1:]).index_add(0, data.batch, values)

        counts = summed(data.edge_vec.new_ones(len(data.z))).clamp(min=1)
        mean = summed(self._features(data)) / counts[:, None]
        shares = self.head.normalizer.inverse(self.head.mlp(mean)[:, 0])[data.batch]
        # The published models were trained with the repulsion's mean over atoms, not its sum.
        shares = shares + self._repulsion(data) / counts[data.batch]
        return summed(shares + self.head.reference.linear.weight.flatten()[data.z])

    def _features(self, data: Any) -> Tensor:
        network = self.network
        receivers, senders = data.edge_index  # Orb's vectors run from its senders to its receivers
        graph = SimpleNamespace(node_features={"atomic_numbers": data.z}, edge_features={"vectors": data.edge_vec})
        nodes, edges = network._encoder(network.featurize_nodes(graph), network.featurize_edges(graph))
        envelope, state = get_cutoff(data.edge_vec.norm(dim=1)), None
        if conditioner := network.conditioner:
            parts = conditioner.charge_embedding(data.charge), conditioner.spin_embedding(data.spin)
            state = torch.cat(parts, dim=1)[data.batch]
        for layer in network.gnn_stacks:
            nodes, edges = layer(nodes, edges, senders, receivers, envelope, cond_nodes=state)
        return nodes

    def _repulsion(self, data: Any) -> Tensor:
        """ZBL for each atom. The authors' module gives only its mean, and takes each element for the next one."""
        zbl, lengths = self.repulsion, data.edge_vec.norm(dim=1)
        first, second = ((data.z + 1)[ends] for ends in data.edge_index)
        scaled = lengths * (first**zbl.a_exp + second**zbl.a_exp) / (zbl.a_prefactor * _BOHR)
        screening = (zbl.c.T * torch.exp(-zbl.d.T * scaled[:, None])).sum(dim=1)
        reach = zbl.covalent_radii[first] + zbl.covalent_radii[second]
        envelope = zbl._polynomial_cutoff_with_derivative(lengths, reach, zbl.p)[0]
        pairs = screening * envelope / lengths * first * second * (_COULOMB / 2)
        return pairs.new_zeros(len(data.z)).index_add(0, data.edge_index[1], pairs)


def build(model: str | os.PathLike[str], head: str | None = None) -> BuiltModel:
    """Read the weights that orb-models publishes, or that its fine-tuning script saves."""
    path = locate(model)
    choose_head(path.name, (), head)
    network = _read_network(path)

    def calculator() -> ORBCalculator:
        # In float32, whose epsilon its norms use. Its default search would first compile kernels.
        return ORBCalculator(network, ForcefieldAtomsAdapter(_CUTOFF, _MOST_NEIGHBOURS), edge_method="knn_scipy")

    elements = symbols_of(_IN_MOLECULES if network.model.conditioner else _IN_CRYSTALS)
    return BuiltModel(
        Orb(network).eval(), _CUTOFF, elements, calculator, most_neighbours=_MOST_NEIGHBOURS, notes=(_ASSUMED,)
    )


def _read_network(path: Path) -> Any:
    weights = read_torch_data(path)
    _require_supported(path, {".".join(key.split(".")[:2]) for key in weights})
    try:
        network = orb_v3_conservative_architecture(**_sizes(weights), device="cpu")
        # The authors' loader only warns of a head that lacks its weights.
        if lacking := [key for key in network.state_dict() if key.startswith("heads.energy") and key not in weights]:
            raise KeyError(lacking[0])
        network.load_state_dict(weights)
    except (KeyError, RuntimeError) as error:
        raise ModelError(
            f"{path} does not fit Orb v3's conservative architecture ({type(error).__name__}: {error}). "
            "Build the module yourself and pass it to atomjit.convert."
        ) from error
    network.pair_repulsion_fn.node_aggregation = "mean"
    return network.eval().requires_grad_(False)


def _require_supported(path: Path, parts: set[str]) -> None:
    if parts & {"heads.forces"} or any(part.startswith("node_head.") for part in parts):
        problem = "predicts forces directly, so they are not the gradient of its energy"
    elif "heads.latent_charges" in parts:
        problem = "adds long-range electrostatics, which energies from edges would leave out"
    elif re.search(r"conservative[-_]20(?!\d)", path.name):  # nothing in the file tells
        problem = "reads only each atom's 20 nearest neighbours, where atomjit gives a model all within its cutoff"
    else:
        return
    raise ModelError(
        f"{path} {problem}. Use orb-v3-conservative-inf-omat, -inf-mpa or -omol, or a model tuned from one."
    )


def _sizes(weights: dict[str, Tensor]) -> dict[str, Any]:
    def count(pattern: str) -> int:
        return sum(re.fullmatch(pattern, key) is not None for key in weights)

    hidden, latent = weights["model._encoder._node_fn.mlp.NN-0.weight"].shape
    return {
        "latent_dim": latent,
        "base_mlp_hidden_dim": hidden,
        "base_mlp_depth": count(r"model\._encoder\._node_fn\.mlp\.NN-\d+\.weight") - 1,
        "head_mlp_hidden_dim": len(weights["heads.energy.mlp.NN-0.weight"]),
        "head_mlp_depth": count(r"heads\.energy\.mlp\.NN-\d+\.weight") - 1,
        "num_message_passing_steps": count(r"model\.gnn_stacks\.\d+\._send_attn\.weight"),
        "has_charge_spin_cond": count(r"model\.conditioner\..*") > 0,
    }
