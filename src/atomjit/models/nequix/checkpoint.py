"""Nequix checkpoints: a line of JSON, then consecutive .npy arrays (.nqx) or a torch state dict (.pt)."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from e3nn import o3

from atomjit.models.built import BuiltModel, choose_head, symbols_of
from atomjit.models.formats import damaged
from atomjit.models.locate import locate
from atomjit.models.nequix.network import Architecture, Nequix
from atomjit.models.torch_file import read_torch_data
from atomjit.support.errors import ModelError


class _Misfit(Exception):
    """A weight is missing, or has another size than the settings imply."""


def build(model: str | os.PathLike[str], head: str | None = None) -> BuiltModel:
    """Read a named Nequix or a checkpoint in either format."""
    path = locate(model)
    choose_head(path.name, (), head)
    if version("e3nn").startswith("0.4."):
        raise ModelError(
            "Nequix needs e3nn 0.5 or later, whose Clebsch-Gordan signs its weights assume, and this environment has "
            f"{version('e3nn')}. Put a later one beside it with: atomjit install nequix"
        )
    with path.open("rb") as file, torch.no_grad():
        network = _empty_network(path, file.readline())
        start = file.tell()
        is_archive = file.read(2) == b"PK"
        file.seek(start)
        try:
            if is_archive:
                _fill_from_state(network, read_torch_data(path, start))
            else:
                _fill_from_arrays(network, _arrays(path, file))
        except _Misfit as error:
            raise ModelError(f"The weights in {path} do not fit the settings on its first line: {error}.") from error
    architecture, calculator = network.architecture, partial(_calculator, path, is_archive)
    return BuiltModel(network.eval(), architecture.cutoff, symbols_of(architecture.numbers), calculator)


def _calculator(path: Path, is_archive: bool) -> Any:
    from nequix.calculator import NequixCalculator

    # It goes by the suffix, and writes a second file beside one that does not suit the back end.
    backend, name = ("torch", "model.pt") if is_archive else ("jax", "model.nqx")
    with tempfile.TemporaryDirectory(prefix="atomjit-") as folder:
        return NequixCalculator(model_path=shutil.copyfile(path, Path(folder, name)), backend=backend, use_kernel=False)


def _empty_network(path: Path, header: bytes) -> Nequix:
    try:
        config = json.loads(header)
    except ValueError as error:
        raise damaged(path) from error
    try:
        return Nequix(_architecture(config))
    except KeyError as error:
        raise ModelError(f"{path} is not a Nequix checkpoint: its first line has no setting {error}.") from error
    except (TypeError, ValueError, IndexError) as error:
        raise ModelError(
            f"{path} has settings that atomjit's Nequix cannot follow: {error}. "
            "If its authors' NequixTorch loads it, pass that module to atomjit.convert."
        ) from error


def _architecture(config: dict[str, Any]) -> Architecture:
    hidden = o3.Irreps(config["hidden_irreps"])
    if [(ir.l, ir.p) for _, ir in hidden] != [(degree, (-1) ** degree) for degree in range(len(hidden))]:
        raise ValueError(f"hidden_irreps {hidden} does not run 0e, 1o, 2e and so on")
    return Architecture(
        numbers=tuple(sorted(config["atomic_numbers"])),
        cutoff=float(config["cutoff"]),
        channels=tuple(channels for channels, _ in hidden),
        harmonic_degree=config["lmax"],
        layers=config["n_layers"],
        radial_sizes=(config["radial_basis_size"], *[config["radial_mlp_size"]] * config["radial_mlp_layers"]),
        envelope_power=float(config["radial_polynomial_p"]),
        mean_neighbours=float(config["avg_n_neighbors"]),
        layer_norm=config["layer_norm"],
        skip_by_element=config["index_weights"],
        scale=float(config["scale"]),
        shift=float(config["shift"]),
    )


def _slots(network: Any) -> Iterator[tuple[str, list[torch.Tensor]]]:
    """The network's tensors in the order of a .nqx, grouped under the key that holds them end to end in a .pt."""
    yield "atom_energies", [network.isolated_energies]
    for index, layer in enumerate(network.layers):
        for depth, weight in enumerate(layer.radial):
            yield f"layers.{index}.radial_mlp.layers.{depth}.weights", [weight]
        for key, linear in ("linear_1", layer.before), ("linear_2", layer.after), ("skip", layer.skip):
            yield f"layers.{index}.{key}.weight", list(linear.weights)
        for degree, gain in enumerate(layer.gains):
            yield f"layers.{index}.layer_norm.affine_weight.{degree}", [gain]
    yield "readout.weight", list(network.readout.weights)


def _arrays(path: Path, file: BinaryIO) -> Iterator[np.ndarray]:
    """Read only as far as asked, since published files go on after the last weight."""
    while True:
        try:
            array = np.lib.format.read_array(file, allow_pickle=False)
        except Exception as error:  # NumPy's header parser alone raises five kinds
            raise damaged(path) from error
        yield array


def _fill_from_arrays(network: Nequix, arrays: Iterator[np.ndarray]) -> None:
    for key, tensors in _slots(network):
        for tensor, array in zip(tensors, arrays, strict=False):
            if array.shape != tensor.shape:
                raise _Misfit(f"{key} has shape {array.shape}, not {tuple(tensor.shape)}")
            tensor.copy_(torch.tensor(array))


def _fill_from_state(network: Nequix, state: dict[str, torch.Tensor]) -> None:
    for key, tensors in _slots(network):
        sizes = [tensor.numel() for tensor in tensors]
        if key not in state or state[key].numel() != sum(sizes):
            raise _Misfit(f"{key} should hold {sum(sizes)} numbers")
        for tensor, part in zip(tensors, state[key].flatten().split(sizes), strict=True):
            tensor.copy_(part.view_as(tensor))
