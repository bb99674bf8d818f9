"""Telling model files apart without importing torch or running anything in them."""

import json
import zipfile
from pathlib import Path

from atomjit.models.families import (
    ANI,
    CHGNET,
    FAIRCHEM,
    MACE,
    MATGL,
    MATGL_2,
    MATTERSIM,
    NEQUIP,
    NEQUIX,
    ORB,
    PET,
    SEVENNET,
    Family,
)
from atomjit.support.errors import ModelError

_KNOWN = "a checkpoint of a family that 'atomjit install --help' lists, or an .atomjit export"


def family_of(path: Path) -> Family | None:
    """The family that a checkpoint's contents belong to, or None for an export."""
    if path.is_dir():
        return _family_of_folder(path)
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b'{"'):
        return NEQUIX
    if start.startswith(b"PK\x03\x04"):
        return _family_of_archive(path)
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer, not the model. Fetch the real file with 'git lfs pull'.")
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise ModelError(f"{path} is a web page, not the model. Download it again, from the link to the raw file.")
    if start[8:10] == b'{"' or path.suffix.lower() == ".atomjit":
        return None
    if len(start) < 10:
        raise damaged(path)
    raise ModelError(f"{path} is not a model that atomjit can load. Give {_KNOWN}.")


def require_consent(family: Family, path: Path) -> None:
    """The suffix is the user's consent: a file under any other cannot run code."""
    suffix = family.suffixes[0]
    if family.runs_code and not path.name.lower().endswith(suffix):
        raise ModelError(f"{path} is a pickle, which runs code. If you trust it, rename it to end in {suffix}.")


def _family_of_folder(path: Path) -> Family:
    """Any matgl opens these weights, but only some releases compute the function that they were trained in."""
    try:
        saved = json.loads((path / "model.json").read_bytes())
        model = saved["kwargs"].get("model", saved)
        kind, version, module = model["@class"], model["@model_version"], model["@module"]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise damaged(path / "model.json") from error
    if model is saved or kind not in ("TensorNet", "M3GNet"):
        what = f"a bare {kind}" if model is saved else f"a {kind}"
        raise ModelError(f"{path} holds {what}. Of matgl's models, a Potential with a TensorNet or M3GNet loads.")
    # Version 4 went back to version 1's module names, and is told from it by this setting.
    current = "compile_model" in saved["kwargs"] and not module.endswith(("_dgl", "_pyg"))
    if kind == "TensorNet" and (current or module.endswith("_pyg")) and version in (1, 2):
        return MATGL_2 if version == 1 else MATGL
    if kind == "M3GNet" and current and version == 2:
        return MATGL
    if kind == "M3GNet" and not current:
        raise ModelError(
            f"{path} is an M3GNet from before matgl 4. Those releases mixed up the bonds of its three-body term, so "
            "its energy depends on the order of the atoms. Use a TensorNet, or train it again in matgl 4.1 or later."
        )
    raise ModelError(
        f"{path} is a {kind} from matgl's DGL back end or from an unknown release, so its results cannot be checked. "
        "Give one that matgl 2 to 4 saved with PyTorch Geometric."
    )


def _family_of_archive(path: Path) -> Family:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.partition("/")[2]: name for name in archive.namelist()}
            pickled = archive.read(members["data.pkl"]) if "data.pkl" in members else b""
    except zipfile.BadZipFile as error:
        raise damaged(path) from error
    if "model/package_metadata.txt" in members:
        return NEQUIP
    if "constants.pkl" in members:
        raise ModelError(
            f"{path} is a compiled (TorchScript) model. Give the file it was compiled from: "
            "SevenNet's checkpoint_*.pth, NequIP's .nequip.zip, or the MACE .model without 'compiled' or 'lammps' in "
            "its name."
        )
    if b"mace.modules.models" in pickled or b"mace.modules.extensions" in pickled:
        return MACE
    if b"model_args" in pickled and b"m3gnet" in pickled:
        return MATTERSIM
    if b"model_args" in pickled and b"bond_basis_expansion" in pickled:
        return CHGNET
    if b"MLIPInferenceCheckpoint" in pickled:
        return FAIRCHEM
    if b"architecture_name" in pickled and b"metatrain" in pickled:
        return PET
    if b"gnn_stacks" in pickled:
        return ORB
    if b"aev_computer." in pickled:
        return ANI
    if b"model_state_dict" in pickled:
        return SEVENNET
    raise ModelError(
        f"{path} is an archive, but not {_KNOWN}. For any other PyTorch model, or for bare weights, "
        "build the module yourself and pass it to atomjit.convert."
    )


def damaged(path: Path) -> ModelError:
    return ModelError(f"{path} is truncated or damaged. Copy or download it again.")
