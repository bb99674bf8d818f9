"""How to relax. Two runs with equal settings may share a database."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

from atomjit.support.errors import WorkflowError

OPTIMIZERS = ("fire", "lbfgs")


@dataclass(frozen=True)
class Settings:
    fmax: float = 0.05  # eV/Å, on every atom and on the cell
    steps: int = 500
    optimizer: str = "fire"
    fixed_cell: bool = False
    pressure: float = 0.0  # GPa
    keep_symmetry: bool = False
    symprec: float = 0.01  # Å

    def __post_init__(self) -> None:
        for name, value in (("fmax", self.fmax), ("symprec", self.symprec)):
            if not (_is_finite(value) and value > 0):
                raise WorkflowError(f"{name} must be a number above zero, not {value!r}.")
        if not (_is_finite(self.steps) and isinstance(self.steps, Integral) and self.steps >= 0):
            raise WorkflowError(f"steps must be a whole number, zero or more, not {self.steps!r}.")
        if self.optimizer not in OPTIMIZERS:
            raise WorkflowError(f"optimizer must be {' or '.join(map(repr, OPTIMIZERS))}, not {self.optimizer!r}.")
        if not _is_finite(self.pressure):
            raise WorkflowError(f"pressure must be a number of GPa, not {self.pressure!r}.")
        if self.pressure and self.fixed_cell:
            raise WorkflowError("A fixed cell cannot reach a target pressure. Ask for only one of the two.")


def _is_finite(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
