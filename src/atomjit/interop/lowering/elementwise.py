"""Elementwise operators. Where a function has a kink, the gradient there is the one torch takes."""

import math
from collections.abc import Callable
from typing import Any

import torch

from atomjit.interop.lowering.registry import LOWERINGS, Out, dtype_name, lowers, operand
from atomjit.program import build
from atomjit.program.build import apply
from atomjit.program.graph import FLOAT, Node

_RENAMED = {
    "mul": "multiply", "pow": "power", "atan2": "arctan2", "neg": "negative", "sgn": "sign", "asin": "arcsin",
    "acos": "arccos", "atan": "arctan", "asinh": "arcsinh", "acosh": "arccosh", "atanh": "arctanh",
    "bitwise_not": "invert",
}  # fmt: skip
_SAME = (
    "floor_divide remainder fmod maximum minimum bitwise_and bitwise_or bitwise_xor sign exp expm1 log log1p sqrt "
    "sin cos tan sinh cosh tanh sigmoid erf erfc"
)
_COMPARISONS = {
    "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal",
    "isnan": "isnan", "isinf": "isinf",
}  # fmt: skip
_LOGICAL = {"logical_and": "bitwise_and", "logical_or": "bitwise_or", "logical_xor": "bitwise_xor"}


def _in_result_dtype(op: str) -> Callable:
    return lambda out, *values: apply(op, *(operand(value, out.dtype) for value in values))


def _comparison(op: str) -> Callable:
    def lower(out: Out, *values: Any) -> Node:
        examples = [_example(value) for value in values]
        dtype = dtype_name(torch.result_type(examples[0], examples[-1]))
        return apply(op, *(operand(value, dtype) for value in values))

    return lower


def _example(value: Any) -> Any:
    if not isinstance(value, Node):
        return value
    dtype = torch.float64 if value.dtype == FLOAT else getattr(torch, value.dtype)
    return torch.empty((1,) * len(value.shape), dtype=dtype)


def _rounding(op: str) -> Callable:
    def lower(out: Out, x: Node, decimals: int = 0) -> Node:
        if x.dtype != FLOAT:
            return x
        return apply("divide", apply(op, apply("multiply", x, 10.0**decimals)), 10.0**decimals)

    return lower


LOWERINGS.update({name: _in_result_dtype(name) for name in _SAME.split()})
LOWERINGS.update({name: _in_result_dtype(op) for name, op in (_RENAMED | _LOGICAL | {"logical_not": "invert"}).items()})
LOWERINGS.update({name: _comparison(op) for name, op in _COMPARISONS.items()})
LOWERINGS.update({name: _rounding(name) for name in ("floor", "ceil", "trunc")} | {"round": _rounding("rint")})


def _scaled(out: Out, value: Any, alpha: float) -> Node:
    node = operand(value, out.dtype)
    return node if alpha == 1 else apply("multiply", node, alpha)


@lowers("add")
def _add(out: Out, a: Any, b: Any, alpha: float = 1) -> Node:
    return apply("add", operand(a, out.dtype), _scaled(out, b, alpha))


@lowers("sub")
def _subtract(out: Out, a: Any, b: Any, alpha: float = 1) -> Node:
    return apply("subtract", operand(a, out.dtype), _scaled(out, b, alpha))


@lowers("rsub")
def _subtract_from(out: Out, a: Any, b: Any, alpha: float = 1) -> Node:
    return _subtract(out, b, a, alpha)


@lowers("div")
def _divide(out: Out, a: Any, b: Any, rounding_mode: str | None = None) -> Node:
    a, b = operand(a, out.dtype), operand(b, out.dtype)
    if rounding_mode is None:
        return apply("divide", a, b)
    if rounding_mode == "floor":
        return apply("floor_divide", a, b)
    if out.dtype == FLOAT:
        return apply("trunc", apply("divide", a, b))
    return apply("floor_divide", apply("subtract", a, apply("fmod", a, b)), b)


@lowers("reciprocal")
def _reciprocal(out: Out, x: Node) -> Node:
    return apply("divide", 1, operand(x, FLOAT))


@lowers("rsqrt")
def _reciprocal_root(out: Out, x: Node) -> Node:
    return apply("divide", 1, apply("sqrt", operand(x, FLOAT)))


for _name, _base in (("log2", 2), ("log10", 10)):
    LOWERINGS[_name] = lambda out, x, base=_base: apply("divide", apply("log", operand(x, FLOAT)), math.log(base))


@lowers("exp2")
def _power_of_two(out: Out, x: Node) -> Node:
    return apply("power", 2, operand(x, FLOAT))


@lowers("abs")
def absolute(out: Out, x: Node) -> Node:
    return x if x.dtype == "bool" else apply("multiply", x, apply("sign", x))


@lowers("where")
def _where(out: Out, condition: Node, a: Any, b: Any) -> Node:
    return apply("where", build.cast(condition, "bool"), operand(a, out.dtype), operand(b, out.dtype))


@lowers("masked_fill")
def _masked_fill(out: Out, x: Node, mask: Node, value: Any) -> Node:
    return _where(out, mask, value, x)


@lowers("clamp clamp_min")
def _clamp(out: Out, x: Node, min: Any = None, max: Any = None) -> Node:
    x = operand(x, out.dtype)
    for beyond, bound in (("less", min), ("greater", max)):
        if bound is not None:
            x = apply("where", apply(beyond, x, operand(bound, out.dtype)), operand(bound, out.dtype), x)
    return x


@lowers("clamp_max")
def _clamp_max(out: Out, x: Node, max: Any) -> Node:
    return _clamp(out, x, None, max)


@lowers("hardtanh")
def _hardtanh(out: Out, x: Node, min_val: float = -1, max_val: float = 1) -> Node:
    low, high = apply("less_equal", x, min_val), apply("greater_equal", x, max_val)
    return apply("where", low, operand(min_val, x.dtype), apply("where", high, max_val, x))


@lowers("relu")
def _relu(out: Out, x: Node) -> Node:
    return apply("where", apply("less_equal", x, 0), 0, x)


@lowers("leaky_relu")
def _leaky_relu(out: Out, x: Node, negative_slope: float = 0.01) -> Node:
    return apply("where", apply("greater", x, 0), x, apply("multiply", x, negative_slope))


@lowers("silu")
def _silu(out: Out, x: Node) -> Node:
    return apply("multiply", x, apply("sigmoid", x))


# Torch's decompositions of the next two overflow in the branch not taken, which makes the gradient NaN.
@lowers("softplus")
def _softplus(out: Out, x: Node, beta: float = 1, threshold: float = 20) -> Node:
    scaled = apply("multiply", x, beta)
    linear = apply("greater", scaled, threshold)
    curve = apply("log1p", apply("exp", apply("where", linear, 0, scaled)))
    return apply("where", linear, x, apply("divide", curve, beta))


@lowers("elu")
def _elu(out: Out, x: Node, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Node:
    positive = apply("greater", x, 0)
    curve = apply("expm1", apply("multiply", apply("where", positive, 0, x), input_scale))
    return apply("multiply", apply("where", positive, x, apply("multiply", curve, alpha)), scale)


@lowers("celu")
def _celu(out: Out, x: Node, alpha: float = 1) -> Node:
    return _elu(out, x, alpha, 1, 1 / alpha)


@lowers("mish")
def _mish(out: Out, x: Node) -> Node:
    return apply("multiply", x, apply("tanh", _softplus(out, x, threshold=40)))
