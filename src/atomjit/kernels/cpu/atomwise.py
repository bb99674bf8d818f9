"""Generated per-atom layers as a differentiable JAX function."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from atomjit.kernels.cpu.atomwise_source import generate, padded_size
from atomjit.kernels.cpu.toolchain import call, panels, register, vectors_for
from atomjit.kernels.spec import Array, Atomwise, Given, Linear, Monomials, Weighted

_DTYPE = "float32"


def pack(spec: Atomwise, constants: Sequence[np.ndarray]) -> np.ndarray:
    """`constants` has an array [elements or 1, rows, channels] for each step that holds weights, in order."""
    vectors, parts = vectors_for(_DTYPE), []
    actions = (step.action for step in spec.steps if isinstance(step.action, Weighted))
    for action, arrays in zip(actions, constants, strict=True):
        for array in arrays.astype(_DTYPE):
            if isinstance(action, Linear):
                parts.append(panels(array, vectors))
            elif isinstance(action, Monomials):
                parts.append(array.reshape(len(array), -1, vectors.lanes).swapaxes(0, 1).ravel())
            else:
                parts.append(np.resize(array, padded_size(array.size)))
    return np.concatenate(parts)


def bind(spec: Atomwise) -> Callable:
    """Return layers(packed, species, inputs, real_atoms). The rows of the atoms past `real_atoms` come out as zeros."""
    name = register("atomwise", generate(spec, vectors_for(_DTYPE)))
    varying = [step.action.varies for step in spec.steps if isinstance(step.action, Given)]

    @jax.custom_vjp
    def layers(packed: Array, species: Array, inputs: list[Array], real_atoms: Array) -> list[Array]:
        shapes = [jax.ShapeDtypeStruct((len(species), *spec.steps[k].block), _DTYPE) for k in spec.outputs]
        return call(name, "forward", shapes, real_atoms, packed, species, inputs)

    def backward(operands: tuple, gradients: list[Array]) -> tuple:
        packed, species, inputs, real_atoms = operands
        shapes = [jax.ShapeDtypeStruct(x.shape, _DTYPE) for x, varies in zip(inputs, varying, strict=True) if varies]
        results = iter(call(name, "backward", shapes, real_atoms, packed, species, inputs, gradients))
        return None, None, [next(results) if varies else None for varies in varying], None

    layers.defvjp(lambda *operands: (layers(*operands), operands), backward)
    return layers
