"""What a potential says about one structure."""

from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True, eq=False)
class Result:
    energy: float  # eV
    energies: np.ndarray | None  # [atoms] eV; None if the model gives only the total
    forces: np.ndarray  # [atoms, 3] eV/Å
    stress: np.ndarray | None  # [6] eV/Å³ as xx yy zz yz xz xy, tension positive; None without three cell vectors
    # Reasons to distrust the numbers, which every interface passes on.
    warnings: tuple[str, ...] = field(default=(), metadata={"stored": False})
