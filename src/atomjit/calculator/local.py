"""The ASE calculator."""

import os
from typing import Any, ClassVar

import numpy as np
from ase import Atoms
from ase.calculators.calculator import BaseCalculator, PropertyNotImplementedError

from atomjit.models.load import load
from atomjit.potential.engine import Batch
from atomjit.potential.potential import Potential, engine_of, with_settings
from atomjit.structures.validation import warn_if_charged
from atomjit.support.errors import StructureError


class JaxCalculator(BaseCalculator):
    """Energy, forces and stress from a converted potential. Calculators for one model share its compiled code.

    Args:
        model: a name from `atomjit models`, the path of a checkpoint or an export, or a `Potential`.
        dtype: "float32" or "float64".
        kernel: "auto", "fused" (or an error) or "xla".
        device: "cpu", "cuda", "cuda:N", a torch device or a JAX device.

    An option left at None keeps a `Potential`'s own setting, or else takes `load`'s default.
    """

    implemented_properties: ClassVar[list[str]] = ["energy", "free_energy", "energies", "forces", "stress"]  # type: ignore[misc]

    def __init__(
        self,
        model: str | os.PathLike[str] | Potential = "sevennet-0",
        *,
        dtype: Any = None,
        kernel: str | None = None,
        device: Any = None,
    ) -> None:
        options = {"dtype": dtype, "kernel": kernel, "device": device}
        options = {name: value for name, value in options.items() if value is not None}
        self.potential = with_settings(model, **options) if isinstance(model, Potential) else load(model, **options)
        super().__init__(parameters={"model": self.potential.name, "dtype": self.potential.dtype})
        self._batch: Batch | None = None
        self._warned_of_charge = False

    def _get_name(self) -> str:
        return "atomjit"

    def todict(self) -> dict[str, str]:
        return dict(self.parameters)

    def reset(self) -> None:
        self.atoms, self.results, self._batch = None, {}, None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_batch": None}

    def check_state(self, atoms: Atoms, tol: float = 1e-15) -> list[str]:
        """ASE's own comparison costs a tenth of a small step, and also looks at arrays that no model here reads."""
        old = self.atoms
        if old is None:
            return ["positions", "numbers", "cell", "pbc"]
        pairs = {
            "positions": (old.positions, atoms.positions),
            "numbers": (old.numbers, atoms.numbers),
            "cell": (old.cell.array, atoms.cell.array),
            "pbc": (old.pbc, atoms.pbc),
        }
        return [name for name, (before, now) in pairs.items() if before.tobytes() != now.tobytes()]

    def get_property(self, name: str, atoms: Atoms | None = None, allow_calculation: bool = True) -> Any:
        if atoms is not None and not self._warned_of_charge:
            self._warned_of_charge = warn_if_charged(atoms, self.potential.name)
        try:
            return super().get_property(name, atoms, allow_calculation)
        except PropertyNotImplementedError:
            reasons = {
                "stress": "There is no stress without three cell vectors. Give the structure a cell.",
                "energies": f"{self.potential.name} gives one energy for each structure, not for each atom.",
            }
            if name in reasons:
                raise PropertyNotImplementedError(reasons[name]) from None
            raise

    def calculate(self, atoms: Atoms | None = None, properties: Any = None, system_changes: Any = None) -> None:
        atoms = self.atoms if atoms is None else atoms
        if atoms is None:
            raise StructureError("The calculator has no structure yet. Attach it with atoms.calc = calculator.")
        self.results = {}
        if self.atoms is None or self.check_state(atoms):
            self.atoms = atoms.copy()
        engine = engine_of(self.potential)
        if self._batch is None or not _still_valid(self._batch, atoms):
            self._batch = None  # so that two neighbour lists are never held at once
            self._batch = engine.pack([engine.graph(atoms, skin=engine.skin)])
        (result,) = engine.results(self._batch, atoms.positions, atoms.cell.array[None])
        if isinstance(result, StructureError):
            raise result
        values = {**vars(result), "free_energy": result.energy}
        self.results = {name: value for name, value in values.items() if value is not None}


def _still_valid(batch: Batch, atoms: Atoms) -> bool:
    (graph,) = batch.graphs
    same = np.array_equal(graph.numbers, atoms.numbers) and np.array_equal(graph.pbc, atoms.pbc)
    return same and graph.covers(atoms.positions, atoms.cell.array)
