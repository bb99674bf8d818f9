"""The flat layout in which a batch is optimised: for each structure a row for each atom, then three for its cell."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Rows:
    sizes: np.ndarray  # [structures] atoms in each
    starts: np.ndarray  # [structures] its first row
    owner: np.ndarray  # [rows] the structure that a row belongs to
    is_atom: np.ndarray  # [rows]
    atom_owner: np.ndarray  # [atoms]
    atom_bounds: np.ndarray  # [structures + 1] among the atoms alone

    def dot(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """[structures], of two [rows, 3] arrays."""
        return np.add.reduceat((first * second).ravel(), 3 * self.starts)

    def longest(self, vectors: np.ndarray) -> np.ndarray:
        """[structures], the length of the longest row of each."""
        return np.sqrt(np.maximum.reduceat((vectors * vectors).sum(axis=1), self.starts))

    def spread(self, values: np.ndarray) -> np.ndarray:
        """[rows, 1], from one value for each structure."""
        return values[self.owner, None]

    def atoms_of(self, index: int) -> slice:
        return slice(self.atom_bounds[index], self.atom_bounds[index + 1])


def lay_out(sizes: np.ndarray) -> Rows:
    indices = np.arange(len(sizes))
    bounds = np.concatenate([[0], np.cumsum(sizes)]).astype(int)
    starts = bounds[:-1] + 3 * indices
    owner = np.repeat(indices, sizes + 3)
    is_atom = np.arange(len(owner)) - starts[owner] < sizes[owner]
    return Rows(sizes, starts, owner, is_atom, owner[is_atom], bounds)
