"""A computation as plain data: nodes whose shapes are formulas in the numbers of atoms, edges and structures."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple


class Counts(NamedTuple):
    atoms: int
    edges: int
    structures: int


@dataclass(frozen=True)
class Formula:
    """A number that depends on the counts: the sum of coefficient * atoms**a * edges**e * structures**s."""

    terms: tuple[tuple[float, tuple[float, ...]], ...]

    def __call__(self, counts: Counts) -> Any:
        return sum(c * math.prod(n**p for n, p in zip(counts, powers, strict=True)) for c, powers in self.terms)


ATOMS, EDGES, STRUCTURES = (Formula(((1, powers),)) for powers in ((1, 0, 0), (0, 1, 0), (0, 0, 1)))
Dim = Any  # an int or a Formula
Shape = tuple[Dim, ...]
FLOAT = "float"  # the precision is chosen when a graph is run; other dtypes have NumPy's names


def resolve(value: Any, counts: Counts) -> Any:
    return value(counts) if isinstance(value, Formula) else value


def is_static(values: Iterable[Any]) -> bool:
    return not any(isinstance(value, Formula) for value in values)


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    op: str
    inputs: tuple["Node", ...]
    shape: Shape
    dtype: str
    attrs: dict[str, Any] = field(default_factory=dict)
    # What the value depends on: names of inputs, "weights" and "counts".
    sources: frozenset[str] = field(init=False)

    def __post_init__(self) -> None:
        sources = {source for node in self.inputs for source in node.sources}
        if self.op in ("input", "weight"):
            sources.add(self.attrs["name"] if self.op == "input" else "weights")
        if not is_static((*self.shape, *self.attrs.values())):
            sources.add("counts")
        object.__setattr__(self, "sources", frozenset(sources))

    def __repr__(self) -> str:
        return f"Node({self.op}, {self.shape}, {self.dtype})"

    def with_inputs(self, *inputs: "Node") -> "Node":
        return self if inputs == self.inputs else replace(self, inputs=inputs)


def ordered(*outputs: Node) -> list[Node]:
    """Every node that the outputs need, each after its inputs."""
    done: dict[Node, None] = {}
    stack = [(node, False) for node in reversed(outputs)]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            done[node] = None
        elif node not in done:
            stack += [(node, True), *((child, False) for child in reversed(node.inputs))]
    return list(done)


def rewrite(output: Node, change: Callable[[Node], Node]) -> Node:
    """Rebuild a graph from its leaves up. `change` sees each node with its inputs already rebuilt."""
    new: dict[Node, Node] = {}
    for node in ordered(output):
        new[node] = change(node.with_inputs(*(new[child] for child in node.inputs)))
    return new[output]


class Record(NamedTuple):
    """A node whose inputs are positions in a list, for storing."""

    op: str
    inputs: tuple[int, ...]
    shape: Shape
    dtype: str
    attrs: dict[str, Any]


def flatten(output: Node) -> list[Record]:
    place = {node: k for k, node in enumerate(ordered(output))}
    return [Record(n.op, tuple(place[child] for child in n.inputs), n.shape, n.dtype, n.attrs) for n in place]


def unflatten(records: Sequence[Record]) -> Node:
    nodes: list[Node] = []
    for op, inputs, shape, dtype, attrs in records:
        nodes.append(Node(op, tuple(nodes[k] for k in inputs), shape, dtype, attrs))
    return nodes[-1]
