"""A routine as a differentiable JAX function, and the layout of its constants."""

from collections.abc import Callable, Sequence
from itertools import chain, repeat

import jax
import jax.numpy as jnp
import numpy as np

from atomjit.kernels.adjoint import Pair
from atomjit.kernels.cpu.places import padded
from atomjit.kernels.cpu.rowwise_source import LINKS, driver, generate, matrix_slot
from atomjit.kernels.cpu.toolchain import call, register, vectors_for
from atomjit.kernels.routine import Coefficient, Entry, Fixed, Interval, Linear, Piece
from atomjit.kernels.spec import Array

_DTYPE = "float32"


def _by_vector(array: np.ndarray, width: int, lanes: int) -> np.ndarray:
    """From [count, rows, channels] to [count, width / lanes, rows, lanes]."""
    wide = np.zeros((*array.shape[:2], width), _DTYPE)
    wide[..., : array.shape[2]] = array
    return wide.reshape(*array.shape[:2], -1, lanes).swapaxes(1, 2)


def pack(pair: Pair, constants: Sequence[np.ndarray]) -> np.ndarray:
    """One array, since each costs time at every step."""
    lanes, parts = vectors_for(_DTYPE).lanes, [np.zeros(0, _DTYPE)] * (2 * len(constants))
    for action in {step.action for step in pair.forward.steps + pair.backward.steps}:
        match action:
            case Linear(slot, _, transposed):
                matrices = constants[slot].swapaxes(1, 2) if transposed else constants[slot]
                parts[matrix_slot(action)] = _by_vector(
                    matrices, -(-matrices.shape[2] // (2 * lanes)) * 2 * lanes, 2 * lanes
                )
            case Piece(slot) | Coefficient(slot) if not parts[2 * slot].size:
                parts[2 * slot] = _by_vector(constants[slot], padded(constants[slot].shape[2]), lanes)
            case Fixed(slot) | Interval(slot) | Entry(slot):
                parts[2 * slot] = constants[slot]
    starts = np.cumsum([padded(len(parts) + 1), *(padded(part.size) for part in parts)])
    packed = np.zeros(starts[-1] + padded(1), _DTYPE)
    packed.view(np.int32)[: len(parts) + 1] = len(parts), *starts[:-1]
    for start, part in zip(starts, parts, strict=False):
        packed[start : start + part.size] = part.ravel()
    return packed


def bind(pair: Pair) -> Callable:
    """Return run(packed, live, indices, lengths, arrays, result_rows), which gives the forward routine's results.

    Only the rows marked `live` are run. `lengths` has the number of rows that each index picks from, OWN first.
    """
    vectors = vectors_for(_DTYPE)
    name = register("rowwise", generate(pair.forward, pair.backward, vectors), driver(vectors), LINKS)

    def run(
        packed: Array, live: Array, indices: list, lengths: list[int], arrays: list, rows: list[int]
    ) -> list[Array]:
        all_rows = chain(rows, repeat(len(live)))
        shapes = [jax.ShapeDtypeStruct(shape, _DTYPE) for shape in zip(all_rows, pair.forward.results, strict=False)]

        def forward(fixed: tuple, arrays: list) -> tuple[list[Array], tuple]:
            results = call(name, "forward", shapes, fixed, arrays)
            return results, (fixed, arrays, results[len(rows) :])

        def backward(saved: tuple, gradients: list[Array]) -> tuple:
            fixed, arrays, kept = saved
            wanted = [jax.ShapeDtypeStruct(arrays[k].shape, _DTYPE) for k in pair.varying]
            found = call(name, "backward", wanted, fixed, arrays, gradients[: len(rows)], kept) if wanted else []
            return None, [dict(zip(pair.varying, found, strict=True)).get(k) for k in range(len(arrays))]

        core = jax.custom_vjp(lambda *operands: forward(*operands)[0])
        core.defvjp(forward, backward)
        return core(
            (packed, live, np.array(lengths, np.int32), [jnp.asarray(index, np.int32) for index in indices]), arrays
        )

    return run
