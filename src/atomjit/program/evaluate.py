"""Run a graph: in NumPy to fold constants and fill tables, and in JAX for everything else."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from atomjit.kernels.spec import Array, FlatPath
from atomjit.program.graph import FLOAT, Counts, Node, ordered, resolve

# Operators that NumPy and JAX both know by this name.
_SHARED = frozenset(
    [
        "add",
        "subtract",
        "multiply",
        "divide",
        "floor_divide",
        "remainder",
        "fmod",
        "power",
        "maximum",
        "minimum",
        "arctan2",
        "equal",
        "not_equal",
        "less",
        "less_equal",
        "greater",
        "greater_equal",
        "bitwise_and",
        "bitwise_or",
        "bitwise_xor",
        "invert",
        "where",
        "negative",
        "sign",
        "exp",
        "expm1",
        "log",
        "log1p",
        "sqrt",
        "sin",
        "cos",
        "tan",
        "arcsin",
        "arccos",
        "arctan",
        "sinh",
        "cosh",
        "tanh",
        "arcsinh",
        "arccosh",
        "arctanh",
        "floor",
        "ceil",
        "rint",
        "trunc",
        "isnan",
        "isinf",
    ]
)
ELEMENTWISE = _SHARED | {"sigmoid", "erf", "erfc"}
OPERATORS = ELEMENTWISE | frozenset(
    [
        "input",
        "weight",
        "constant",
        "scalar",
        "iota",
        "cast",
        "stop_gradient",
        "reshape",
        "broadcast",
        "transpose",
        "slice",
        "update",
        "concat",
        "reduce",
        "cumsum",
        "cumprod",
        "argsort",
        "matmul",
        "take",
        "scatter",
        "product",
    ]
)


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


def evaluate(
    output: Node,
    backend: Backend,
    counts: Counts,
    inputs: Mapping[str, Array],
    *,
    weights: Mapping[str, Array] | None = None,
    precision: str = "float64",
    extensions: Mapping[str, Callable] | None = None,
) -> Array:
    """`extensions` gives functions (node, *inputs) for operators that optimisation adds."""
    values: dict[Node, Array] = {}
    with np.errstate(all="ignore"):
        for node in ordered(output):
            arguments = [values[child] for child in node.inputs]
            if extensions and node.op in extensions:
                values[node] = extensions[node.op](node, *arguments)
                continue
            dtype = backend.dtype(precision if node.dtype == FLOAT else node.dtype)
            if node.op in ("input", "weight"):
                named = inputs if node.op == "input" else weights or {}
                value = backend.xp.asarray(named[node.attrs["name"]])
            else:
                attrs = {name: resolve(attr, counts) for name, attr in node.attrs.items()}
                shape = tuple(resolve(dim, counts) for dim in node.shape)
                value = _run(node, backend, arguments, attrs, shape, dtype)
            values[node] = value if value.dtype == dtype else value.astype(dtype)
    return values[output]


def _run(node: Node, backend: Backend, inputs: list[Array], attrs: dict, shape: tuple[int, ...], dtype: Any) -> Array:
    xp, op = backend.xp, node.op
    x = inputs[0] if inputs else None
    if op == "power" and isinstance(exponent := _literal(node.inputs[1]), int | float) and float(exponent).is_integer():
        return xp.asarray(x) ** int(exponent)  # a few products, with a finite gradient at zero
    if op in _SHARED:
        return getattr(xp, op)(*inputs)
    match op:
        case "sigmoid" | "erf" | "erfc":
            return backend.special(op)(x)
        case "constant" | "scalar":
            return _narrow(np.asarray(attrs["value"]), dtype)
        case "iota":
            return xp.arange(shape[0])
        case "cast":
            return x
        case "stop_gradient":
            return backend.stop_gradient(x)
        case "reshape":
            return xp.reshape(x, shape)
        case "broadcast":
            return xp.broadcast_to(x, shape)
        case "transpose":
            return xp.transpose(x, attrs["axes"])
        case "slice":
            return inputs[0][window(shape, **attrs)]
        case "update":
            return backend.scatter("set", x, window(inputs[1].shape, **attrs), inputs[1])
        case "concat":
            return xp.concatenate(inputs, attrs["axis"])
        case "reduce":
            axes = attrs["axes"][0] if attrs["kind"].startswith("arg") else attrs["axes"]
            return getattr(xp, attrs["kind"])(x, axis=axes, keepdims=True)
        case "cumsum" | "cumprod":
            return getattr(xp, op)(x, axis=attrs["axis"])
        case "argsort":
            return xp.argsort(x, axis=attrs["axis"], stable=True)
        case "matmul":
            return backend.matmul(*inputs)
        case "take":
            # JAX fills a float picked from out of range with NaN, where plain indexing would clamp silently.
            return xp.take(x, inputs[1], axis=attrs["axis"]) if all(shape) else xp.zeros(shape, dtype)
        case "scatter":
            return backend.scatter(attrs["kind"], *inputs) if inputs[2].size else x
        case "product":
            return _product(backend, attrs["paths"], shape, *inputs)
    raise ValueError(f"unknown operator {op!r}")


def _literal(node: Node) -> Any:
    return node.attrs["value"] if node.op == "scalar" else None


def _narrow(value: np.ndarray, dtype: Any) -> np.ndarray:
    narrowed = value.astype(dtype, copy=False)
    if value.dtype == np.int64 and narrowed.dtype == np.int32 and (narrowed != value).any():
        raise OverflowError("the model holds integers that need 64 bits; call it inside `with jax.enable_x64():`")
    return narrowed


def window(shape: tuple[int, ...], axis: int, start: int, step: int) -> tuple[slice, ...]:
    """The index of a part of the given shape."""
    return (*[slice(None)] * axis, slice(start, start + max(0, (shape[axis] - 1) * step + 1), step))


def _product(backend: Backend, paths: tuple[FlatPath, ...], shape: tuple[int, ...], *inputs: Array) -> Array:
    x, y, w = inputs
    blocks: dict[int, Array] = {}
    for path in paths:
        rows_x, rows_y, rows_out = path.coefficients.shape
        features = x[:, path.x_offset : path.x_offset + path.channels * rows_x].reshape(-1, path.channels, rows_x)
        coefficients = path.coefficients.transpose(1, 0, 2).reshape(rows_y, -1).astype(x.dtype)
        coupling = backend.matmul(y[:, path.y_offset : path.y_offset + rows_y], coefficients)
        weighted = features * w[:, path.w_offset : path.w_offset + path.channels, None]
        block = backend.matmul(weighted, coupling.reshape(-1, rows_x, rows_out)).reshape(-1, path.channels * rows_out)
        blocks[path.out_offset] = blocks[path.out_offset] + block if path.out_offset in blocks else block
    parts, end = [], 0
    for offset, block in sorted(blocks.items()):
        parts += [np.zeros((shape[0], offset - end), x.dtype), block]
        end = offset + block.shape[1]
    return backend.xp.concatenate([*parts, np.zeros((shape[0], shape[1] - end), x.dtype)], axis=1)
