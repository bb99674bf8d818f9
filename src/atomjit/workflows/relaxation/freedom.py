"""The directions in which a structure may move: constraints, periodicity and symmetry as one orthonormal basis.

In the cell filter's coordinates each of them is a fixed linear condition, so an optimiser that sees only the forces
projected on this basis never leaves it. A fixed atom keeps its fractional coordinates, as in ASE.
"""

from collections.abc import Iterator

import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms, FixCartesian, FixedLine, FixedPlane, FixScaled
from scipy import sparse

from atomjit.support.errors import StructureError
from atomjit.workflows.relaxation.symmetry import Symmetry


def free_basis(atoms: Atoms, fixed_cell: bool, symmetry: Symmetry | None) -> sparse.coo_array | None:
    """[3 × rows, degrees of freedom], or None if everything is free."""
    if not (atoms.constraints or fixed_cell or symmetry) and atoms.pbc.all():
        return None
    count = len(atoms)
    forbidden = _forbidden_directions(atoms)
    # Each block is some rows' indices, and the free vectors over those rows.
    blocks = list(_orbit_blocks(forbidden, symmetry) if symmetry else _atom_blocks(forbidden))
    if not fixed_cell:
        blocks.append((np.arange(count, count + 3), _free_strains(atoms, symmetry)))

    rows, columns, values, width = [], [], [], 0
    for members, vectors in blocks:
        row, column = np.indices(vectors.shape).reshape(2, -1)
        rows.append(3 * members[row // 3] + row % 3)
        columns.append(width + column)
        values.append(vectors.ravel())
        width += vectors.shape[1]
    entries = (np.concatenate(values), (np.concatenate(rows), np.concatenate(columns)))
    return sparse.coo_array(entries, shape=(3 * (count + 3), width))


def _forbidden_directions(atoms: Atoms) -> np.ndarray:
    """[atoms, 3, 3]: for each atom a positive semi-definite matrix whose null space is free."""
    forbidden = np.zeros((len(atoms), 3, 3))
    for constraint in atoms.constraints:
        kind = type(constraint)  # a subclass could mean anything
        if kind is FixAtoms:
            directions = np.eye(3)
        elif kind is FixCartesian:
            directions = np.eye(3)[constraint.mask]
        elif kind is FixScaled:
            directions = np.linalg.inv(atoms.cell.complete().array).T[constraint.mask]
        elif kind is FixedPlane:
            directions = constraint.dir[None]
        elif kind is FixedLine:
            directions = _null_space(np.outer(constraint.dir, constraint.dir)).T
        else:
            remedy = "ask to keep the symmetry instead" if kind.__name__ == "FixSymmetry" else "use ASE's optimisers"
            raise StructureError(
                f"the constraint {kind.__name__} is not supported; only FixAtoms, FixCartesian, FixScaled, FixedLine "
                f"and FixedPlane are. Remove it, or {remedy}."
            )
        if len(constraint.index) and not -len(atoms) <= constraint.index.min() <= constraint.index.max() < len(atoms):
            raise StructureError(f"{kind.__name__} names an atom that is not among the {len(atoms)}. Correct it.")
        directions = directions / np.linalg.norm(directions, axis=1, keepdims=True)
        forbidden[constraint.index] += directions.T @ directions
    return forbidden


def _atom_blocks(forbidden: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for atom, matrix in enumerate(forbidden):
        yield np.array([atom]), _null_space(matrix) if matrix.any() else np.eye(3)


def _orbit_blocks(forbidden: np.ndarray, symmetry: Symmetry) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Equivalent atoms move as images of the first, which keeps its own site symmetry and all their constraints."""
    for first, images in symmetry.images.items():
        members, operations = np.unique(images, return_index=True)
        rotations = symmetry.rotations[operations]
        breaking = np.eye(3) - symmetry.rotations[images == first].mean(axis=0)
        free = _null_space(breaking + (rotations.mT @ forbidden[members] @ rotations).sum(axis=0))
        yield members, np.concatenate(rotations @ free) / np.sqrt(len(members))


def _free_strains(atoms: Atoms, symmetry: Symmetry | None) -> np.ndarray:
    """[9, free]: strains within the periodic directions, which commute with every rotation."""
    periodic = atoms.cell.array[atoms.pbc]
    open_axes = _null_space(periodic.T @ periodic)
    within = np.eye(3) - open_axes @ open_axes.T
    breaking = np.eye(9) - np.kron(within, within)
    if symmetry:
        rotations = symmetry.rotations
        breaking += np.eye(9) - np.einsum("oij,okl->ikjl", rotations, rotations).reshape(9, 9) / len(rotations)
    return _null_space(breaking)


def _null_space(matrix: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh((matrix + matrix.T) / 2)
    return vectors[:, values < 1e-8]
