"""Whether a model is the one that made a database's rows, judged by its numbers."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np
from ase import Atoms
from ase.db.row import AtomsRow

from atomjit.support.errors import StructureError

if TYPE_CHECKING:
    from atomjit.potential.potential import Potential

_SPREAD_ROWS = 16
# The energy's is for each atom. Above float32's differences between devices, and far below any retraining's.
_TOLERANCES = {"energy": (1e-4, "eV"), "forces": (2e-3, "eV/Å"), "stress": (1e-4, "eV/Å³")}
_RELATIVE = 1e-4  # of the largest force or stress


def witnesses(results: Iterable[AtomsRow], count: int) -> Iterator[AtomsRow]:
    """Rows from all along the run, and for every element, since fine-tuning may change only some."""
    seen: set[str] = set()
    passed_over = None
    for index, row in enumerate(results):
        passed_over = row
        if index % (1 + count // _SPREAD_ROWS) == 0 or not seen.issuperset(row.symbols):
            seen.update(row.symbols)
            passed_over = None
            yield row
    if passed_over is not None:
        yield passed_over


def disagreement(row: AtomsRow, potential: "Potential") -> str | None:
    from atomjit.potential.potential import engine_of

    engine = engine_of(potential)
    try:
        [result] = engine.evaluate([engine.graph(Atoms(row.toatoms(), info=row.data["info"]))])
    except StructureError as error:
        result = error
    if isinstance(result, StructureError):
        return f"row {row.id} cannot be recomputed: {str(result).rstrip('.')}"
    for name, (tolerance, unit) in _TOLERANCES.items():
        if name in row:
            allowed = tolerance * row.natoms if name == "energy" else tolerance + _RELATIVE * np.abs(row[name]).max()
            if not (gap := np.abs(getattr(result, name) - row[name]).max()) <= allowed:
                return f"recomputing row {row.id} changes its {name} by {gap:.2g} {unit}"
    return None
