"""SevenNet: its authors' modules from the `sevenn` package, behind the converter's contract."""

import os
from pathlib import Path
from typing import Any

import torch
from sevenn import _keys as keys
from sevenn import checkpoint as sevenn_checkpoint
from sevenn.calculator import SevenNetCalculator

from atomjit.models.built import BuiltModel, choose_head, species_table, symbols_of
from atomjit.models.locate import locate
from atomjit.models.torch_file import read_torch_data
from atomjit.support.errors import ModelError


class SevenNet(torch.nn.Module):
    """The layers of an `AtomGraphSequential` up to its per-atom energies, for one modality."""

    def __init__(self, model: Any, modality: int = 0) -> None:
        super().__init__()
        model.set_is_batch_data(False)  # the modality is then shared by all atoms
        names, layers = zip(*model.named_children(), strict=True)
        self.layers = torch.nn.Sequential(*layers[: names.index("rescale_atomic_energy") + 1])
        self.species = torch.nn.Buffer(species_table(sorted(model.type_map, key=model.type_map.get)))
        self.modality = torch.nn.Buffer(torch.tensor([modality]))

    def forward(self, data: Any) -> torch.Tensor:
        senders, receivers = data.edge_index
        inputs = {
            keys.NODE_FEATURE: self.species[data.z],
            keys.EDGE_IDX: (receivers, senders),
            keys.EDGE_VEC: data.edge_vec,
            keys.MODAL_TYPE: self.modality,
        }
        return self.layers(inputs)[keys.ATOMIC_ENERGY][:, 0]


def build(model: str | os.PathLike[str], head: str | None = None) -> BuiltModel:
    """Read a named SevenNet or a checkpoint. `head` is the modality of a multi-modal one."""
    path = locate(model)
    network = _read_network(path)
    modalities = network.modal_map or {}
    modality = choose_head(path.name, sorted(modalities, key=modalities.__getitem__), head)

    def calculator() -> SevenNetCalculator:
        return SevenNetCalculator(network, "model_instance", "cpu", modal=head or next(iter(modalities), None))

    elements = symbols_of(_trained_numbers(network))
    return BuiltModel(SevenNet(network, modality).eval(), float(network.cutoff), elements, calculator)


def _trained_numbers(network: Any) -> list[int]:
    """A "universal" model has a row for every element. Training leaves the shifts of those it never met at zero."""
    shifts, rows = network.rescale_atomic_energy.shift, network.type_map
    if 0 not in rows or shifts.shape[-1] != len(rows) or not shifts.any():
        return list(rows)
    return [number for number, row in rows.items() if shifts[..., row].any()]


def _read_network(path: Path) -> Any:
    contents = read_torch_data(path)
    if not (isinstance(contents, dict) and {"config", "model_state_dict"} <= contents.keys()):
        raise ModelError(
            f"{path} is not a SevenNet checkpoint: it has no config and model_state_dict. "
            "Give the checkpoint_*.pth that training wrote, or pass any other module to atomjit.convert."
        )
    # sevenn's reader would run the file's pickle, so it is handed the contents instead.
    checkpoint = sevenn_checkpoint.SevenNetCheckpoint(path)
    try:
        checkpoint._config = sevenn_checkpoint._config_cp_routine(contents["config"])
        checkpoint._model_state_dict = contents["model_state_dict"]
        checkpoint._loaded = True
        return checkpoint.build_model()
    except Exception as error:
        raise ModelError(
            f"The installed sevenn cannot build a model from {path} ({type(error).__name__}: {error}). "
            "Check that it is a SevenNet checkpoint, and that sevenn's own calculator opens it."
        ) from error
