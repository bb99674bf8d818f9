"""The convolution in plain JAX: exact, differentiable to any order, and at home on every device."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from atomjit.kernels.spec import Array, Path, Spec

# Numbers in one block's messages. A CPU is fastest when they fit its cache; other devices want few, large blocks.
_BLOCK_NUMBERS = {"cpu": 1 << 20, "other": 1 << 28}


def convolve(
    spec: Spec,
    xs: Sequence[Array],  # [atoms, rows, channels] each
    y: Array,  # [edges, harmonics]
    w: Array,  # [edges, columns]
    mixing: Sequence[Array],  # [source channels, target channels] for each path
    senders: Array,
    receivers: Array,
    platform: str,
) -> list[Array]:
    atoms, edges = xs[0].shape[0], y.shape[0]
    shapes = [(spec.outputs[path.target].rows, spec.inputs[path.source].channels) for path in spec.paths]

    def add_edges(totals: list[Array], block: tuple[Array, ...]) -> tuple[list[Array], None]:
        y, w, senders, receivers = block
        gathered = [x[senders] for x in xs]
        messages = (_message(spec, path, gathered[path.source], y, w) for path in spec.paths)
        return [total.at[receivers].add(message) for total, message in zip(totals, messages, strict=True)], None

    totals = [jnp.zeros((atoms, *shape), y.dtype) for shape in shapes]
    numbers = _BLOCK_NUMBERS.get(platform, _BLOCK_NUMBERS["other"])
    blocks = -(-edges * sum(rows * channels for rows, channels in shapes) // numbers)
    per_edge = (y, w, senders, receivers)
    if blocks <= 1:
        totals, _ = jax.checkpoint(add_edges)(totals, per_edge)
    else:
        # The edges added to fill the last block have zero weights.
        totals, _ = jax.lax.scan(jax.checkpoint(add_edges), totals, tuple(_split(a, blocks) for a in per_edge))

    outputs = [jnp.zeros((atoms, *block), y.dtype) for block in spec.outputs]
    for path, total, matrix in zip(spec.paths, totals, mixing, strict=True):
        outputs[path.target] += jnp.matmul(total, matrix, precision="highest")
    return outputs


def _split(array: Array, blocks: int) -> Array:
    padded = jnp.pad(array, [(0, -len(array) % blocks)] + [(0, 0)] * (array.ndim - 1))
    return padded.reshape(blocks, -1, *array.shape[1:])


def _message(spec: Spec, path: Path, x: Array, y: Array, w: Array) -> Array:
    rows_in, channels = spec.inputs[path.source]
    dense = np.zeros((spec.harmonics, spec.outputs[path.target].rows, rows_in), y.dtype)
    for term in path.terms:
        dense[term.harmonic, term.row_out, term.row_in] = term.coefficient
    coupling = jnp.tensordot(y, dense, 1, precision="highest")
    weighted = x * w[:, None, path.column : path.column + channels]
    return sum(coupling[:, :, row, None] * weighted[:, None, row] for row in range(rows_in))
