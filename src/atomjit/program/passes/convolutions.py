"""Recognise gather, tensor product and sum over receivers as one convolution; tabulate its radial part if possible."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from atomjit.kernels.harmonics import fit_polynomials
from atomjit.kernels.spec import FlatPath, Polynomial
from atomjit.kernels.table import Table, tabulate
from atomjit.program import build
from atomjit.program.evaluate import NUMPY, evaluate
from atomjit.program.graph import ATOMS, EDGES, FLOAT, Counts, Node, ordered, rewrite
from atomjit.program.passes.simplify import is_zero
from atomjit.structures.padding import OBLIQUE

_REARRANGING = {"input", "constant", "slice", "reshape", "transpose", "concat", "cast", "take"}


@dataclass(frozen=True, eq=False)
class Recognised:
    """Attributes of a "messages" node. Its inputs are x, then the edge vectors if tabulated, else y and w."""

    paths: tuple[FlatPath, ...]
    harmonics: int
    columns: int
    table: Table | None = None
    polynomials: tuple[Polynomial, ...] = ()


def recognise_convolutions(output: Node, cutoff: float, degree: int | None) -> Node:
    """`degree` is that of the tables' pieces; None asks for no tables."""
    vectors = Node("input", (), (EDGES, 3), FLOAT, {"name": "edge_vec"})

    def change(node: Node) -> Node:
        if node.op != "scatter" or node.attrs["kind"] != "add" or node.shape[0] != ATOMS:
            return node
        start, receivers, product = node.inputs
        scalings = []
        while product.op in ("multiply", "divide") and not any(x.sources for x in product.inputs[1:]):
            scalings.append(product)
            product = product.inputs[0]
        if product.op != "product" or product.shape != (EDGES, *node.shape[1:]):
            return node
        gathered, y, w = product.inputs
        if gathered.op != "take" or gathered.attrs["axis"] != 0 or gathered.inputs[0].shape[0] != ATOMS:
            return node
        x, senders = gathered.inputs
        rows = _row_of(senders), _row_of(receivers)
        if rows not in ((0, 1), (1, 0)):
            return node
        found = Recognised(product.attrs["paths"], y.shape[1], w.shape[1])
        # Every edge has its reverse, so messages against the edges are messages along them, the vector negated.
        if degree and (tabulated := _tabulated(found, y, w, cutoff, degree, 1 if rows == (0, 1) else -1)):
            total = Node("messages", (x, vectors), node.shape, FLOAT, {"found": tabulated})
        elif rows == (0, 1):
            total = Node("messages", (x, y, w), node.shape, FLOAT, {"found": found})
        else:
            return node
        for scaling in scalings:
            total = build.apply(scaling.op, total, scaling.inputs[1])
        return total if is_zero(start) else build.apply("add", start, total)

    return rewrite(output, change)


def _row_of(index: Node) -> int | None:
    """Which row of edge_index this is, if it is one."""
    rearranged = all(node.op in _REARRANGING for node in ordered(index))
    if not rearranged or index.shape != (EDGES,) or index.sources != {"edge_index", "counts"}:
        return None
    pairs = np.arange(22).reshape(2, 11)
    value = evaluate(index, NUMPY, Counts(23, 11, 2), {"edge_index": pairs})
    return next((row for row in (0, 1) if (value == pairs[row]).all()), None)


def _of_vectors(node: Node, sign: int) -> Callable[[np.ndarray], np.ndarray]:
    # The other counts vary with the sample, so that any dependence on them shows as a misfit.
    return lambda v: evaluate(node, NUMPY, Counts(len(v) + 2, len(v), len(v) // 2 + 1), {"edge_vec": sign * v})


def _hides_gradient(*outputs: Node) -> bool:
    """Whether a gradient is stopped on the way to the edge vectors. A mask made by comparing them has none to stop."""
    smooth: set[Node] = set()
    for node in ordered(*outputs):
        if node.dtype == FLOAT and (node.op == "input" or smooth.intersection(node.inputs)):
            smooth.add(node)
    return any(node.op == "stop_gradient" for node in smooth)


def _tabulated(found: Recognised, y: Node, w: Node, cutoff: float, degree: int, sign: int) -> Recognised | None:
    if not y.sources | w.sources <= {"edge_vec", "counts"}:
        return None
    # The kernel differentiates what it tabulates, so nothing on the way may hide its gradient.
    if _hides_gradient(y, w):
        return None
    weights = _of_vectors(w, sign)
    polynomials = fit_polynomials(_of_vectors(y, sign), cutoff)
    table = polynomials and tabulate(lambda r: weights(r[:, None] * OBLIQUE), cutoff, degree)
    if not (polynomials and table):
        return None
    # The table was filled along one direction. Check it on others, at distances that it was not fitted to.
    random = np.random.default_rng(1)
    r, directions = random.uniform(0.03, 1, 301) * cutoff, random.normal(size=(301, 3))
    exact = weights(directions * (r / np.linalg.norm(directions, axis=1))[:, None])
    size = np.linalg.norm(exact, axis=1)
    if not (np.linalg.norm(table(r) - exact, axis=1) <= 1e-4 * np.maximum(size, np.median(size))).all():
        return None
    return Recognised(found.paths, found.harmonics, found.columns, table, polynomials)
