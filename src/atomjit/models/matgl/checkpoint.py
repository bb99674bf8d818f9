"""The folder that matgl's `Potential.save` writes, and the potential's scale and offsets."""

from pathlib import Path
from typing import Any

import matgl.models
import torch
from ase.data import atomic_numbers
from matgl.apps.pes import Potential
from matgl.ext.ase import PESCalculator

from atomjit.models.built import BuiltModel, choose_head, species_table, symbols_of
from atomjit.models.matgl.m3gnet import M3GNet
from atomjit.models.matgl.tensornet import TensorNet
from atomjit.models.torch_file import read_torch_data
from atomjit.support.errors import ModelError


class Scaled(torch.nn.Module):
    def __init__(self, network: torch.nn.Module, potential: Any, numbers: list[int]) -> None:
        super().__init__()
        self.network = network
        self.species = torch.nn.Buffer(species_table(numbers))
        self.scale = torch.nn.Buffer(potential.data_std)
        references = potential.element_refs
        self.offsets = torch.nn.Buffer(torch.zeros(len(numbers)) if references is None else references.property_offset)

    def forward(self, data: Any) -> torch.Tensor:
        species = self.species[data.z]
        return self.network(species, data)[:, 0] * self.scale + self.offsets[species]


def build(path: Path, head: str | None = None) -> BuiltModel:
    """`formats` has chosen the release of matgl that the weights are right in."""
    choose_head(path.name, (), head)
    settings = read_torch_data(path / "model.pt")
    potential = _potential(path, settings)
    if terms := _unsupported(potential):
        raise ModelError(f"{path} has {' and '.join(terms)}, which atomjit cannot run. Use matgl's own calculator.")
    model, saved = potential.model, settings["model"]
    network = M3GNet(model) if saved["@class"] == "M3GNet" else TensorNet(model, outward=saved["@model_version"] > 1)
    numbers = [atomic_numbers[symbol] for symbol in model.element_types]

    def calculator() -> PESCalculator:
        return PESCalculator(potential, stress_unit="eV/A3", use_voigt=True)

    return BuiltModel(Scaled(network, potential, numbers).eval(), float(model.cutoff), symbols_of(numbers), calculator)


def _potential(path: Path, settings: dict[str, Any]) -> Any:
    """matgl's own reader may run the files' pickles, and leaves weights that it does not find at random."""
    weights = read_torch_data(path / "state.pt")
    try:
        saved = settings["model"]
        # Left open, the choice of Warp's layers would depend on what else is installed.
        model = getattr(matgl.models, saved["@class"])(**saved["init_args"] | {"use_warp": False})
        wanted = {"calc_forces": True, "calc_stresses": True, "calc_hessian": False, "calc_magmom": False}
        options = {key: value for key, value in settings.items() if not key.startswith(("@", "compile_", "debug_"))}
        potential = Potential(**options | wanted | {"model": model})
        missing = potential.load_state_dict(weights, strict=False).missing_keys
    except Exception as error:
        raise ModelError(
            f"matgl {matgl.__version__} cannot build a model from {path} ({type(error).__name__}: {error}). "
            "Check that matgl.load_model opens it."
        ) from error
    if missing := [name for name, _ in potential.named_parameters() if name in missing]:
        raise ModelError(
            f"{path} lacks weights that matgl {matgl.__version__} needs on a CPU, such as {missing[0]}. "
            "Save the whole Potential again; a TensorNet must be built with use_warp=False."
        )
    return potential.eval()


def _unsupported(potential: Any) -> list[str]:
    model, references = potential.model, potential.element_refs
    terms = {
        "a readout that is not a sum over atoms": model.is_intensive,
        "several targets": model.final_layer.dims[-1] != 1,
        "a global state": model.include_state or (references is not None and references.property_offset.ndim > 1),
        "a nuclear repulsion term": potential.calc_repuls,
        "an offset for each structure (data_mean)": potential.data_mean.any(),
        "a basis with use_phi": getattr(getattr(model, "basis_expansion", None), "use_phi", False),
    }
    return [term for term, present in terms.items() if present]
