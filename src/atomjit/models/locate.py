"""From a model's name or path to a file on this machine."""

import difflib
import errno
import hashlib
import os
from importlib.metadata import distribution
from pathlib import Path

from atomjit.models.catalogue import CATALOGUE, NamedModel
from atomjit.support.cache import cache_folder, scratch_folder
from atomjit.support.errors import ModelError
from atomjit.support.extras import require


def locate(model: str | os.PathLike[str]) -> Path:
    """A string in the catalogue is a name. Anything else is a path."""
    if isinstance(model, str) and model in CATALOGUE:
        return _locate_named(CATALOGUE[model])
    path = Path(os.path.expanduser(model))
    if os.path.isfile(path):
        return path
    if os.path.isdir(path) and str(model):
        raise ModelError(f"{path} is a folder. Give the model file inside it.")
    close = difflib.get_close_matches(str(model).lower().replace("7net", "sevennet"), CATALOGUE, n=1, cutoff=0.8)
    hint = f" Did you mean {close[0]}?" if close else ""
    raise ModelError(f"There is no model or file named {str(model)!r}.{hint} The names are {', '.join(CATALOGUE)}.")


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _locate_named(model: NamedModel) -> Path:
    if model.in_sevenn is not None:
        require("sevennet", model.name, "sevenn")
        return _published(model, Path(str(distribution("sevenn").locate_file(f"sevenn/{model.in_sevenn}"))))
    if folder := os.environ.get("ATOMJIT_MODELS"):
        path = Path(folder).expanduser() / f"{model.name}.nqx"
        if path.is_file():
            return _published(model, path)
        if path.with_suffix(".pt").is_file():  # converted by the user, so no hash is known
            return path.with_suffix(".pt")
    return _download(model)


def _published(model: NamedModel, path: Path) -> Path:
    """A name stands for one set of weights, wherever the file came from."""
    if sha256_of(path) != model.sha256:
        remedy = f"Download it again from {model.url}" if model.url else "Reinstall sevenn"
        raise ModelError(
            f"{path} is not the published {model.name}: its SHA-256 differs. {remedy}, or, if the weights were "
            "changed on purpose, load the file by its path."
        )
    return path


def _download(model: NamedModel) -> Path:
    path = cache_folder("downloads") / f"{model.name}.nqx"
    if path.is_file() and sha256_of(path) == model.sha256:
        return path  # spares a warm start the import of pooch
    require("torch", model.name, "torch")  # before the wait, not after it
    import pooch

    def retrieve(folder: Path) -> Path:
        return Path(pooch.retrieve(model.url, f"sha256:{model.sha256}", path.name, folder, progressbar=True))

    try:
        try:
            return retrieve(path.parent)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.ENOENT):  # the cache is full, or was deleted
                raise
            return retrieve(scratch_folder())
    except (OSError, ValueError) as error:  # ValueError is pooch's for a wrong hash
        cause = "its SHA-256 is not the published one" if "SHA256" in str(error) else error
        raise ModelError(
            f"Could not download {model.name}: {cause}. Fetch {model.url} on another machine, and save it as "
            f"{path}, or in a folder that the variable ATOMJIT_MODELS names."
        ) from error
