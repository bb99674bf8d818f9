"""Putting what a family's conversion needs beside the user's packages, without changing any of them."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from filelock import SoftFileLease

from atomjit.models.families import Family
from atomjit.models.packages import KIND, added_folder, folder_name, require_python, search_path
from atomjit.support.cache import cache_folder, existing_folder
from atomjit.support.errors import ModelError


def install(family: Family) -> list[str]:
    """Return the packages that were added, which is none if the family is ready."""
    require_python(family)
    if find_spec("pip") is None:
        raise ModelError("atomjit install needs pip. Add it with 'python -m ensurepip' or 'uv pip install pip'.")
    parent = cache_folder(KIND)
    if parent != existing_folder(KIND):
        raise ModelError(
            "atomjit install keeps packages in the cache. Set ATOMJIT_CACHE to a private, writable folder."
        )
    folder = parent / folder_name(family)
    with SoftFileLease(f"{folder}.lease", lease_duration=30, heartbeat_interval=1):  # jobs often start together
        if added_folder(family) and not _lacking(family, search_path(family)):
            return []
        lacking = _lacking(family, sys.path)
        # Filled apart and renamed, so that an interrupted run leaves nothing that looks complete.
        with tempfile.TemporaryDirectory(dir=parent, prefix="partial-") as temporary:
            filled = Path(temporary, "packages")
            filled.mkdir(mode=0o700)
            if lacking:
                _pip(family, sys.path, "--no-deps", "--no-user", "--target", str(filled), *lacking)
            if folder.exists():
                shutil.rmtree(folder)
            if lacking:
                filled.rename(folder)
    return lacking


def _lacking(family: Family, path: list[str]) -> list[str]:
    """What pip would install on this path. Asked for a target folder at once, it would fetch torch again."""
    bare = [name + family.requirements[name] for name in family.bare]
    whole = [name + specifier for name, specifier in family.requirements.items() if name not in family.bare]
    return sorted(_planned(family, path, bare, "--no-deps") + _planned(family, path, whole))


def _planned(family: Family, path: list[str], requirements: list[str], *options: str) -> list[str]:
    if not requirements:
        return []
    with tempfile.TemporaryDirectory(prefix="atomjit-") as folder:
        report = Path(folder, "report.json")
        _pip(family, path, "--dry-run", "--report", str(report), *options, *requirements)
        packages = [entry["metadata"] for entry in json.loads(report.read_text("utf-8"))["install"]]
    return [f"{package['name']}=={package['version']}" for package in packages]


def _pip(family: Family, path: list[str], *arguments: str) -> None:
    # The conflicts that pip would warn of are the reason for the separate folder.
    options = ["--no-warn-conflicts", "--disable-pip-version-check", "--root-user-action=ignore"]
    command = [sys.executable, "-P", "-m", "pip", "install", *options, *arguments]
    if subprocess.run(command, env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, path))}).returncode:
        raise ModelError(
            f"pip could not install what {family.name} needs, for the reason above. It takes pip 22.2 or later and a "
            "package index. Without one, run 'atomjit export' on another machine and load the exported file here."
        )
