"""Where a family's packages are: among the user's own, or in a folder that `atomjit install` filled.

That folder holds only what the user's environment lacks or has in another version. It comes first on the path of the
converting process, and is never on the user's.
"""

import os
import sys
from importlib.metadata import Distribution, distributions
from pathlib import Path

from packaging.specifiers import SpecifierSet

from atomjit.models.families import Family
from atomjit.support.cache import digest, existing_folder
from atomjit.support.errors import MissingExtraError

KIND = "packages"  # the cache's folder for them


def folder_name(family: Family) -> str:
    """What is lacking differs from one environment to the next, so each has its own folder."""
    return f"{family.name}-{digest(os.path.realpath(sys.prefix), sys.implementation.cache_tag)[:12]}"


def added_folder(family: Family) -> Path | None:
    return existing_folder(KIND, folder_name(family))


def search_path(family: Family) -> list[str]:
    return [str(entry) for entry in (added_folder(family), *sys.path) if entry]


def find_package(family: Family, name: str) -> Distribution | None:
    return next(iter(distributions(name=name, path=search_path(family))), None)


def missing_package(family: Family, purpose: str, package: str) -> MissingExtraError:
    other = f' (or: pip install "atomjit[{family.extra}]")' if family.extra else ""
    return MissingExtraError(
        f"{purpose} needs {package}. Set it up, once, with: atomjit install {family.adapter}{other}"
    )


def require_python(family: Family) -> None:
    if sys.version_info < family.python:
        needed, running = ("{}.{}".format(*version) for version in (family.python, sys.version_info))
        raise MissingExtraError(
            f"{family.authors} needs Python {needed} or later, and this is {running}. Run 'atomjit install "
            f"{family.adapter}' and 'atomjit export' on a newer one. The exported file loads here."
        )


def require_packages(family: Family, purpose: str) -> dict[str, str]:
    """The versions that a conversion would use, found without importing anything.

    Another version than a pinned one is refused: it may read the same weights and give other results, and the
    authors' calculator would agree with those.
    """
    require_python(family)
    versions = {}
    for name in dict.fromkeys([*family.requirements, family.authors]):
        if package := find_package(family, name):
            versions[name], specifier = package.version, family.requirements.get(name, "")
            if specifier.startswith("==") and not SpecifierSet(specifier).contains(package.version):
                raise missing_package(family, purpose, f"{name}{specifier}, not the installed {package.version}")
        elif name in family.requirements:
            raise missing_package(family, purpose, name)
    return versions
