"""What becomes of one structure."""

from dataclasses import dataclass

from ase import Atoms


@dataclass(frozen=True, eq=False)
class Relaxation:
    atoms: Atoms  # with energy, forces and stress attached; after an error, as it was given and with none
    converged: bool
    steps: int
    error: str | None
    warnings: tuple[str, ...] = ()  # reasons to distrust the result


def failure(given: Atoms, reason: str, steps: int = 0, warnings: tuple[str, ...] = ()) -> Relaxation:
    return Relaxation(given.copy(), False, steps, reason, warnings)
