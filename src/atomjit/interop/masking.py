"""From a trace in which rows are selected by value to one that keeps every row, and masks those that were left out.

The mask is applied where selected rows meet others: in a scatter, a reduction or a matrix product. Until then the rows
left out only have to stay finite, so that the zero that they get in the gradient stays zero. Whatever would see a
row's position among the selected is refused.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from atomjit.interop import faults
from atomjit.interop.faults import Missing, Place
from atomjit.interop.lowering.indexing import neutral
from atomjit.interop.lowering.registry import UnsupportedError, unwrapped
from atomjit.interop.selection import Coordinate, Selected, Selections
from atomjit.program import build
from atomjit.program import operators as ops
from atomjit.program.build import apply
from atomjit.program.graph import FLOAT, Node, Operator, Shape, ordered, with_dim
from atomjit.program.operators.elementwise import is_below

# Functions that are not finite everywhere, or whose slopes are not, and an argument at which both are.
_NAMES = "floor_divide remainder fmod power arctan2 exp expm1 log log1p sqrt tan arcsin arccos sinh cosh arctanh"
_SINGULAR = dict.fromkeys(_NAMES.split(), 0.5) | {"arccosh": 2.0}
_VALUES = {"z", "edge_vec", "charge", "spin", "weights"}  # an index made from these may be out of range where left out


class _Rows(NamedTuple):
    """Where a selection's rows lie in a value: one axis is (outer, length, inner), flattened."""

    length: int
    axis: int
    outer: int | None  # None if the value is the same all along that axis


def with_masks(output: Node, selections: Selections, places: dict[Node, Place]) -> Node:
    """`places` gains those of the new nodes. What cannot be masked becomes `Missing`."""
    if not selections.by_length:
        return output
    nodes, masker = ordered(output), _Masker(selections)
    for node in reversed(nodes):
        for x in node.inputs:
            places.setdefault(x, places.get(node, ()))
    for node in nodes:
        place = places.get(node, ())
        try:
            new = masker.convert(node)
        except UnsupportedError:
            new = masker.rebuilt(node, Missing(faults.selection_observed(place)))
        masker.new[node] = new
        places.setdefault(new, place)
    return masker.new[output]


def _require(condition: object) -> None:
    if not condition:
        raise UnsupportedError


class _Masker:
    """Its methods take nodes of the trace, and give nodes of the new graph."""

    def __init__(self, selections: Selections) -> None:
        self.selections = selections
        self.new: dict[Node, Node] = {}
        self.rows: dict[Node, _Rows] = {}
        self.masks: dict[int, Node] = {}  # flat, by the selection's length

    def full_shape(self, shape: Shape) -> Shape:
        def full(dim: int) -> int:
            for length in self.selections.within([dim]):
                dim = dim // length * full(*self.selections.by_length[length].inputs[0].shape)
            return dim

        return tuple(map(full, shape))

    def rebuilt(self, node: Node, op: Operator | None = None, inputs: Sequence[Node] | None = None) -> Node:
        inputs = [self.new[x] for x in node.inputs] if inputs is None else inputs
        return Node(op or node.op, tuple(inputs), self.full_shape(node.shape), node.dtype)

    def mask(self, node: Node) -> Node:
        """Which of the node's rows count, in a shape that broadcasts against it."""
        length, axis, outer = self.rows[node]
        flat, outer = self.mask_of(length), outer or 1
        if (repeats := node.shape[axis] // length) > 1:
            flat = build.broadcast(build.reshape(flat, (1, *flat.shape, 1)), (outer, *flat.shape, repeats // outer))
        return build.reshape(flat, (math.prod(flat.shape),) + (1,) * (len(node.shape) - axis - 1))

    def mask_of(self, length: int) -> Node:
        if length not in self.masks:
            # The energy may need a selection's length alone, so that the walk has not met its mask.
            (mask,) = self.selections.by_length[length].inputs
            for node in ordered(mask, known=self.new.__contains__):
                self.new[node] = self.convert(node)
            self.masks[length] = self.kept(mask, False)
        return self.masks[length]

    def kept(self, node: Node, fill: float) -> Node:
        """With `fill` in the rows that are left out."""
        return apply("where", self.mask(node), self.new[node], fill) if node in self.rows else self.new[node]

    def convert(self, node: Node) -> Node:
        lengths = self.selections.within(node.shape)
        chosen = [x for x in node.inputs if x in self.rows]
        if not (lengths or chosen):
            return node.with_inputs(*(self.new[x] for x in node.inputs))
        if lengths:
            length, size = min(lengths), math.prod(filter(None, node.shape))
            axis = next(axis for axis, dim in enumerate(node.shape) if dim and dim % length == 0)
            self.rows[node] = _Rows(length, axis, 1 if node.shape[axis] == length else None)
            _require(len(lengths) == 1 and size // length % length)  # rows paired with rows

        def along(x: Node, axis: int) -> bool:
            return x in self.rows and self.rows[x].axis == axis % len(x.shape)

        match node:
            case Node(Missing()):
                return self.rebuilt(node)
            case Node(Selected(), (mask,)):
                _require(not chosen)
                return build.iota(*mask.shape)
            case Node(Coordinate(axis), (_, mask)):
                _require(not along(mask, axis))
                shape = self.full_shape(mask.shape)
                steps = build.reshape(build.iota(shape[axis]), with_dim((1,) * len(shape), axis, shape[axis]))
                return build.reshape(build.broadcast(steps, shape), (math.prod(shape),))
            case Node(ops.Broadcast()) if not chosen:
                return self.rebuilt(node)
            case Node(ops.Reshape(), (x,)):
                return self.reshaped(node, x)
            case Node(ops.Concat(axis)) if along(node, axis):
                return self.joined(node)
            case Node(ops.Take(axis), (x, index)) if index in self.rows:
                return self.taken(node, x, index, axis)
            case Node(ops.Scatter(kind), (x, index, rows)) if index in self.rows:
                return self.scattered(node, kind, x, index, rows)
            case Node(ops.Reduce(kind, axes), (x,)) if any(along(x, axis) for axis in axes):
                return self.reduced(kind, x, axes)
            case Node(ops.Matmul(), (a, b)) if along(a, -1):
                self.line_up(a, b)
                _require(along(b, -2))
                return build.matmul(self.kept(a, 0), self.kept(b, 0))
            case Node(ops.Scatter(), (x, *_)):
                _require(not along(x, 0))
            case Node(ops.Take(axis) | ops.Slice(axis) | ops.Update(axis) | ops.Argsort(axis), (x, *_)):
                _require(not along(x, axis))
            case Node(ops.Cumsum(axis) | ops.Cumprod(axis), (x,)):
                _require(not along(x, axis))
        _require(lengths and chosen)
        self.line_up(node, *chosen)
        return self.rebuilt(node, inputs=self.finite_operands(node))

    def line_up(self, *nodes: Node) -> None:
        """Require that these have the same rows in the same order, and note that order for those that have none."""
        _require(all(node in self.rows for node in nodes))
        rows = [self.rows[node] for node in nodes]
        outers = {found.outer for found in rows} - {None}
        _require(len({node.shape[found.axis] for node, found in zip(nodes, rows, strict=True)}) == 1 >= len(outers))
        for outer in outers:
            self.rows.update({node: self.rows[node]._replace(outer=outer) for node in nodes})

    def finite_operands(self, node: Node) -> list[Node]:
        match node:
            case Node(ops.Elementwise("power"), (_, Node(ops.Scalar(int(n) | float(n))))) if n >= 0 and n % 1 == 0:
                pass
            case Node(ops.Elementwise("divide"), (a, b)):
                return [self.new[a], self.kept(b, 1)]
            case Node(ops.Elementwise(function)) if function in _SINGULAR:
                return [self.kept(x, _SINGULAR[function] if x.dtype == FLOAT else 1) for x in node.inputs]
        return [self.new[x] for x in node.inputs]

    def reshaped(self, node: Node, x: Node) -> Node:
        _require(x in self.rows and node in self.rows and all(node.shape))
        before, after = self.rows[x], self.rows[node]
        ahead = math.prod(x.shape[: before.axis]) * (before.outer or 1)
        outer, spare = divmod(ahead, math.prod(node.shape[: after.axis]))
        _require(not spare and node.shape[after.axis] // after.length % outer == 0)
        self.rows[node] = after._replace(outer=outer)
        return self.rebuilt(node)

    def joined(self, node: Node) -> Node:
        """Parts of one selection, end to end."""
        length, axis, _ = self.rows[node]
        _require(all(x in self.rows and self.rows[x][:2] == (length, axis) for x in node.inputs))
        outers = [self.rows[x].outer or 1 for x in node.inputs]
        _require(len({x.shape[axis] // outer for x, outer in zip(node.inputs, outers, strict=True)}) == 1)
        self.rows[node] = _Rows(length, axis, sum(outers))
        return self.rebuilt(node)

    def picks_in_place(self, index: Node, x: Node, axis: int) -> bool:
        """Whether the index is a selection among x's own rows."""
        match unwrapped(index):
            case Node(Selected(), (mask,)) if mask.shape == (x.shape[axis],):
                if mask in self.rows:
                    self.line_up(mask, x)
                return True
        return False

    def own_rows(self, index: Node) -> tuple[Node, int]:
        """For stride * arange(len(rows)) + offset, as in x[arange(len(x)), k]: that over all rows, and the stride."""
        match index:
            case Node(ops.Iota(), _, (length,)) if length in self.selections.by_length:
                return self.rebuilt(index), 1
            case Node(ops.Reshape() | ops.Broadcast() | ops.Cast(), (x,)):
                new, stride = self.own_rows(x)
                return self.rebuilt(index, inputs=[new]), stride
            case Node(ops.Elementwise("multiply"), (x, Node(ops.Scalar(int(factor))) as scalar)):
                new, stride = self.own_rows(x)
                return self.rebuilt(index, inputs=[new, scalar]), stride * factor
            case Node(ops.Elementwise("add"), (x, offset)):
                new, stride = self.own_rows(x)
                _require(is_below(offset, stride))
                return self.rebuilt(index, inputs=[new, self.new[offset]]), stride
        raise UnsupportedError

    def in_range(self, index: Node, x: Node, axis: int) -> Node:
        """The index into x's axis, valid also in the rows that are left out."""
        if x in self.rows:
            new, stride = self.own_rows(index)
            length, found, outer = self.rows[x]
            _require(found == axis and length == self.rows[index].length)
            _require(outer in (1, None) and x.shape[axis] == stride * length)
            return new
        return self.kept(index, 0) if self.new[index].sources & _VALUES else self.new[index]

    def taken(self, node: Node, x: Node, index: Node, axis: int) -> Node:
        self.line_up(node, index)
        if not self.picks_in_place(index, x, axis):
            return build.take(self.new[x], self.in_range(index, x, axis), axis)
        self.new[node] = whole = build.reshape(self.new[x], self.full_shape(node.shape))
        # A row may have been left out because it is not finite.
        return self.kept(node, 0) if x.dtype == FLOAT and not isinstance(x.op, ops.Input) else whole

    def scattered(self, node: Node, kind: str, x: Node, index: Node, rows: Node) -> Node:
        self.line_up(index, rows)
        start = self.new[x]
        if self.picks_in_place(index, x, 0):
            combine = {"add": "add", "max": "maximum", "min": "minimum"}.get(kind)
            changed = apply(combine, start, self.new[rows]) if combine else self.new[rows]
            if x in self.rows:
                self.line_up(node, x)
            return apply("where", self.mask(rows), changed, start)
        targets = self.in_range(index, x, 0)
        if x in self.rows:
            self.rows[node] = self.rows[x]._replace(outer=1)
            return build.scatter(kind, start, targets, self.new[rows])
        if kind != "set":
            return build.scatter(kind, start, targets, self.kept(rows, neutral(kind, x.dtype)))
        # Torch leaves it open which of several rows is written, so the largest will do.
        lowest = neutral("max", x.dtype)
        written = build.scatter("max", build.full(x.shape, lowest, x.dtype), targets, self.kept(rows, lowest))
        hits = build.scatter("add", build.full(x.shape[:1], 0, "int64"), targets, build.cast(self.mask(index), "int64"))
        return apply(
            "where",
            build.reshape(apply("greater", hits, 0), with_dim((1,) * len(x.shape), 0, x.shape[0])),
            written,
            start,
        )

    def reduced(self, kind: str, x: Node, axes: Sequence[int]) -> Node:
        if kind == "mean":
            counted = build.broadcast(build.cast(self.mask(x), x.dtype), self.new[x].shape)
            return apply("divide", self.reduced("sum", x, axes), build.reduce("sum", counted, axes))
        _require(not kind.startswith("arg"))
        fill = neutral(kind, x.dtype) if kind in ("max", "min") else int(kind in ("prod", "all"))
        return build.reduce(kind, self.kept(x, fill), axes)
