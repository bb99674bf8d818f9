"""The Fréchet cell filter, for a whole batch at once.

With F the deformation from the starting cell, an atom's coordinates are its position with F undone, and the cell's
are (number of atoms) × log F. These are the coordinates of ASE's FrechetCellFilter, so fmax means the same.
"""

from dataclasses import dataclass

import numpy as np

from atomjit.workflows.relaxation.rows import Rows

# The series below is exact to rounding while the logarithm's norm is under this. That is a 50-fold stretch.
LARGEST_LOG_STRAIN = 4.0
_HALVINGS = 4
_TERMS = 10


@dataclass(frozen=True)
class Geometry:
    log_strain: np.ndarray  # [structures, 3, 3]
    deformation: np.ndarray  # [structures, 3, 3] F
    cells: np.ndarray  # [structures, 3, 3] Å
    positions: np.ndarray  # [atoms, 3] Å


def geometry_at(coordinates: np.ndarray, starting_cells: np.ndarray, rows: Rows) -> Geometry:
    log_strain = coordinates[~rows.is_atom].reshape(-1, 3, 3) / rows.sizes[:, None, None]
    deformation = exponential(log_strain)
    positions = np.einsum("aij,aj->ai", deformation[rows.atom_owner], coordinates[rows.is_atom])
    return Geometry(log_strain, deformation, starting_cells @ deformation.mT, positions)


def forces_on_coordinates(
    geometry: Geometry, forces: np.ndarray, virial: np.ndarray, pressure: float, rows: Rows
) -> np.ndarray:
    """[rows, 3], minus the gradient of energy + pressure × volume. The pressure is in eV/Å³."""
    if pressure:
        virial = virial + pressure * np.abs(np.linalg.det(geometry.cells))[:, None, None] * np.eye(3)
    # The adjoint of the exponential's derivative at L, applied to G, is the corner of exp([[Lᵀ, G], [0, Lᵀ]]).
    block = np.zeros((len(virial), 6, 6))
    block[:, :3, :3] = block[:, 3:, 3:] = geometry.log_strain.mT
    block[:, :3, 3:] = -virial @ np.linalg.inv(geometry.deformation.mT)
    result = np.empty((len(rows.owner), 3))
    result[rows.is_atom] = np.einsum("ai,aij->aj", forces, geometry.deformation[rows.atom_owner])
    result[~rows.is_atom] = (exponential(block)[:, :3, 3:] / rows.sizes[:, None, None]).reshape(-1, 3)
    return result


def exponential(matrices: np.ndarray) -> np.ndarray:
    """Of a stack of matrices, by scaling and squaring. SciPy's loops over the stack in Python."""
    identity = np.eye(matrices.shape[-1])
    scaled = matrices / 2**_HALVINGS
    result = identity + scaled / _TERMS
    for term in range(_TERMS - 1, 0, -1):
        result = identity + scaled @ result / term
    for _ in range(_HALVINGS):
        result = result @ result
    return result
