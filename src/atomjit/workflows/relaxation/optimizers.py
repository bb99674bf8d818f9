"""FIRE and L-BFGS over a batch. Each structure has its own state, and takes the steps that ASE's would give it."""

from typing import Protocol

import numpy as np

from atomjit.workflows.relaxation.rows import Rows

_MAX_STEP = 0.2  # Å


class Optimizer(Protocol):
    def step(self, forces: np.ndarray, rows: Rows) -> np.ndarray:
        """The move to make, [rows, 3]."""

    def keep(self, structures: np.ndarray, rows: np.ndarray) -> None:
        """Forget all but what these masks select."""

    def grow(self, structures: int, rows: int) -> None:
        """Append fresh state."""


class Fire:
    """Bitzek et al., Phys. Rev. Lett. 97, 170201 (2006), with ASE's parameters."""

    _FIRST_DT, _MAX_DT, _FIRST_MIXING, _PATIENCE = 0.1, 1.0, 0.1, 5

    def __init__(self) -> None:
        self.velocity = np.zeros((0, 3))
        self.dt = np.zeros(0)
        self.mixing = np.zeros(0)
        self.downhill_steps = np.zeros(0, dtype=int)
        self.started = np.zeros(0, dtype=bool)

    def step(self, forces: np.ndarray, rows: Rows) -> np.ndarray:
        downhill = rows.dot(forces, self.velocity) > 0
        speed_over_force = np.sqrt(_ratio(rows.dot(self.velocity, self.velocity), rows.dot(forces, forces)))
        kept, turned = downhill * (1 - self.mixing), downhill * self.mixing * speed_over_force

        faster = downhill & (self.downhill_steps > self._PATIENCE)
        self.dt = np.where(faster, np.minimum(1.1 * self.dt, self._MAX_DT), self.dt)
        self.dt = np.where(self.started & ~downhill, 0.5 * self.dt, self.dt)
        self.mixing = np.where(downhill, np.where(faster, 0.99, 1.0) * self.mixing, self._FIRST_MIXING)
        self.downhill_steps = np.where(downhill, self.downhill_steps + 1, 0)
        self.started[:] = True

        self.velocity = rows.spread(kept) * self.velocity + rows.spread(turned + self.dt) * forces
        length = self.dt * np.sqrt(rows.dot(self.velocity, self.velocity))
        return rows.spread(self.dt * _MAX_STEP / np.maximum(length, _MAX_STEP)) * self.velocity

    def keep(self, structures: np.ndarray, rows: np.ndarray) -> None:
        self.velocity = self.velocity[rows]
        self.dt, self.mixing = self.dt[structures], self.mixing[structures]
        self.downhill_steps, self.started = self.downhill_steps[structures], self.started[structures]

    def grow(self, structures: int, rows: int) -> None:
        self.velocity = _padded(self.velocity, rows)
        self.dt = _padded(self.dt, structures, self._FIRST_DT)
        self.mixing = _padded(self.mixing, structures, self._FIRST_MIXING)
        self.downhill_steps, self.started = _padded(self.downhill_steps, structures), _padded(self.started, structures)


class Lbfgs:
    """With ASE's parameters and no line search.

    Unlike ASE's it forgets a step along which the energy curves downwards, since learning from it leads uphill.
    """

    _MEMORY, _CURVATURE = 100, 70.0  # steps; eV/Å²

    def __init__(self) -> None:
        self.move = np.zeros((0, 3))
        self.forces = np.zeros((0, 3))
        # Oldest first. A structure's weights are zero for the steps made before it joined.
        self.moves = np.zeros((0, 0, 3))  # [steps, rows, 3]
        self.changes = np.zeros((0, 0, 3))  # [steps, rows, 3] of the gradient
        self.weights = np.zeros((0, 0))  # [steps, structures]

    def step(self, forces: np.ndarray, rows: Rows) -> np.ndarray:
        change = self.forces - forces
        weight = _ratio(np.ones(len(rows.sizes)), rows.dot(change, self.move))
        recent = slice(1 - self._MEMORY, None)
        self.moves = np.concatenate([self.moves[recent], self.move[None]])
        self.changes = np.concatenate([self.changes[recent], change[None]])
        self.weights = np.concatenate([self.weights[recent], weight[None]])

        history = [step for step in zip(self.moves, self.changes, self.weights, strict=True) if step[2].any()]
        direction, shares = forces.copy(), []
        for move, change, weight in reversed(history):
            shares.append(weight * rows.dot(move, direction))
            direction -= rows.spread(shares[-1]) * change
        direction /= self._CURVATURE
        for move, change, weight in history:
            direction += rows.spread(shares.pop() - weight * rows.dot(change, direction)) * move

        self.forces = forces
        self.move = rows.spread(_MAX_STEP / np.maximum(rows.longest(direction), _MAX_STEP)) * direction
        return self.move

    def keep(self, structures: np.ndarray, rows: np.ndarray) -> None:
        self.move, self.forces = self.move[rows], self.forces[rows]
        self.moves, self.changes = self.moves[:, rows], self.changes[:, rows]
        self.weights = self.weights[:, structures]

    def grow(self, structures: int, rows: int) -> None:
        self.move, self.forces = _padded(self.move, rows), _padded(self.forces, rows)
        self.moves, self.changes = _padded(self.moves, rows, axis=1), _padded(self.changes, rows, axis=1)
        self.weights = _padded(self.weights, structures, axis=1)


def _ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Zero where the denominator is not positive."""
    return np.divide(numerator, denominator, out=np.zeros_like(numerator), where=denominator > 0)


def _padded(array: np.ndarray, count: int, value: float = 0, axis: int = 0) -> np.ndarray:
    shape = (*array.shape[:axis], count, *array.shape[axis + 1 :])
    return np.concatenate([array, np.full(shape, value, dtype=array.dtype)], axis=axis)
