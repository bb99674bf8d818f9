"""Do less for each edge: move work on lines to the atoms, and look functions of the distance up in tables."""

import numpy as np

from atomjit.program import build
from atomjit.program.domains import Reads
from atomjit.program.evaluate import value_of
from atomjit.program.graph import ATOMS, EDGES, FLOAT, Node, flatten, is_static, ordered, rewrite
from atomjit.program.operators import Elementwise, Input, Slice, Take
from atomjit.program.operators.lines import Linear, Tabulated
from atomjit.program.passes.convolutions import Tabulation, hides_gradient
from atomjit.program.passes.runs import WIDE
from atomjit.program.radial import PairRadial

_CHEAP = {"add", "subtract", "multiply", "divide", "where"}


def hoist(output: Node) -> Node:
    return rewrite(output, _gather_of_a_gather, _before_gather, _two_matrices, _through_a_sum, _of_a_table)


def _gathered(node: Node) -> tuple[Node, Node] | None:
    """The source and the index of a gather that gives more rows than it takes from. Edges may outnumber triplets."""
    match node:
        case Node(Take(0), (source, index), (_, int())) if len(index.shape) == 1 and node.dtype == FLOAT:
            return (source, index) if source.shape[0] == ATOMS or not source.sources else None
    return None


def _gather_of_a_gather(node: Node) -> Node | None:
    match node:
        case Node(Take(0), (first, outer)) if (found := _gathered(first)) and len(outer.shape) == 1:
            return build.take(found[0], build.take(found[1], outer))
    return None


def _before_gather(node: Node) -> Node | None:
    """What reads one gathered row and nothing else is done once for that row."""
    if not (isinstance(node.op, Linear | Elementwise | Slice) and node.dtype == FLOAT and len(node.shape) == 2):
        return None
    found = {x: _gathered(x) for x in node.inputs if x.sources or x.shape[:-1] not in ((), (1,))}
    gathers = {x: gather for x, gather in found.items() if gather}
    places = {(source.shape[0], index) for source, index in gathers.values()}
    if len(gathers) < len(found) or len(places) != 1 or getattr(node.op, "axis", 1) != 1:
        return None
    length, index = places.pop()
    sources = (gathers[x][0] if x in gathers else x for x in node.inputs)
    return build.take(node.op(*sources, shape=(length, node.shape[1])), index)


def _two_matrices(node: Node) -> Node | None:
    """They become one where the first widens its line."""
    match node:
        case Node(Linear(second), (Node(Linear(first), (x,)),)) if x.shape[1] < first.shape[2]:
            return Linear(first @ second)(x)
    return None


def _through_a_sum(node: Node) -> Node | None:
    """On its way to the atoms or to another matrix, a matrix passes sums, and products with plain numbers."""

    def moved(x: Node) -> Node | None:
        assert isinstance(node.op, Linear)
        if not x.sources:
            return build.constant(np.broadcast_to(value_of(x), (1, node.inputs[0].shape[1])) @ node.op.matrices[0])
        if x.shape != node.inputs[0].shape:
            return None
        return _before_gather(product := node.op(x)) or _two_matrices(product) or _through_a_sum(product)

    match node:
        case Node(Linear(), (Node(Elementwise("add" | "subtract") as op, (a, b)),)):
            first, second = moved(a), moved(b)
            return first and second and op(first, second)
        case Node(Linear(), (Node(Elementwise("multiply") as op, inputs),)):
            number, vector = sorted(inputs, key=lambda x: x.shape[1:] or (1,))
            found = moved(vector) if vector.sources and number.shape[1:] in ((), (1,)) else None
            return found and op(number, found)
    return None


def _of_a_table(node: Node) -> Node | None:
    match node:
        case Node(Take(0), (source, index)) if source.inputs and not source.sources:
            return build.take(build.constant(value_of(source)), index)
    return None


def _is_costly(node: Node) -> bool:
    return isinstance(node.op, Linear) or (isinstance(node.op, Elementwise) and node.op.function not in _CHEAP)


def _is_of_the_vector(node: Node) -> bool:
    is_line = node.dtype == FLOAT and len(node.shape) == 2 and node.shape[0] == EDGES and is_static(node.shape[1:])
    return is_line and node.shape[1] >= WIDE and node.domain.reads == Reads.VECTOR and node.domain.rows is not None


def tabulate_lines(output: Node, tabulation: Tabulation) -> Node:
    """Each wide line that depends on the distance alone, and takes real work, becomes a table."""
    vectors = Input("edge_vec")(shape=(EDGES, 3))
    x, y, z = (build.apply("multiply", part, part) for part in (build.section(vectors, 1, k, 1) for k in range(3)))
    distances = build.apply("sqrt", build.apply("add", build.apply("add", x, y), z))
    nodes, candidates = ordered(output), set[Node]()
    for node in filter(_is_of_the_vector, nodes):
        if _is_costly(node) or candidates.intersection(node.inputs):
            candidates.add(node)
    new: dict[Node, Node] = {}
    wanted = {output}
    for node in (node for node in reversed(nodes) if node in wanted):
        radial = node in candidates and not hides_gradient(node)
        if radial and (table := PairRadial(flatten(node), False, tabulation.cutoff, tabulation.accuracy).table((0, 0))):
            new[node] = Tabulated(table)(distances)
        else:
            wanted.update(node.inputs)
    for node in (node for node in nodes if node not in new):
        new[node] = node.with_inputs(*(new[x] for x in node.inputs))
    return new[output]
