"""From a model's name or path to a file on this machine."""

import difflib
import errno
import hashlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from atomjit.models.catalogue import CATALOGUE, NamedModel, named, usual_spelling
from atomjit.models.families import MATGL
from atomjit.models.formats import family_of
from atomjit.models.packages import find_package, require_packages
from atomjit.support.cache import cache_folder, scratch_folder
from atomjit.support.errors import ModelError


def locate(model: str | os.PathLike[str]) -> Path:
    """A string that the catalogue knows is a name. Anything else is a path."""
    if entry := named(model):
        return _locate_named(entry)
    path = Path(os.path.expanduser(model))
    if path.name in MATGL.files and _is_checkpoint(path.parent):
        return path.parent.absolute()
    if _is_checkpoint(path) and str(model):
        return path if path.name else path.absolute()
    if os.path.isdir(path) and str(model):
        raise ModelError(
            f"{path} is a folder, and lacks matgl's {', '.join(MATGL.files)}. Give the model file inside it."
        )
    close = difflib.get_close_matches(usual_spelling(str(model)), CATALOGUE, n=1, cutoff=0.8)
    hint = f" Did you mean {close[0]}?" if close else ""
    raise ModelError(f"There is no model or file named {str(model)!r}.{hint} The names are {', '.join(CATALOGUE)}.")


def sha256_of(path: Path) -> str:
    """For a folder, that of its files' hashes in a row."""
    if path.is_dir():
        return hashlib.sha256("".join(sha256_of(path / name) for name in MATGL.files).encode()).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_checkpoint(path: Path) -> bool:
    return os.path.isfile(path) or all(os.path.isfile(path / name) for name in MATGL.files)


def _locate_named(model: NamedModel) -> Path:
    require_packages(model.family, model.name)  # before the wait for a download, not after it
    for path in filter(_is_checkpoint, _given(model)):
        # Only the published form has a hash; the user converted any other.
        if path.name.endswith(model.family.suffixes[0]) and (fault := _fault(model, path)):
            remedy = f"Download it again from {model.url}" if model.url else f"Reinstall {model.family.authors}"
            raise ModelError(
                f"{path} is not the published {model.name}: {fault}. {remedy}, or, if the weights were changed on "
                "purpose, load the file by its path."
            )
        return path
    if model.url is None:
        raise ModelError(f"The installed {model.family.authors} lacks the weights of {model.name}. Reinstall it.")
    ours = cache_folder("downloads") / (model.name + model.family.suffixes[0])
    for path in filter(_is_checkpoint, (ours, *_authors_downloads(model))):
        if not _fault(model, path):
            return path
    if model.gate:
        raise ModelError(
            f"The weights of {model.name} are given only to those who accept {model.licence}. Ask for access at "
            f"{model.gate}, download {model.url}, and put it in a folder that the variable ATOMJIT_MODELS names."
        )
    return _download(model, model.url, ours)


def _given(model: NamedModel) -> Iterator[Path]:
    """Where the user, or the authors' package, may have put the checkpoint."""
    if folder := os.environ.get("ATOMJIT_MODELS"):
        names = [model.name + suffix for suffix in model.family.suffixes]
        names += [model.url.rpartition("/")[2]] if model.url else []
        yield from (Path(folder, inner, name).expanduser() for inner in ("", model.family.adapter) for name in names)
    if model.in_package and (package := find_package(model.family, model.family.authors)):
        yield Path(str(package.locate_file(model.in_package)))


def _authors_downloads(model: NamedModel) -> list[Path]:
    caches = filter(None, [os.environ.get("XDG_CACHE_HOME"), os.path.expanduser("~/.cache")])
    return [path for cache in caches for path in Path(cache).glob(model.in_cache)] if model.in_cache else []


def _fault(model: NamedModel, path: Path) -> str | None:
    """A name stands for one set of weights. Where their hash is not known, only the kind of file can be checked."""
    if model.sha256:
        return None if sha256_of(path) == model.sha256 else "its SHA-256 is not the published one"
    try:
        whole = family_of(path) == model.family
    except ModelError:
        whole = False
    return None if whole else f"it is not a whole {model.family.name} checkpoint"


def _download(model: NamedModel, url: str, path: Path) -> Path:
    import pooch  # here, to spare a warm start the import

    def retrieve(folder: Path) -> Path:
        with tempfile.TemporaryDirectory(dir=folder) as temporary:
            partial = Path(temporary, path.name)
            for source, target in {f"{url}/{n}": partial / n for n in model.family.files}.items() or [(url, partial)]:
                target.parent.mkdir(exist_ok=True)
                pooch.HTTPDownloader(progressbar=True)(source, str(target), None)
            if fault := _fault(model, partial):
                raise OSError(fault)
            if not partial.is_dir():
                return partial.replace(folder / path.name)
            # File by file, as a rename cannot replace a damaged folder, or one that another job has just filled.
            (folder / path.name).mkdir(exist_ok=True)
            for file in partial.iterdir():
                file.replace(folder / path.name / file.name)
            return folder / path.name

    try:
        try:
            return retrieve(path.parent)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.ENOENT):  # the cache is full, or was deleted
                raise
            return retrieve(scratch_folder())
    except OSError as error:
        raise ModelError(
            f"Could not download {model.name}: {error}. Fetch {url} on another machine, and save it as "
            f"{path}, or in a folder that the variable ATOMJIT_MODELS names."
        ) from error
