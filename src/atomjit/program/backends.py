"""What an operator is evaluated with: NumPy, to fold constants and fill tables, or JAX for everything else."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from atomjit.kernels.spec import Array
from atomjit.program.graph import FLOAT, Counts, Node, resolve


@dataclass(frozen=True)
class Backend:
    xp: Any
    special: Callable[[str], Callable]
    scatter: Callable[[str, Array, Any, Array], Array]
    stop_gradient: Callable[[Array], Array]
    matmul: Callable[[Array, Array], Array]
    dtype: Callable[[str], Any]


def _scipy_special(name: str) -> Callable:
    import scipy.special  # slow to import, and not needed once a model is cached

    return getattr(scipy.special, "expit" if name == "sigmoid" else name)


def _numpy_scatter(kind: str, x: Array, index: Any, rows: Array) -> Array:
    x = np.array(x)
    if kind == "set":
        x[index] = rows
    else:
        {"add": np.add, "max": np.maximum, "min": np.minimum}[kind].at(x, index, rows)
    return x


NUMPY = Backend(np, _scipy_special, _numpy_scatter, lambda x: x, np.matmul, np.dtype)
JAX = Backend(
    jnp,
    lambda name: getattr(jax.lax, "logistic" if name == "sigmoid" else name),
    lambda kind, x, index, rows: getattr(jnp.asarray(x).at[index], kind)(rows),
    jax.lax.stop_gradient,
    lambda a, b: jnp.matmul(a, b, precision="highest"),  # GPUs would otherwise round to TF32
    jax.dtypes.canonicalize_dtype,
)


@dataclass(frozen=True)
class Run:
    """One evaluation of a graph."""

    backend: Backend
    counts: Counts
    inputs: Mapping[str, Array]
    weights: Mapping[str, Array]
    precision: str

    @property
    def xp(self) -> Any:
        return self.backend.xp

    def shape(self, node: Node) -> tuple[int, ...]:
        return tuple(resolve(dim, self.counts) for dim in node.shape)

    def dtype(self, node: Node) -> Any:
        return self.backend.dtype(self.precision if node.dtype == FLOAT else node.dtype)
