"""Generated per-atom layers as a differentiable JAX function."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from atomjit.kernels.cpu.atomwise_source import generate, padded_size
from atomjit.kernels.cpu.toolchain import call, panels, register, vectors_for
from atomjit.kernels.spec import Array, Atomwise

_DTYPE = "float32"


def pack(spec: Atomwise, constants: Sequence[np.ndarray]) -> np.ndarray:
    """`constants` has an array for each constant or matmul step, in order."""
    ops = (step.op for step in spec.steps if step.op in ("constant", "matmul"))
    parts = [
        panels(array, vectors_for(_DTYPE)) if op == "matmul" else np.resize(array, padded_size(array.size))
        for op, array in zip(ops, constants, strict=True)
    ]
    return np.concatenate(parts, dtype=_DTYPE)


def bind(spec: Atomwise) -> Callable:
    """Return layers(packed, inputs, real_atoms). The rows of the atoms past `real_atoms` come out as zeros."""
    name = register("atomwise", generate(spec, vectors_for(_DTYPE)))
    varying = [step.op == "input" for step in spec.steps if step.op in ("input", "fixed_input")]

    @jax.custom_vjp
    def layers(packed: Array, inputs: list[Array], real_atoms: Array) -> list[Array]:
        shapes = [jax.ShapeDtypeStruct((len(inputs[0]), *spec.steps[k].block), _DTYPE) for k in spec.outputs]
        return call(name, "forward", shapes, real_atoms, packed, inputs)

    def backward(operands: tuple, gradients: list[Array]) -> tuple:
        packed, inputs, real_atoms = operands
        shapes = [jax.ShapeDtypeStruct(x.shape, _DTYPE) for x, varies in zip(inputs, varying, strict=True) if varies]
        results = iter(call(name, "backward", shapes, real_atoms, packed, inputs, gradients))
        return None, [next(results) if varies else None for varies in varying], None

    layers.defvjp(lambda *operands: (layers(*operands), operands), backward)
    return layers
