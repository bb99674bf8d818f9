"""Sums over segments in a fixed order. XLA's scatter adds with atomics, so its last bits change from run to run."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from atomjit.kernels.gpu import ptx
from atomjit.kernels.spec import Array


def sum_segments(values: Array, rows: Array, segments: int, order: Array = None) -> Array:
    """out[i] = values[order][rows[i] : rows[i + 1]].sum(axis=0) in float64, and zero past the end of `rows`."""
    integers = {"sizes": np.array([segments, len(rows) - 1]), "rows": rows, "order": order}
    inputs = {name: jnp.asarray(array, jnp.int32) for name, array in integers.items() if array is not None}
    inputs["values"] = jnp.asarray(values, jnp.float64)
    shape = jax.ShapeDtypeStruct((segments, values.shape[1]), jnp.float64)
    return ptx.launch(_source(values.shape[1], order is not None), segments, 1, inputs, [shape])[0]


@functools.cache
def _source(width: int, ordered: bool) -> ptx.Source:
    kernel = ptx.Kernel("sum_segments", ["sizes", "rows", *(["order"] if ordered else []), "values", "sums"])
    arrays, words = kernel.arrays, 2  # in a float64
    with kernel.when(kernel.task < arrays["sizes"].load("u32")):
        totals = [kernel.variable(0.0, "f64") for _ in range(width)]
        with kernel.each_in_row(arrays["rows"], arrays["sizes"].load("u32", 1)) as (position, inside):
            number = arrays["order"].at(position).load("u32") if ordered else position
            place = arrays["values"].at(number, words * width)
            for column, total in enumerate(totals):
                total.assign(total + kernel.select(inside, place.load("f64", words * column), 0.0))
        place, first = arrays["sums"].at(kernel.task, words * width), kernel.lane < 1
        for column, total in enumerate(totals):
            place.store(kernel.warp_sum(total), words * column, where=first)
    return kernel.finish(registers=16 + 2 * words * width)
