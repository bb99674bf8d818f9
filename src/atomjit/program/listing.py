"""A graph as text, and the check that each of its nodes obeys its operator's rules."""

import reprlib
from typing import Any

import numpy as np

from atomjit.program.graph import Counts, Formula, Node, ordered, resolve

_SOME_COUNTS = Counts(101, 1009, 7, 5003, 23)


def listing(output: Node) -> str:
    place = {node: k for k, node in enumerate(ordered(output))}
    lines = []
    for node, k in place.items():
        arguments = [f"%{place[x]}" for x in node.inputs] + [f"{name}={_brief(v)}" for name, v in vars(node.op).items()]
        shape = ", ".join(map(_brief, node.shape))
        lines.append(f"%{k} = {type(node.op).__name__}({', '.join(arguments)})  {node.dtype}[{shape}]  {node.domain}")
    return "\n".join(lines)


def _brief(value: Any) -> str:
    if isinstance(value, Formula):
        factors = ([str(c)] * (c != 1 or not any(powers)) + _powers(powers) for c, powers in value.terms)
        return " + ".join(map(" ".join, factors))
    return f"array{value.shape}" if isinstance(value, np.ndarray) else reprlib.repr(value)


def _powers(powers: tuple[float, ...]) -> list[str]:
    return [name + f"^{p}" * (p != 1) for name, p in zip(Counts._fields, powers, strict=False) if p]


def verify(output: Node) -> None:
    for node in ordered(output):
        shapes = node.shape, node.op.shape(node.inputs, node.shape)
        stated, implied = ([resolve(dim, _SOME_COUNTS) for dim in shape] for shape in shapes)
        if stated != implied or node.dtype != node.op.dtype(node.inputs, node.dtype):
            raise AssertionError(f"{node} breaks its operator's rules, with the inputs {node.inputs}")
