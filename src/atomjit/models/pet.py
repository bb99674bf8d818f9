"""PET: its authors' layers from the `metatrain` package, behind the converter's contract.

The authors keep every feature in [atoms, neighbours, ...]. Only attention needs that, so the rest runs on edges.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from metatomic.torch import unit_conversion_factor
from metatomic_ase import MetatomicCalculator
from metatrain.pet.modules.adaptive_cutoff import DEFAULT_MIN_PROBE_CUTOFF, get_adaptive_cutoffs_solver
from metatrain.pet.modules.utilities import cutoff_func_bump, cutoff_func_cosine
from metatrain.utils.io import load_model
from torch import Tensor

from atomjit.models.built import BuiltModel, choose_head, species_table, symbols_of
from atomjit.models.locate import locate
from atomjit.support.errors import ModelError

_Attend = Callable[[Any, Tensor, Tensor], tuple[Tensor, Tensor]]
_UNSEEN = -1e30  # a logit whose weight is exactly zero


class Pet(torch.nn.Module):
    """One energy target of a `PET`."""

    def __init__(self, model: Any, target: str) -> None:
        super().__init__()
        self.backend, self.target, self.search_width = model.backend, target, model.cutoff_width_adaptive
        self.species = torch.nn.Buffer(species_table(model.atomic_types))
        self.to_ev = unit_conversion_factor(model.outputs[target].unit or "eV", "eV")
        self.scale = float(model.scaler.model.scales[target].block().values.item())
        composition, *repulsion = model.additive_models
        self.offsets = torch.nn.Buffer(composition.model.weights[target].block().values.flatten() * self.to_ev)
        self.repulsion = None
        if repulsion and target in repulsion[0].outputs:
            self.repulsion = repulsion[0]
            self.repulsion.dataset_info = self.repulsion.outputs = None  # TorchScript objects, which cannot be copied
        self.cutoff = max(self.backend.cutoff, getattr(self.repulsion, "cutoff_radius", 0))

    def forward(self, data: Any) -> Tensor:
        backend, (senders, receivers) = self.backend, data.edge_index
        species, lengths = self.species[data.z], data.edge_vec.norm(dim=1)
        weights, kept = self._weights(data, lengths)
        energies, pairs = lengths.new_zeros(len(data.z)), torch.zeros_like(lengths)
        for k, (nodes, edges) in enumerate(self._features(data, lengths, _attention(data, weights, kept))):
            (of_nodes,) = backend.node_last_layers[self.target][k].values()
            (of_edges,) = backend.edge_last_layers[self.target][k].values()
            energies = energies + of_nodes(backend.node_heads[self.target][k](nodes))[:, 0]
            pairs = pairs + of_edges(backend.edge_heads[self.target][k](edges))[:, 0]
        pairs = pairs * weights * self.scale
        if self.repulsion:
            pairs = pairs + self.repulsion.get_pairwise_zbl(data.z[receivers], data.z[senders], lengths)
        received = torch.zeros_like(energies).index_add(0, receivers, pairs)
        return (energies * self.scale + received) * self.to_ev + self.offsets[species]

    def _weights(self, data: Any, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Each edge's envelope, and whether the authors would keep that edge."""
        backend, (senders, receivers) = self.backend, data.edge_index
        reach = backend.cutoff
        if wanted := backend.num_neighbors_adaptive:
            search = (
                _cutoffs_on_grid if backend.adaptive_cutoff_method.lower() == "grid" else get_adaptive_cutoffs_solver
            )
            own = search(receivers, lengths, wanted, len(data.z), backend.cutoff, self.search_width)
            reach = (own[senders] + own[receivers]) / 2
        envelope = cutoff_func_bump if backend.cutoff_function.lower() == "bump" else cutoff_func_cosine
        return envelope(lengths, reach, backend.cutoff_width), lengths <= reach

    def _features(self, data: Any, lengths: Tensor, attend: _Attend) -> list[tuple[Tensor, Tensor]]:
        """Of the atoms and the edges, for each readout."""
        backend, species = self.backend, self.species[data.z]
        senders, geometry = data.edge_index[0], torch.cat([data.edge_vec, lengths[:, None]], dim=1)
        conditioning, read_each_layer = backend.system_conditioning, backend.featurizer_type == "residual"
        state = conditioning(data.charge, data.spin, data.batch) if conditioning else None
        messages, features = backend.edge_embedder(species)[senders], []
        for k, block in enumerate(backend.gnn_layers):
            if read_each_layer or k == 0:
                nodes = backend.node_embedders[k](species)
            neighbours = [] if block.is_first else [block.neighbor_embedder(species)[senders]]
            edges = block.compress(torch.cat([block.edge_embedder(geometry), *neighbours, messages], dim=1))
            for layer in block.trans.layers:
                nodes, edges = _transform(layer, nodes, edges, attend)
            nodes = nodes if state is None else nodes + state
            returning = edges[data.edge_reverse]
            if read_each_layer:
                features.append((nodes, edges))
                messages = (messages + returning) / 2
            else:
                both = backend.combination_norms[k](torch.cat([edges, returning], dim=1))
                messages = messages + edges + backend.combination_mlps[k](both)
        return features or [(nodes, messages)]


def _transform(layer: Any, nodes: Tensor, edges: Tensor, attend: _Attend) -> tuple[Tensor, Tensor]:
    """A `TransformerLayer`, whose tokens are an atom and the edges that it receives."""
    tokens = layer.center_contraction(nodes), edges
    if layer.transformer_type == "PostLN":
        changes = attend(layer.attention, *tokens)
        normed = [layer.norm_attention(token + change) for token, change in zip(tokens, changes, strict=True)]
        centres, edges = (layer.norm_mlp(token + layer.mlp(token)) for token in normed)
    else:
        centres, change = attend(layer.attention, *map(layer.norm_attention, tokens))
        edges = edges + change
        edges = edges + layer.mlp(layer.norm_mlp(edges))
    if not layer.expanded_node_features:
        return centres, edges
    nodes = nodes + layer.center_expansion(centres)
    return nodes + layer.center_mlp(layer.norm_center_features(nodes)), edges


def _attention(data: Any, weights: Tensor, kept: Tensor) -> _Attend:
    slots = data.neighbour_edges

    def attend(block: Any, nodes: Tensor, edges: Tensor) -> tuple[Tensor, Tensor]:
        logits = torch.where(kept, weights.clamp(min=block.epsilon).log(), _UNSEEN)
        logits = torch.nn.functional.pad(torch.where(data.neighbour_mask, logits[slots], _UNSEEN), (1, 0))
        queries, keys, values = (
            torch.cat([centre[:, None], around[slots]], dim=1).unflatten(2, (block.num_heads, -1)).transpose(1, 2)
            for centre, around in zip(*(block.input_linear(x).chunk(3, dim=1) for x in (nodes, edges)), strict=True)
        )
        scores = queries / (block.head_dim**0.5 * block.temperature) @ keys.mT + logits[:, None, None]
        mixed = (scores.softmax(dim=3) @ values).transpose(1, 2).flatten(2)
        return block.output_linear(mixed[:, 0]), block.output_linear(mixed[data.edge_index[1], data.edge_slot + 1])

    return attend


def _cutoffs_on_grid(centres: Tensor, lengths: Tensor, wanted: float, atoms: int, most: float, width: float) -> Tensor:
    """For each atom, a mean of the trial cutoffs that hold about `wanted` neighbours.

    The authors' function normalises by a maximum over the whole batch, which cancels but would rule out padding.
    """
    trials = torch.arange(DEFAULT_MIN_PROBE_CUTOFF, most, width / 4, dtype=torch.float64).to(lengths)
    counts = lengths.new_zeros(atoms, len(trials)).index_add(
        0, centres, cutoff_func_bump(lengths[:, None], trials, width)
    )
    excess = counts + wanted * (torch.linspace(0, 1, len(trials)) ** 3 - 1)
    (differences,) = torch.gradient(torch.eye(len(trials)), dim=1)
    slopes = (excess @ differences).abs().clamp(min=1e-12)
    return (-0.5 * (excess / slopes) ** 2).softmax(dim=1) @ trials


def build(model: str | os.PathLike[str], head: str | None = None) -> BuiltModel:
    """Read a metatrain .ckpt file, which is a pickle and so must be trusted. Heads are the energy's variants."""
    path = locate(model)
    network = _read_network(path)
    targets = [name for name in network.target_names if name.partition("/")[0] == "energy"]
    if not targets:
        raise ModelError(f"{path} predicts no energy, only {', '.join(network.target_names)}. Use a potential.")
    variants = [name.partition("/")[2] or "default" for name in targets]
    target = "energy" if head is None and "energy" in targets else targets[choose_head(path.name, variants, head)]

    def calculator() -> MetatomicCalculator:
        # Read again, because the adapter changes its model.
        return MetatomicCalculator(
            _read_network(path).export(), device="cpu", variants={"energy": target.partition("/")[2] or None}
        )

    module = Pet(network, target).eval()
    return BuiltModel(module, module.cutoff, symbols_of(network.atomic_types), calculator)


def _read_network(path: Path) -> Any:
    try:
        network = load_model(path.resolve())  # which would download a relative path that looks like an address
    except Exception as error:
        raise ModelError(
            f"The installed metatrain cannot open {path} ({type(error).__name__}: {error}). "
            "Give a PET checkpoint that 'mtt export' accepts."
        ) from error
    if type(network).__name__ == "LLPRUncertaintyModel":
        network = network.model  # the wrapper only adds estimates of the error
    if (kind := type(network).__name__) != "PET":
        raise ModelError(f"{path} holds a {kind}. Of metatrain's architectures, only PET loads.")
    if network.long_range:
        raise ModelError(f"{path} has long-range features, which energies from edges would leave out. Use metatrain.")
    unit = network.dataset_info.length_unit
    if unit and unit_conversion_factor(unit, "angstrom") != 1:
        raise ModelError(f"{path} measures lengths in {unit}. Only models that were trained in Å load.")
    return network
