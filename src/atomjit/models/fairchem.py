"""UMA and eSEN: their authors' layers from the `fairchem-core` package, behind the converter's contract."""

import os
from pathlib import Path
from typing import Any

import torch
from e3nn.o3 import wigner_3j
from fairchem.core import FAIRChemCalculator
from fairchem.core.units.mlip_unit import InferenceSettings, load_predict_unit
from fairchem.core.units.mlip_unit.api.inference import CHARGE_RANGE, DEFAULT_CHARGE, DEFAULT_SPIN, SPIN_RANGE
from torch import Tensor

from atomjit.interop.whole import OnlyStructure
from atomjit.models.built import BuiltModel, choose_head, symbols_of
from atomjit.models.locate import locate
from atomjit.support.errors import ModelError

_MOLECULES = "omol"  # the one task whose data have charges and spins
_ELEMENTS = (*range(1, 84), *range(89, 95))  # of the training data; a checkpoint has rows for more


class Escn(torch.nn.Module):
    """One task of an `eSCNMDBackbone`, with or without experts."""

    def __init__(self, backbone: Any, readout: torch.nn.Module, task: Any, dataset: str) -> None:
        super().__init__()
        self.backbone, self.readout, self.dataset = backbone, readout, dataset
        self.scale, self.shift = float(task.normalizer.rmsd), float(task.normalizer.mean)
        references = task.element_references
        self.offsets = torch.nn.Buffer(
            references.element_references if references else torch.zeros(backbone.max_num_elements)
        )
        # As tables, because some of the authors' embeddings select rows by value.
        self.charges = torch.nn.Buffer(backbone.charge_embedding(torch.arange(CHARGE_RANGE[0], CHARGE_RANGE[1] + 1)))
        self.spins = torch.nn.Buffer(backbone.spin_embedding(torch.arange(SPIN_RANGE[1] + 1)))
        self.only_structure = OnlyStructure()
        self.couplings = [
            wigner_3j(degree - 1, 1, degree, dtype=torch.float64) * (2 * degree + 1) ** 0.5
            for degree in range(2, backbone.lmax + 1)
        ]

    def forward(self, data: Any) -> Tensor:
        backbone, (senders, receivers), lengths = self.backbone, data.edge_index, data.edge_vec.norm(dim=1)
        counts = lengths.new_zeros(data.num_graphs).index_add(0, data.batch, lengths.new_ones(len(data.z))).clamp(min=1)
        if self.dataset == _MOLECULES:
            charge, spin = data.charge, data.spin
        else:
            charge, spin = (torch.full((data.num_graphs,), value) for value in (DEFAULT_CHARGE, DEFAULT_SPIN))
        state = self._state(charge, spin)
        shares = self._shares(data, state, counts) if getattr(backbone, "num_experts", 0) else None
        state = state[data.batch]
        rotations = self._rotations(data.edge_vec / lengths[:, None])
        collect = _Collector(data, rotations, backbone.envelope(lengths / backbone.cutoff), backbone.mmax)
        ends = backbone.source_embedding(data.z)[senders], backbone.target_embedding(data.z)[receivers]
        edges = torch.cat([backbone.distance_expansion(lengths), *ends], dim=1)
        start = backbone.edge_degree_embedding
        *radial, last = start.rad_func.net
        x = collect([torch.nn.Sequential(*radial)(edges)], [last.weight], last.bias) / start.rescale_factor
        x = _plus_scalars(x, backbone.sphere_embedding(data.z) + state)
        for block in backbone.blocks:
            by_degree = _plus_scalars(block.norm_1(x), state).split([2 * k + 1 for k in range(len(rotations))], dim=1)
            scalars, *pairs = (torch.cat([part[senders], part[receivers]], dim=2) for part in by_degree)
            turned = [scalars, *(rotation @ pair for rotation, pair in zip(rotations[1:], pairs, strict=True))]
            second = block.edge_wise.so2_conv_2
            weights = [_weight(layer, shares) for layer in (second.fc_m0, *(conv.fc for conv in second.so2_m_conv))]
            x = x + collect(_messages(block.edge_wise, turned, edges, shares), weights, second.fc_m0.bias)
            x = x + block.atom_wise(block.norm_2(x))
            x = backbone.balance_channels(x, charge, spin, counts, data.batch)
        # No degree is dead in the last layer: this norm divides the scalars by the size of them all.
        energies = self.readout(backbone.norm(x)[:, 0])[:, 0] * self.scale
        if self.shift:
            energies = energies + self.shift / counts[data.batch]
        return energies + self.offsets[data.z]

    def _state(self, charge: Tensor, spin: Tensor) -> Tensor:
        """The embedding of each structure's charge, spin and task."""
        parts = [self.charges[charge - CHARGE_RANGE[0]], self.spins[spin]]
        if self.backbone.use_dataset_embedding:
            parts.append(self.backbone.dataset_embedding([self.dataset]).expand(len(charge), -1))
        return torch.nn.functional.silu(self.backbone.mix_csd(torch.cat(parts, dim=1)))

    def _shares(self, data: Any, state: Tensor, counts: Tensor) -> Tensor:
        """Each expert's share in the weights. One mixture serves a whole step, which so holds one structure."""
        backbone = self.backbone
        if backbone.use_composition_embedding:
            sums = torch.zeros_like(state).index_add(0, data.batch, backbone.composition_embedding(data.z))
            counts = counts + (backbone.model_id == "UMA-S-1.2")  # that release was trained with one too many
            state = torch.cat([sums / counts[:, None], state], dim=1)
        return self.only_structure(backbone.mole_expert_coefficient_norm(backbone.routing_mlp(state)))

    def _rotations(self, directions: Tensor) -> list[Tensor]:
        """For each degree, the Wigner matrices of rotations that turn these directions into the y axis.

        The result does not depend on the roll about an edge, which the authors draw at random. Here each hemisphere
        has a frame of its own, so that no direction is singular.
        """
        x, y, z = directions.unbind(dim=1)
        side = torch.where(y < 0, -1.0, 1.0)
        bend = 1 / (y + side)
        entries = [
            1 - side * bend * x * x,
            -side * x,
            -side * bend * x * z,
            x,
            y,
            z,
            -bend * x * z,
            -z,
            side - bend * z * z,
        ]
        rotations = [torch.ones_like(y)[:, None, None], torch.stack(entries, dim=1).unflatten(1, (3, 3))]
        for coupling in self.couplings:
            size, products = coupling.shape[2], rotations[-1].flatten(1)[:, :, None] * rotations[1].flatten(1)[:, None]
            both_sides = torch.einsum("ijk,lmn->iljmkn", coupling, coupling).reshape(-1, size * size)
            rotations.append((products.flatten(1) @ both_sides).unflatten(1, (size, size)))
        return rotations


def _plus_scalars(x: Tensor, scalars: Tensor) -> Tensor:
    return torch.cat([x[:, :1] + scalars[:, None], x[:, 1:]], dim=1)


def _messages(layer: Any, x: list[Tensor], edges: Tensor, shares: Tensor | None) -> list[Tensor]:
    """The first convolution of an `Edgewise`, and its gate: from features by degree to messages by order.

    In an edge's own frame orders do not mix, and m and -m are the real and imaginary parts of a complex linear layer.
    """
    first, hidden, degrees = layer.so2_conv_1, layer.hidden_channels, len(x)
    radial = first.rad_func(edges).split(first.edge_split_sizes, dim=1)

    def of_order(m: int) -> Tensor:
        return torch.cat([x[k][:, k + m] for k in range(abs(m), degrees)], dim=1) * radial[abs(m)]

    axial = torch.nn.functional.linear(of_order(0), _weight(first.fc_m0, shares), first.fc_m0.bias)
    gates, scalars, rest = axial.split([(degrees - 1) * hidden, hidden, (degrees - 1) * hidden], dim=1)
    gates = gates.sigmoid()
    messages = [torch.cat([torch.nn.functional.silu(scalars), rest * gates], dim=1)]
    for m, conv in enumerate(first.so2_m_conv, start=1):
        parts = _complex_linear(_weight(conv.fc, shares), of_order(m), of_order(-m))
        messages.append(torch.cat([part * gates[:, (m - 1) * hidden :] for part in parts], dim=1))
    return messages


class _Collector:
    """A linear layer in each edge's frame, the rotation back, and the sum into the receiver.

    All three are linear, so the sum can come first, and the layer then runs for each atom instead of each edge.
    """

    def __init__(self, data: Any, rotations: list[Tensor], envelope: Tensor, orders: int) -> None:
        self.slots, self.degrees = data.neighbour_edges, len(rotations)

        def in_slots(m: int) -> Tensor:
            rows = torch.cat([rotations[k][:, k + m] for k in range(abs(m), self.degrees)], dim=1) * envelope[:, None]
            return torch.where(data.neighbour_mask[:, :, None], rows[self.slots], 0)

        # For each order, [atoms, components, slots]; both axes have real and imaginary parts above order 0.
        self.factors = [in_slots(0).mT]
        for m in range(1, orders + 1):
            real, imaginary = in_slots(m), in_slots(-m)
            parts = torch.stack([real, imaginary], dim=3), torch.stack([imaginary, -real], dim=3)
            self.factors.append(torch.stack(parts, dim=2).flatten(3).flatten(1, 2).mT)

    def __call__(self, messages: list[Tensor], weights: list[Tensor], bias: Tensor) -> Tensor:
        """From [edges, width] for each order, to [atoms, components, channels]."""
        sizes, atoms = [2 * k + 1 for k in range(self.degrees)], len(self.slots)
        totals = self.factors[0].sum(dim=2, keepdim=True).split(sizes, dim=1)
        results = [total * part for total, part in zip(totals, bias.chunk(self.degrees), strict=True)]
        for m, (factors, message, weight) in enumerate(zip(self.factors, messages, weights, strict=False)):
            sums = factors @ message[self.slots].reshape(atoms, factors.shape[2], weight.shape[1])
            sums = sums.reshape(atoms, sum(sizes[m:]), message.shape[1]).split(sizes[m:], dim=1)
            matrices = (torch.cat(weight.chunk(2), dim=1) if m else weight).chunk(self.degrees - m)
            for k, (part, matrix) in enumerate(zip(sums, matrices, strict=True), start=m):
                results[k] = results[k] + (part.flatten(0, 1) @ matrix.T).unflatten(0, part.shape[:2])
        return torch.cat(results, dim=1)


def _complex_linear(weight: Tensor, real: Tensor, imaginary: Tensor) -> tuple[Tensor, Tensor]:
    """In three real products instead of four."""
    a, b = weight.T.chunk(2, dim=1)
    common = (real + imaginary) @ a
    return common - imaginary @ (a + b), common + real @ (b - a)


def _weight(layer: Any, shares: Tensor | None) -> Tensor:
    if isinstance(layer, torch.nn.Linear):
        return layer.weight
    return (shares @ layer.weights.flatten(1)).view(layer.weights.shape[1:])


def build(model: str | os.PathLike[str], head: str | None = None) -> BuiltModel:
    """Read an inference checkpoint, which is a pickle and so must be trusted. Heads are its tasks."""
    path = locate(model)
    unit = _read_unit(path)
    network = unit.model.module
    _require_supported(path, network.backbone)
    datasets = sorted(unit.dataset_to_tasks)
    dataset = datasets[choose_head(path.name, datasets, head)]
    task = next(task for task in unit.dataset_to_tasks[dataset] if task.property == "energy")
    module = Escn(network.backbone, _readout(path, network, dataset), task, dataset)
    elements = symbols_of([z for z in _ELEMENTS if z < min(network.backbone.max_num_elements, len(module.offsets))])
    return BuiltModel(
        module.eval(),
        float(network.backbone.cutoff),
        elements,
        lambda: FAIRChemCalculator(unit, dataset),
        most_neighbours=most if (most := network.backbone.max_neighbors) > 0 else None,
        no_lone_atom=not getattr(network, "supports_single_atoms", False),
    )


def _read_unit(path: Path) -> Any:
    try:
        unit = load_predict_unit(path, InferenceSettings(activation_checkpointing=False), device="cpu")
    except Exception as error:
        raise ModelError(
            f"The installed fairchem-core cannot open {path} ({type(error).__name__}: {error}). "
            "Give a published checkpoint, or the inference_ckpt.pt that training writes."
        ) from error
    unit.model.requires_grad_(False)
    return unit


def _require_supported(path: Path, backbone: Any) -> None:
    if (kind := type(backbone).__name__) not in ("eSCNMDBackbone", "eSCNMDMoeBackbone"):
        problem = f"holds a {kind}, which is neither UMA nor eSEN"
    elif backbone.regress_config.direct_forces:
        problem = "predicts forces directly, so they are not the gradient of its energy"
    elif backbone.act_type != "gate":
        problem = "has activations on a grid, so its results depend on a random angle"
    elif getattr(backbone, "mole_type", "so2") not in ("so2", "so2m0"):
        problem = "has experts outside its convolutions"
    else:
        return
    raise ModelError(f"{path} {problem}. Use UMA, or an eSEN with 'conserving' in its name.")


def _readout(path: Path, network: Any, dataset: str) -> torch.nn.Module:
    """The network from an atom's scalar features to its energy."""
    wrapper, *others = network.output_heads.values()
    head = getattr(wrapper, "head", wrapper)
    if others or type(head).__name__ != "MLP_EFS_Head" or head.reduce != "sum":
        raise ModelError(f"{path} has other heads than one MLP_EFS_Head that sums over atoms. Use fairchem for it.")
    layers = list(head.energy_block)
    for k, layer in enumerate(layers):
        if hasattr(layer, "num_experts"):  # one for each task
            layers[k] = torch.nn.Linear(layer.in_features, layer.out_features)
            layers[k].load_state_dict(
                {"weight": layer.weights[wrapper.dataset_name_to_exp[dataset]], "bias": layer.bias}
            )
    return torch.nn.Sequential(*layers)
