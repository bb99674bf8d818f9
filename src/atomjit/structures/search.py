"""vesin's neighbour search, without the torch import that `import vesin` makes wherever torch is installed.

That import would more than double the time to start. Hiding torch from the whole process is not a library's to do, so
this loads a private copy of the one module concerned, whose own `import torch` fails as if torch were absent.
"""

import builtins
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from typing import Any


def _import_without_gpu_arrays(name: str, *args: Any, **kwargs: Any) -> Any:
    if name in ("torch", "cupy"):
        raise ImportError(name)
    return builtins.__import__(name, *args, **kwargs)


def _private_neighbour_list() -> Any:
    installed = find_spec("vesin")
    assert installed, "vesin is a dependency"
    package = ModuleSpec(f"{__package__}._vesin", None, is_package=True)
    package.submodule_search_locations = installed.submodule_search_locations
    sys.modules[package.name] = module_from_spec(package)
    spec = find_spec(f"{package.name}._neighbors")
    assert spec and spec.loader, "the range in pyproject.toml holds vesin to versions with this module"
    module = module_from_spec(spec)
    vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import_without_gpu_arrays}
    spec.loader.exec_module(module)
    return module.NeighborList


NeighborList = _private_neighbour_list()
