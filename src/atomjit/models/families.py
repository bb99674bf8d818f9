"""The families of checkpoints that `load` converts. A further one is a row here, and a module with `build`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    name: str  # for `atomjit install`, and of the module under atomjit.models that has build(path, head)
    requirements: dict[str, str]  # distribution to version specifier; their versions shape a conversion
    authors: str  # the distribution with the authors' own calculator, which need not be a requirement
    suffixes: tuple[str, ...]  # of its checkpoints, the published form first
    runs_code: bool = False  # whether opening a checkpoint does
    extra: str | None = None  # of atomjit, that installs the requirements among the user's own packages


_TORCH = {"torch": ">=2.11"}
MACE = Family("mace", {"mace-torch": ">=0.3.17,<0.4", **_TORCH, "e3nn": ""}, "mace-torch", (".model",), runs_code=True)
NEQUIP = Family("nequip", {"nequip": ">=0.19,<0.20", **_TORCH}, "nequip", (".nequip.zip",), runs_code=True)
NEQUIX = Family("nequix", {**_TORCH, "e3nn": ">=0.5"}, "nequix", (".nqx", ".pt"), extra="torch")
SEVENNET = Family(
    "sevennet", {"sevenn": ">=0.13,<0.14", **_TORCH, "e3nn": ">=0.5"}, "sevenn", (".pth",), extra="sevennet"
)
FAMILIES = {family.name: family for family in (MACE, NEQUIP, NEQUIX, SEVENNET)}
