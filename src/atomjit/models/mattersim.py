"""MatterSim: its authors' layers from the `mattersim` package, with the three-body sums made without triplets."""

from pathlib import Path
from typing import Any

import torch
from mattersim.forcefield import MatterSimCalculator, Potential
from mattersim.forcefield.m3gnet.m3gnet import M3Gnet
from mattersim.forcefield.m3gnet.modules.message_passing import polynomial

from atomjit.models.angular import LegendreSums
from atomjit.models.built import BuiltModel, choose_head, symbols_of
from atomjit.models.torch_file import read_torch_data
from atomjit.support.errors import ModelError


class MatterSim(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.sums = LegendreSums([degree for degree in range(model.sbf.max_l) for _ in range(model.sbf.max_n)])

    def forward(self, data: Any) -> torch.Tensor:
        model, (senders, receivers) = self.model, data.edge_index
        lengths = data.edge_vec.norm(dim=1)
        envelope = polynomial(lengths, model.model_args["threebody_cutoff"])[:, None]
        radial = model.sbf(lengths, lengths.new_zeros(1)) * envelope  # at no angle, every P_l is 1
        # The layers weight these by the shared atom alone, so one sum serves them all.
        angles = self.sums(radial, self.sums.angular(data.edge_vec / lengths[:, None]), receivers, len(data.z))
        angles, basis = angles * envelope, model.rbf(lengths)
        atoms = model.atom_embedding(torch.nn.functional.one_hot(data.z, model.max_z + 1).to(lengths))
        bonds = model.edge_encoder(basis)
        for block in model.graph_conv:
            bonds = bonds + block.three_body.edge_gate_mlp(block.three_body.atom_mlp(atoms)[receivers] * angles)
            ends = atoms[receivers], atoms[senders]
            bonds = bonds + block.gated_mlp_edge(torch.cat([*ends, bonds], dim=1)) * block.edge_layer_edge(basis)
            messages = block.gated_mlp_atom(torch.cat([*ends, bonds], dim=1)) * block.edge_layer_atom(basis)
            atoms = atoms + torch.zeros_like(atoms).index_add(0, receivers, messages)
        return model.normalizer(model.final(atoms)[:, 0], data.z)


def build(path: Path, head: str | None = None) -> BuiltModel:
    choose_head(path.name, (), head)
    model = _read_network(path)

    def calculator() -> MatterSimCalculator:
        return MatterSimCalculator(Potential(model, device="cpu"), device="cpu")

    # Training leaves the shifts of the elements that it never met at zero.
    shifts = model.normalizer.shift
    numbers = [number for number, shift in enumerate(shifts) if shift or not shifts.any()]
    return BuiltModel(MatterSim(model).eval(), float(model.model_args["cutoff"]), symbols_of(numbers), calculator)


def _read_network(path: Path) -> Any:
    contents = read_torch_data(path)
    try:
        model = M3Gnet(**contents["model_args"] | {"device": "cpu"})
        missing = model.load_state_dict(contents["model"], strict=False).missing_keys
    except Exception as error:
        raise ModelError(
            f"The installed mattersim cannot build a model from {path} ({type(error).__name__}: {error}). "
            "Check that mattersim's own calculator opens it."
        ) from error
    # Older checkpoints lack some constants. mattersim's own reader would leave missing weights at random too.
    if missing := [name for name in missing if not name.startswith(("rbf.", "sbf."))]:
        raise ModelError(f"{path} lacks weights, such as {missing[0]}. Give the file that Potential.save wrote.")
    return model.eval()
