"""Writes the convolution's two kernels. Neither depends on the size of the batch, so each is compiled once.

A warp owns one atom and one slab of an input block's channels, and keeps its sums in registers while it walks that
atom's edges. So every number has one writer, and is added up in a fixed order.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from atomjit.kernels.expressions import Expression, Tape, Totals, pull_back
from atomjit.kernels.gpu.layout import Layout, Placed, arrange
from atomjit.kernels.gpu.ptx import WARP, Kernel, Operand, Pointer, Source, Value
from atomjit.kernels.harmonics import derivative
from atomjit.kernels.messages import coupled_rows
from atomjit.kernels.spec import Path, Polynomial, Spec
from atomjit.kernels.table import LOOKUP_CELLS

# `sizes` holds the atoms with and without the dummy, and the edges.
_COMMON = ("sizes", "cells", "pieces", "vectors", "senders", "rows")


class _Edge(NamedTuple):
    number: Value
    neighbour: Value  # the atom at its other end
    piece: Value
    t: Value  # the position within the piece
    stretch: Value  # dt/dr
    inverse_length: Value
    x: Value  # the unit vector
    y: Value
    z: Value


@dataclass(frozen=True)
class _Slab:
    """One warp's share of the work."""

    kernel: Kernel
    layout: Layout
    source: int
    channel: Value

    @property
    def paths(self) -> list[Placed]:
        return [placed for placed in self.layout.paths if placed.path.source == self.source]

    def features(self, array: str, atom: Value) -> list[tuple[Pointer, int]]:
        rows, channels = self.layout.inputs[self.source]
        start = self.kernel.arrays[f"{array}{self.source}"].at(self.channel).at(atom, rows * channels)
        return [(start, row * channels) for row in range(rows)]

    def messages(self, atom: Value) -> list[list[tuple[Pointer, int]]]:
        """The place of each row of each path."""
        places = []
        for path, _, offset in self.paths:
            rows, channels = self.layout.messages[path.target]
            start = self.kernel.arrays[f"messages{path.target}"].at(self.channel).at(atom, rows * channels)
            places.append([(start, row * channels + offset) for row in range(rows)])
        return places

    def cubics(self, edge: _Edge) -> list[list[Value]]:
        start = self.kernel.arrays["pieces"].at(self.channel, 4).at(edge.piece, 4 * self.layout.columns)
        return [start.load_four(4 * placed.column) for placed in self.paths]


@functools.cache
def forward(spec: Spec) -> Source:
    """Sums each atom's messages, before they are mixed."""
    layout = arrange(spec)
    kernel = Kernel("convolve", [*_COMMON, *_names("x", layout.inputs), *_names("messages", layout.messages)])
    for slab in _each_block(kernel, layout):
        totals = [[kernel.variable(0.0) for _ in range(spec.outputs[path.target].rows)] for path, *_ in slab.paths]
        with _each_edge(kernel, outgoing=False) as edge:
            x = _load(slab.features("x", edge.neighbour))
            cubics = slab.cubics(edge)
            message = _Message(spec, x, _polynomials(edge))
            for (path, *_), cubic, rows in zip(slab.paths, cubics, totals, strict=True):
                weight = message.tape.variable(_weight(cubic, edge.t))
                for row, value in message.rows(path, weight).items():
                    rows[row].assign(rows[row] + message.tape(value))
        for places, rows in zip(slab.messages(kernel.task), totals, strict=True):
            _store(places, rows)
    return kernel.finish(_registers(layout))


@functools.cache
def backward(spec: Spec) -> Source:
    """From the gradient in `messages`: each slab's share of the live edges' gradients, and the inputs' gradient."""
    layout = arrange(spec)
    arrays = [*_COMMON, "by_sender", "receivers", *_names("x", layout.inputs), *_names("messages", layout.messages)]
    kernel = Kernel("convolve_back", [*arrays, "shares", *(_names("dx", layout.inputs) if spec.input_gradient else ())])
    for slab in _each_block(kernel, layout):
        if spec.input_gradient:
            x = _load(slab.features("x", kernel.task))
            totals = [kernel.variable(0.0) for _ in x]
            with _each_edge(kernel, outgoing=True) as edge:
                gradients = [_load(places) for places in slab.messages(edge.neighbour)]
                _pull_back(spec, slab, edge, x, gradients, totals)
            _store(slab.features("dx", kernel.task), totals)
        else:
            # With nothing to sum for the sender, it is cheaper to hold the receiver's wide gradient and gather x.
            gradients = [_load(places) for places in slab.messages(kernel.task)]
            with _each_edge(kernel, outgoing=False) as edge:
                _pull_back(spec, slab, edge, _load(slab.features("x", edge.neighbour)), gradients, [])
    return kernel.finish(_registers(layout))


def _registers(layout: Layout) -> int:
    """Enough for the widest block's rows, twice over, beside an edge's geometry and the addresses."""
    rows: Counter[int] = Counter()
    for path, *_ in layout.paths:
        rows[path.source] += layout.messages[path.target].rows
    return 64 + 2 * max(rows.values())


def _pull_back(
    spec: Spec, slab: _Slab, edge: _Edge, x: list[Value], gradients: list[list[Value]], x_totals: list[Value]
) -> None:
    cubics = slab.cubics(edge)
    evaluate = _polynomials(edge)
    message = _Message(spec, x, evaluate)
    tape = message.tape
    by_t: Any = 0  # each by_ is the energy's derivative with respect to what it names
    by_product: dict[Expression, Any] = defaultdict(int)
    for (path, *_), cubic, gradient in zip(slab.paths, cubics, gradients, strict=True):
        weight = tape.variable(_weight(cubic, edge.t))
        rows = message.rows(path, weight)
        totals: Totals = dict.fromkeys([weight, *message.products.values()])
        for row, value in rows.items():
            pull_back(value, tape.variable(gradient[row]), totals)
        by_t += _slope(cubic, edge.t) * tape(totals.pop(weight))
        for product, share in totals.items():
            by_product[product] += tape(share)
    totals = dict.fromkeys([*message.x, *message.y.values()])
    for product, value in by_product.items():
        pull_back(product, tape.variable(value), totals)
    for x_total, variable in zip(x_totals, message.x, strict=False):
        x_total.assign(x_total + tape(totals[variable]))
    by_y = {h: tape(totals[y]) for h, y in message.y.items()}
    by_unit: list[Any] = [
        sum(value * evaluate(terms) for h, value in by_y.items() if (terms := derivative(spec.polynomials[h], axis)))
        for axis in range(3)
    ]
    unit = (edge.x, edge.y, edge.z)
    across = [edge.inverse_length * value for value in by_unit]
    along = edge.stretch * by_t - sum(u * value for u, value in zip(unit, across, strict=True))
    _store_share(slab.kernel, edge, [value + u * along for u, value in zip(unit, across, strict=True)])


def _store_share(kernel: Kernel, edge: _Edge, by_vector: list[Value]) -> None:
    x, y, z = map(kernel.warp_sum, by_vector)
    mine = kernel.select(kernel.lane < 1, x, kernel.select(kernel.lane < 2, y, z))
    edges = kernel.arrays["sizes"].load("u32", 2)
    place = kernel.arrays["shares"].at(kernel.lane).at(kernel.slab * edges + edge.number, 3)
    place.store(mine, where=kernel.lane < 3)


def _each_block(kernel: Kernel, layout: Layout) -> Iterator[_Slab]:
    """Opens a branch for each input block, which the warps of its slabs take."""
    first = 0
    with kernel.when(kernel.task < kernel.arrays["sizes"].load("u32")):
        for source, block in layout.inputs.items():
            within = kernel.slab - first  # unsigned, so that earlier slabs are out of range too
            with kernel.when(within < block.channels // WARP):
                yield _Slab(kernel, layout, source, within * WARP + kernel.lane)
            first += block.channels // WARP


@contextmanager
def _each_edge(kernel: Kernel, *, outgoing: bool) -> Iterator[_Edge]:
    """A loop over the live edges into, or out of, the warp's atom.

    Each lane first prepares an edge of its own, so that a chain of dependent loads is waited for once in 32 edges.
    """
    arrays = kernel.arrays
    real_atoms = arrays["sizes"].load("u32", 1)
    with kernel.each_in_row(arrays["rows"], real_atoms) as (position, inside):
        number = arrays["by_sender"].at(position).load("u32") if outgoing else position
        sender = arrays["senders"].at(number).load("u32")
        mine = _measure(kernel, number, arrays["receivers"].at(number).load("u32") if outgoing else sender)
        with kernel.each_lane(inside.apply("and", sender < real_atoms)) as lane:
            yield _Edge(*(kernel.from_lane(value, lane) for value in mine))


def _measure(kernel: Kernel, number: Value, neighbour: Value) -> _Edge:
    place, cells = kernel.arrays["vectors"].at(number, 3), kernel.arrays["cells"]
    x, y, z = (place.load("f32", axis) for axis in range(3))
    length = (x * x + y * y + z * z).apply("sqrt.rn")
    inverse = length.apply("rcp.rn")
    # The conversion saturates, so no length, not even NaN, reads outside the table.
    cell = kernel.compute("cvt.rzi.u32.f32", "u32", length * cells.load("f32", 3)).apply("min", LOOKUP_CELLS)
    piece, centre, stretch, _ = cells.at(cell, 4).load_four()
    piece = kernel.compute("cvt.rzi.u32.f32", "u32", piece)
    t = (length - centre) * stretch
    return _Edge(number, neighbour, piece, t, stretch, inverse, x * inverse, y * inverse, z * inverse)


def _polynomials(edge: _Edge) -> Callable[[Polynomial], Operand]:
    @functools.cache
    def monomial(powers: tuple[int, int, int]) -> Any:
        return math.prod(u for u, power in zip((edge.x, edge.y, edge.z), powers, strict=True) for _ in range(power))

    return lambda terms: sum(coefficient * monomial(powers) for powers, coefficient in terms)


class _Message:
    """One edge's. Its paths share their products of x and y."""

    def __init__(self, spec: Spec, x: list[Value], evaluate: Callable[[Polynomial], Operand]) -> None:
        self._spec, self._evaluate, self.tape = spec, evaluate, Tape()
        self.x = list(map(self.tape.variable, x))
        self.y: dict[int, Expression] = {}
        self.products: dict[tuple[int, int], Expression] = {}

    def _product(self, row: int, harmonic: int) -> Expression:
        if harmonic not in self.y:
            self.y[harmonic] = self.tape.variable(self._evaluate(self._spec.polynomials[harmonic]))
        return self.products.setdefault((row, harmonic), self.x[row] * self.y[harmonic])

    def rows(self, path: Path, weight: Expression) -> dict[int, Expression]:
        rows = coupled_rows(path, self._product, lambda term: self.tape.variable(term.coefficient))
        return {row: weight * value for row, value in rows.items()}


def _weight(cubic: list[Value], t: Value) -> Value:
    return cubic[0] + t * (cubic[1] + t * (cubic[2] + t * cubic[3]))


def _slope(cubic: list[Value], t: Value) -> Value:
    return cubic[1] + (2 * t) * (cubic[2] + (1.5 * t) * cubic[3])


def _names(prefix: str, blocks: Iterable[int]) -> list[str]:
    return [f"{prefix}{block}" for block in blocks]


def _load(places: Sequence[tuple[Pointer, int]]) -> list[Value]:
    return [start.load("f32", offset) for start, offset in places]


def _store(places: Sequence[tuple[Pointer, int]], values: Sequence[Value]) -> None:
    for (start, offset), value in zip(places, values, strict=True):
        start.store(value, offset)
