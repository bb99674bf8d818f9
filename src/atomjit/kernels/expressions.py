"""Arithmetic on vectors of channels, as small graphs. A derivative is a rewrite into another such graph."""

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count, groupby
from typing import Any, NamedTuple

_SERIALS = count()


@dataclass(frozen=True, eq=False)
class Expression:
    function: str  # one of FUNCTIONS; or, with no operands, the text of a variable
    operands: tuple["Expression", ...] = ()
    serial: int = field(default_factory=_SERIALS.__next__)  # operands are older than what is made of them

    def __add__(self, other: "Expression") -> "Expression":
        return Expression("add", (self, other))

    def __sub__(self, other: "Expression") -> "Expression":
        return Expression("subtract", (self, other))

    def __mul__(self, other: "Expression") -> "Expression":
        return Expression("multiply", (self, other))

    def __truediv__(self, other: "Expression") -> "Expression":
        return Expression("divide", (self, other))

    def __neg__(self) -> "Expression":
        return Expression("negative", (self,))

    def __str__(self) -> str:
        return f"({FUNCTIONS[self.function].c.format(*self.operands)})" if self.operands else self.function


Totals = dict[Expression, Expression | None]  # each variable's gradient so far


class Function(NamedTuple):
    c: str
    # From the result's gradient g, the result y and the operands, to each operand's gradient.
    pull_back: Callable[..., tuple[Expression, ...]]


_ONE = Expression("1")
FUNCTIONS = {
    "add": Function("{} + {}", lambda g, y, a, b: (g, g)),
    "subtract": Function("{} - {}", lambda g, y, a, b: (g, -g)),
    "multiply": Function("{} * {}", lambda g, y, a, b: (g * b, g * a)),
    "divide": Function("{} / {}", lambda g, y, a, b: (g / b, -g * y / b)),
    "negative": Function("-{}", lambda g, y, a: (-g,)),
    "square": Function("{0} * {0}", lambda g, y, a: (g * (a + a),)),
    "sqrt": Function("root({})", lambda g, y, a: (g / (y + y),)),
    "sigmoid": Function("sigmoid({})", lambda g, y, a: (g * y * (_ONE - y),)),
    "tanh": Function("hyperbolic_tangent({})", lambda g, y, a: (g * (_ONE - y * y),)),
    "sum": Function("{}", lambda g, y, a: (g,)),  # the loop around it adds up
}


def _ancestors(*results: Expression) -> list[Expression]:
    """Oldest first, the results included."""
    found, pending = set(), list(results)
    while pending:
        if (expression := pending.pop()) not in found:
            found.add(expression)
            pending += expression.operands
    return sorted(found, key=lambda expression: expression.serial)


def pull_back(result: Expression, gradient: Expression, totals: Totals) -> None:
    """Add the gradient's share to `totals`, for each expression among its keys. It goes no further than those."""
    shares = {result: gradient}
    for expression in reversed(_ancestors(result)):
        if expression.operands and expression in shares:
            parts = FUNCTIONS[expression.function].pull_back(shares[expression], expression, *expression.operands)
            for operand, part in zip(expression.operands, parts, strict=True):
                book: dict = totals if operand in totals else shares
                book[operand] = part if book.get(operand) is None else book[operand] + part


def gradients(result: Expression, gradient: Expression, *variables: Expression) -> list[Expression | None]:
    totals: Totals = dict.fromkeys(variables)
    pull_back(result, gradient, totals)
    return list(totals.values())


def horner(terms: list[tuple[tuple[Expression, ...], Expression]]) -> Iterator[Expression]:
    """The sum of each coefficient times its factors, in parts. Neighbours that start with the same factor share it."""
    for first, group in groupby(terms, key=lambda term: term[0][:1]):
        if first:
            yield first[0] * total(horner([(factors[1:], coefficient) for factors, coefficient in group]))
        else:
            yield from (coefficient for _, coefficient in group)


def total(parts: Iterator[Expression]) -> Expression:
    return sum(parts, next(parts))


def c_statements(stores: Mapping[str, Expression]) -> Iterator[str]:
    """Each value once, in the order in which it was made. `stores` is keyed by the left side of an assignment."""
    names: dict[Expression, str] = {}
    for expression in _ancestors(*stores.values()):
        names[expression] = f"v{len(names)}" if expression.operands else expression.function
        if expression.operands:
            formula = FUNCTIONS[expression.function].c.format(*map(names.get, expression.operands))
            yield f"V {names[expression]} = {formula};"
    yield from (f"{left} {names[expression]};" for left, expression in stores.items())


class Tape:
    """Computes sums and products of any values that have those operators, each once."""

    def __init__(self) -> None:
        self._values: dict[Expression, Any] = {}

    def variable(self, value: Any) -> Expression:
        self._values[expression := Expression("variable")] = value
        return expression

    def __call__(self, result: Expression | None) -> Any:
        for expression in _ancestors(result) if result else []:
            if expression not in self._values:
                combine = {"add": operator.add, "multiply": operator.mul}[expression.function]
                self._values[expression] = combine(*map(self._values.get, expression.operands))
        return self._values[result] if result else 0
