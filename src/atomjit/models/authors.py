"""The comparison of a conversion with its authors' own calculator.

The probes' results come through our adapter, so they share its mistakes: reversed edges, a wrong head, a missing term.
The authors' calculator builds its own graph. A potential is in turn held to the probes.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from ase.calculators.calculator import BaseCalculator

from atomjit.program.program import Program
from atomjit.support.errors import ConversionError

_UNITS = "eV/atom", "eV/Å", "eV/Å³"


def compare_with_authors(program: Program, calculator: Callable[[], BaseCalculator], package: str) -> str:
    """Return a line for the report, or refuse. One probe serves, as some calculators compile for every size."""
    probe = max(program.probes, key=lambda probe: (len(set(probe.numbers)), len(probe.numbers)))
    atoms = probe.atoms
    try:
        atoms.calc = calculator()
        theirs = atoms.get_potential_energy() / len(atoms), atoms.get_forces(), atoms.get_stress()
    except Exception as error:
        raise ConversionError(
            f"{program.name} could not be checked, because the calculator of {package} fails on it "
            f"({type(error).__name__}: {error}). Upgrade or repair that package, until its calculator runs the model."
        ) from error
    ours: tuple[Any, ...] = probe.expected.energy / len(atoms), probe.expected.forces, probe.expected.stress
    differences = [np.abs(a - b).max() for a, b in zip(theirs, ours, strict=True)]
    text = ", ".join(f"{difference:.1e} {unit}" for difference, unit in zip(differences, _UNITS, strict=True))
    if not np.all(differences <= _limits(*(np.abs(part).max() for part in ours))):
        raise ConversionError(
            f"The converted {program.name} differs from the calculator of {package} by {text}, so it was refused. "
            "Use that calculator for this model, and report the fault with the package's version."
        )
    return f"The calculator of {package} differs from PyTorch's results for {len(atoms)} atoms by {text}"


def _limits(energy: float, force: float, stress: float) -> np.ndarray:
    """Room for a float32 calculator's rounding, which grows with its results."""
    return np.array([5e-5 * max(1, force / 10) + 5e-7 * energy, 1e-4 * max(force, 0.5), 1e-4 * max(stress, 0.1)])
