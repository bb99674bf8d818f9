"""The generated kernels, and the products that mix their messages, as one differentiable JAX function."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from atomjit.kernels.gpu import generate, ptx
from atomjit.kernels.gpu.layout import Layout, arrange
from atomjit.kernels.spec import Array, Edges, Spec
from atomjit.support.errors import ModelError

Convolve = Callable[[Sequence[Array], Sequence[Array], Array, Edges], list[Array]]


# For a step that calls the kernels. Its matrix products are small, so timing candidates for them would only slow each
# compilation and let the last bits differ between two; merging them adds copies and launches.
COMPILER_OPTIONS = {
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_dot_merger_threshold_mb": 0,
}


def bind(spec: Spec) -> Convolve:
    """`convolve(packed, xs, vectors, edges)` in float32, with gradients for `xs` and `vectors`."""
    if not _has_nvidia_gpu():
        raise ModelError(
            'The fused GPU kernel needs an NVIDIA GPU, and JAX sees none. Install "jax[cuda13]", or use kernel="xla".'
        )
    if len(spec.polynomials) != spec.harmonics:
        raise ModelError(
            'The fused GPU kernel needs harmonics that are polynomials of the direction. Use kernel="xla".'
        )
    return build(spec)


def _has_nvidia_gpu() -> bool:
    try:
        return bool(jax.devices("cuda"))
    except RuntimeError:
        return False


def build(spec: Spec) -> Convolve:
    """As `bind`, without asking for a device."""
    run = functools.partial(_forward, spec)
    convolve = jax.custom_vjp(run)
    convolve.defvjp(lambda *arguments: (run(*arguments), arguments), functools.partial(_backward, spec))
    return convolve


def _forward(spec: Spec, packed: Sequence[Array], xs: Sequence[Array], vectors: Array, edges: Edges) -> list[Array]:
    layout, atoms = arrange(spec), len(xs[0])
    shapes = [_floats(atoms, *block) for block in layout.messages.values()]
    inputs = _inputs(layout, packed, xs, vectors, edges)
    messages = ptx.launch(generate.forward(spec), atoms, layout.slabs, inputs, shapes)
    mixed = dict(zip(layout.messages, map(_mix, messages, packed[2:]), strict=True))
    return [mixed[i] if i in mixed else jnp.zeros((atoms, *block), jnp.float32) for i, block in enumerate(spec.outputs)]


def _backward(spec: Spec, arguments: tuple, gradients: Sequence[Array]) -> tuple:
    packed, xs, vectors, edges = arguments
    layout, atoms = arrange(spec), len(xs[0])
    inputs = _inputs(layout, *arguments)
    for i, matrix in zip(layout.messages, packed[2:], strict=True):
        inputs[f"messages{i}"] = _mix(gradients[i], matrix.T)
    shapes = [_floats(layout.slabs, len(vectors), 3)]
    if spec.input_gradient:
        inputs["rows"] = edges.sender_rows
        shapes += [_floats(atoms, *block) for block in layout.inputs.values()]
    shares, *padded = ptx.launch(generate.backward(spec), atoms, layout.slabs, inputs, shapes)

    found = dict(zip(layout.inputs, padded, strict=spec.input_gradient))
    by_xs = [found[i][:, :, : x.shape[2]] if i in found else jnp.zeros_like(x) for i, x in enumerate(xs)]
    # The kernel writes nothing for the edges that it skips.
    live = (edges.senders < len(edges.rows) - 1) & (jnp.arange(len(vectors)) < edges.rows[-1])
    by_vectors = jnp.where(live[:, None], sum(shares[slab] for slab in range(layout.slabs)), 0)
    return None, jax.tree.unflatten(jax.tree.structure(xs), by_xs), by_vectors, None


def _inputs(
    layout: Layout, packed: Sequence[Array], xs: Sequence[Array], vectors: Array, edges: Edges
) -> dict[str, Array]:
    """The kernels' arrays by name. Kernels see only addresses, so the types are fixed here."""
    integers = {"sizes": np.array([len(xs[0]), len(edges.rows) - 1, len(vectors)]), **edges._asdict()}
    floats = {"cells": packed[0], "pieces": packed[1], "vectors": vectors}
    for i, block in layout.inputs.items():
        floats[f"x{i}"] = jnp.pad(xs[i], [(0, 0), (0, 0), (0, block.channels - xs[i].shape[2])])
    inputs = {name: jnp.asarray(array, jnp.int32) for name, array in integers.items() if array is not None}
    return inputs | {name: jnp.asarray(array, jnp.float32) for name, array in floats.items()}


def _mix(features: Array, matrix: Array) -> Array:
    flat = jnp.matmul(features.reshape(-1, len(matrix)), matrix, precision="highest")
    return flat.reshape(*features.shape[:2], -1)


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)
