"""The families of checkpoints that `load` converts. A further one is a row here, and a module with `build`."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Family:
    name: str  # the adapter's, with a suffix if its checkpoints need another release of the authors' package
    requirements: dict[str, str]  # distribution to version specifier; their versions shape a conversion
    authors: str  # the distribution with the authors' own calculator, which need not be a requirement
    suffixes: tuple[str, ...]  # of its checkpoints, the published form first
    runs_code: bool = False  # whether opening a checkpoint does
    extra: str | None = None  # of atomjit, that installs the requirements among the user's own packages
    # Requirements that are installed without their dependencies, which include GPU, cluster or logging libraries, or
    # another torch. What a conversion does import of those is among the other requirements.
    bare: tuple[str, ...] = ()
    python: tuple[int, int] = (3, 11)  # the oldest that the requirements run on
    files: tuple[str, ...] = ()  # where a checkpoint is a folder, what it holds

    @property
    def adapter(self) -> str:
        """For `atomjit install`, and of the module under atomjit.models that has build(path, head)."""
        return self.name.partition("-")[0]


def _any(names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), "")


_TORCH = {"torch": ">=2.11"}
MACE = Family("mace", {"mace-torch": ">=0.3.17,<0.4", **_TORCH, "e3nn": ""}, "mace-torch", (".model",), runs_code=True)
NEQUIP = Family("nequip", {"nequip": ">=0.19,<0.20", **_TORCH}, "nequip", (".nequip.zip",), runs_code=True)
NEQUIX = Family("nequix", {**_TORCH, "e3nn": ">=0.5"}, "nequix", (".nqx", ".pt"), extra="torch")
SEVENNET = Family(
    "sevennet", {"sevenn": ">=0.13,<0.14", **_TORCH, "e3nn": ">=0.5"}, "sevenn", (".pth",), extra="sevennet"
)
MATGL = Family(
    "matgl",
    {"matgl": "==4.1.2", **_TORCH, **_any("huggingface-hub lightning pymatgen-core torch-geometric")},
    "matgl",
    ("",),
    bare=("matgl",),
    files=("model.json", "model.pt", "state.pt"),
)
# matgl 2.2 turned TensorNet's edges round. It still reads earlier weights, and gives ten times their force error.
MATGL_2 = replace(MATGL, name="matgl-2", requirements=MATGL.requirements | {"matgl": "==2.0.4"})
CHGNET = Family(
    "chgnet",
    {"chgnet": ">=0.4.2,<0.5", **_TORCH, **_any("nvidia-ml-py3 pymatgen")},
    "chgnet",
    (".pth.tar",),
    bare=("chgnet",),
)
MATTERSIM = Family(
    "mattersim",
    {
        "mattersim": "==1.2.3",
        **_TORCH,
        **_any("deprecated loguru pymatgen-core requests torch-ema torch-geometric torch-runstats torchmetrics"),
    },
    "mattersim",
    (".pth",),
    bare=("mattersim",),
)
ORB = Family(
    "orb",
    {"orb-models": "==0.7.0", **_TORCH, "nvalchemi-toolkit-ops": ">=0.3.1,<0.4", **_any("cached-path dm-tree")},
    "orb-models",
    (".ckpt",),
    bare=("orb-models",),
    python=(3, 12),
)
PET = Family("pet", {"metatrain": "==2026.4.1", **_TORCH}, "metatrain", (".ckpt",), runs_code=True)
FAIRCHEM = Family(
    "fairchem",
    {
        "fairchem-core": "==2.24.0",
        **_TORCH,
        "e3nn": ">=0.5",
        "setuptools": "<81",
        **_any("backoff huggingface-hub hydra-core monty orjson pyre-extensions submitit torchtnt wandb"),
    },
    "fairchem-core",
    (".pt",),
    runs_code=True,
    bare=("fairchem-core", "torchtnt"),
)
ANI = Family(
    "ani",
    {"torchani": "==2.9.0", **_TORCH, **_any("h5py huggingface-hub")},
    "torchani",
    (".pt",),
    bare=("torchani",),
)
FAMILIES = {
    family.name: family
    for family in (MACE, NEQUIP, NEQUIX, SEVENNET, MATGL, MATGL_2, CHGNET, MATTERSIM, ORB, PET, FAIRCHEM, ANI)
}
