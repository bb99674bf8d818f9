"""The convolution in plain JAX: exact, differentiable to any order, and at home on every device."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from atomjit.kernels.spec import Array, Spec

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
    # All the paths from one input block go together, which keeps the program small and quick to compile.
    groups = [[k for k, path in enumerate(spec.paths) if path.source == source] for source in range(len(xs))]
    rows = [spec.outputs[path.target].rows for path in spec.paths]

    def add_edges(totals: list[Array], block: tuple[Array, ...]) -> tuple[list[Array], None]:
        y, w, senders, receivers = block
        messages = (_messages(spec, group, x[senders], y, w) for group, x in zip(groups, xs, strict=True))
        return [total.at[receivers].add(message) for total, message in zip(totals, messages, strict=True)], None

    shapes = [(sum(rows[k] for k in group), block.channels) for group, block in zip(groups, spec.inputs, strict=True)]
    totals = [jnp.zeros((atoms, *shape), y.dtype) for shape in shapes]
    numbers = _BLOCK_NUMBERS.get(platform, _BLOCK_NUMBERS["other"])
    blocks = -(-edges * sum(map(math.prod, shapes)) // numbers)
    per_edge = (y, w, senders, receivers)
    if blocks <= 1:
        totals, _ = jax.checkpoint(add_edges)(totals, per_edge)
    else:
        # The edges added to fill the last block have zero weights.
        totals, _ = jax.lax.scan(jax.checkpoint(add_edges), totals, tuple(_split(a, blocks) for a in per_edge))

    by_path: dict[int, Array] = {}
    for group, total in zip(groups, totals, strict=True):
        by_path.update(zip(group, jax.lax.split(total, [rows[k] for k in group], axis=1), strict=True))
    outputs = []
    for target in range(len(spec.outputs)):
        into = [k for k, path in enumerate(spec.paths) if path.target == target]
        joined, matrix = jnp.concatenate([by_path[k] for k in into], axis=2), jnp.vstack([mixing[k] for k in into])
        outputs.append(jnp.matmul(joined, matrix, precision="highest"))
    return outputs


def _split(array: Array, blocks: int) -> Array:
    padded = jnp.pad(array, [(0, -len(array) % blocks)] + [(0, 0)] * (array.ndim - 1))
    return padded.reshape(blocks, -1, *array.shape[1:])


def _messages(spec: Spec, group: list[int], x: Array, y: Array, w: Array) -> Array:
    """[edges, the rows of each path in turn, channels]"""
    rows_in, channels = x.shape[1:]
    dense, weights = [], []
    for path in (spec.paths[k] for k in group):
        dense.append(np.zeros((spec.harmonics, spec.outputs[path.target].rows, rows_in), y.dtype))
        for term in path.terms:
            dense[-1][term.harmonic, term.row_out, term.row_in] = term.coefficient
        weights.append(jax.lax.slice_in_dim(w, path.column, path.column + channels, axis=1))
    coupling = jnp.tensordot(y, np.concatenate(dense, axis=1), 1, precision="highest")
    path_of_row = np.repeat(np.arange(len(group)), [part.shape[1] for part in dense])
    coupled = jnp.matmul(coupling, x, precision="highest") if rows_in > 1 else coupling * x
    return coupled * jnp.stack(weights, axis=1)[:, path_of_row]
