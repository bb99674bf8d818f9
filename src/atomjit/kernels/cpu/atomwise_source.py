"""C source for per-atom layers. The backward pass recomputes what it needs, so only the layers' inputs are stored."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from atomjit.kernels.cpu import polynomial_source
from atomjit.kernels.cpu.toolchain import Vectors, header, preamble
from atomjit.kernels.expressions import FUNCTIONS, Expression
from atomjit.kernels.spec import Apply, Atomwise, Block, Fixed, Given, Linear, Monomials, Part, Weighted

TILE = 36  # atoms
_NAMED = Expression("{a}"), Expression("{b}")  # operands, which a formula is later filled in with


@dataclass(eq=False)
class _Buffer:
    block: Block
    address: str | None = None  # of the tile's part; None until scratch memory is assigned
    per_atom: bool = True  # false for constants, and for what lives only within one loop over atoms
    loops: set[int] = field(default_factory=set)


class _View(NamedTuple):
    buffer: _Buffer
    block: Block
    offset: int = 0

    def pointer(self, atom: str = "i") -> str:
        rows, channels = self.buffer.block
        return f"{self.buffer.address} + {atom} * {rows * channels * self.buffer.per_atom} + {self.offset}"

    def entry(self) -> str:
        """The address of row r and channel c, broadcasting."""
        return f"{self.pointer()} + r * {self.buffer.block.channels * (self.block.rows > 1)}" + " + c" * (
            self.block.channels > 1
        )

    def rows(self) -> list[str]:
        """Each row's vector at channel c."""
        return [f"AT({self.pointer()} + {row * self.buffer.block.channels} + c)" for row in range(self.block.rows)]


class _Elementwise(NamedTuple):
    target: _View
    operands: dict[str, _View]
    formula: str  # summed where the target is smaller
    add: bool

    @property
    def views(self) -> tuple[_View, ...]:
        return self.target, *self.operands.values()


class _Weights(NamedTuple):
    start: int  # among the constants
    size: int  # for one element
    by_element: bool

    def __str__(self) -> str:
        """For atom i."""
        return f"s->constants + {self.start}" + f" + s->species[first + i] * {self.size}L" * self.by_element


class _Product(NamedTuple):
    views: tuple[_View, _View]  # the target and the source
    matrix: _Weights
    add: bool


class _Polynomial(NamedTuple):
    """Adds its values to `result`; or, with `gradients`, adds to those from the gradient in `result`."""

    action: Monomials
    coefficients: _Weights
    xs: tuple[_View, ...]
    result: _View
    gradients: tuple[_View, ...] = ()

    @property
    def views(self) -> tuple[_View, ...]:
        return *self.xs, self.result, *self.gradients


_Instruction = _Elementwise | _Product | _Polynomial


def _whole(block: Block, address: str | None = None, per_atom: bool = True) -> _View:
    return _View(_Buffer(block, address, per_atom), block)


def _global(array: str, block: Block) -> _View:
    return _whole(block, f"{array} + first * {block.rows * block.channels}")


class _Pass:
    """The instructions of one direction."""

    def __init__(self, spec: Atomwise) -> None:
        self.steps, self.outputs = spec.steps, spec.outputs
        self.instructions: list[_Instruction] = []
        self.homes: dict[int, _View] = {}
        self.written: set[_Buffer] = set()
        self.value, self.gradient = functools.cache(self._value), functools.cache(self._gradient)
        self.inputs = [k for k, step in enumerate(self.steps) if isinstance(step.action, Given)]
        self.weights: dict[int, _Weights] = {}
        self.varies: list[bool] = []
        depth: list[int] = []  # odd for what has a loop of its own, so that sorting by it makes long elementwise runs
        used = 0
        for k, (action, inputs, _) in enumerate(self.steps):
            self.varies.append(action == Given(varies=True) or any(self.varies[n] for n in inputs))
            deepest = max((depth[n] for n in inputs), default=0)
            depth.append(deepest + (deepest % 2 != isinstance(action, Linear | Monomials)))
            if isinstance(action, Weighted):
                self.weights[k] = _Weights(used, self._weights_size(k), action.elements > 1)
                used += self.weights[k].size * action.elements
        self.order = sorted(range(len(depth)), key=depth.__getitem__)

    def _weights_size(self, k: int) -> int:
        action, inputs, (rows, channels) = self.steps[k]
        if isinstance(action, Linear):
            return 2 * self.steps[inputs[0]].block.channels * channels
        return len(action.monomials) * channels if isinstance(action, Monomials) else padded_size(rows * channels)

    def _part(self, view: _View, part: Part, block: Block) -> _View:
        return _View(view.buffer, block, view.offset + part.row * view.buffer.block.channels + part.channel)

    def _claim(self, target: _View, can_assign: bool = True) -> bool:
        """Whether a write must add. The first one to a buffer assigns if it can, and else finds it cleared."""
        if target.buffer not in self.written and not (can_assign and target.block == target.buffer.block):
            self.emit(_View(target.buffer, target.buffer.block), "(V){{0}}")
        add = target.buffer in self.written
        self.written.add(target.buffer)
        return add

    def emit(self, target: _View, formula: str, **operands: _View) -> None:
        summed = target.block.channels > 1 and any(view.block.rows > target.block.rows for view in operands.values())
        add = self._claim(target, can_assign=not summed)
        self.instructions.append(_Elementwise(target, operands, formula, add))

    def _multiply(self, target: _View, source: _View, matrix: _Weights) -> None:
        add = self._claim(target)
        self.instructions.append(_Product((target, source), matrix, add))

    def _value(self, k: int) -> _View:
        action, inputs, block = self.steps[k]
        operands, result = tuple(map(self.value, inputs)), self.homes.get(k) or _whole(block)
        match action:
            case Given():
                return _global(f"s->in[{self.inputs.index(k)}]", block)
            case Fixed():
                return _whole(block, str(self.weights[k]), per_atom=False)
            case Part():
                return self._part(operands[0], action, block)
            case Apply(function):
                self.emit(
                    result, str(Expression(function, _NAMED[: len(inputs)])), **dict(zip("ab", operands, strict=False))
                )
            case Linear():
                self._multiply(result, operands[0], self.weights[k])
            case Monomials():
                self._claim(result, can_assign=False)
                self.instructions.append(_Polynomial(action, self.weights[k], operands, result))
        return result

    def _gradient(self, k: int) -> _View:
        action, inputs, block = self.steps[k]
        if action == Given(varies=True):
            return _global(f"s->din[{[n for n in self.inputs if self.varies[n]].index(k)}]", block)
        if self.is_only_an_output(k):
            return self.given(k)
        return self._part(self.gradient(inputs[0]), action, block) if isinstance(action, Part) else _whole(block)

    def is_only_an_output(self, k: int) -> bool:
        return not isinstance(self.steps[k].action, Part) and not any(k in step.inputs for step in self.steps)

    def given(self, k: int) -> _View:
        return _global(f"s->g[{self.outputs.index(k)}]", self.steps[k].block)

    def forward(self) -> "_Pass":
        self.homes = {k: _global(f"s->out[{n}]", self.steps[k].block) for n, k in enumerate(self.outputs)}
        for k in self.order:
            self.value(k)
        for k, home in self.homes.items():
            if self.value(k) != home:
                self.emit(home, "{a}", a=self.value(k))
        return self

    def backward(self) -> "_Pass":
        for k in self.outputs:
            if not self.is_only_an_output(k):
                self.emit(self.gradient(k), "{g}", g=self.given(k))
        for k in reversed(self.order):
            self._pull_back(k)
        return self

    def _pull_back(self, k: int) -> None:
        action, inputs, _ = self.steps[k]
        match action:
            case Apply(function):
                formulas = FUNCTIONS[function].pull_back(Expression("{g}"), Expression("{y}"), *_NAMED[: len(inputs)])
                named = {**dict(zip("ab", inputs, strict=False)), "y": k}
                for operand, formula in zip(inputs, map(str, formulas), strict=True):
                    if self.varies[operand]:
                        values = {name: self.value(n) for name, n in named.items() if f"{{{name}}}" in formula}
                        self.emit(self.gradient(operand), formula, g=self.gradient(k), **values)
            case Linear():
                matrix = self.weights[k]
                transposed = matrix._replace(start=matrix.start + matrix.size // 2)
                self._multiply(self.gradient(inputs[0]), self.gradient(k), transposed)
            case Monomials():
                xs, gradients = tuple(map(self.value, inputs)), tuple(map(self.gradient, inputs))
                for view in gradients:
                    self._claim(view, can_assign=False)
                self.instructions.append(_Polynomial(action, self.weights[k], xs, self.gradient(k), gradients))


def padded_size(size: int) -> int:
    """Whole cache lines of float32."""
    return -(-size // 16) * 16


def _elementwise(instruction: _Elementwise, lanes: int) -> str:
    target, operands, formula, add = instruction
    rows, channels = map(max, zip(*(view.block for view in (target, *operands.values())), strict=True))
    wide = channels % lanes == 0

    def load(view: _View) -> str:
        return f"AT({view.entry()})" if wide and view.block.channels > 1 else f"SPLAT(*({view.entry()}))"

    value = formula.format(**{name: load(view) for name, view in operands.items()})
    each_row, each_channel = (
        f"for (long r = 0; r < {rows}; r++)",
        f"for (long c = 0; c < {channels}; c += {lanes if wide else 1})",
    )
    assign = "+=" if add else "="
    if target.block.channels > 1:
        store = f"AT({target.entry()}) {assign} {value};" if wide else f"*({target.entry()}) {assign} ({value})[0];"
        return f"{each_row} {each_channel} {store}"
    outer, inner = (each_row, each_channel) if target.block.rows > 1 else ("long r = 0;", f"{each_row} {each_channel}")
    total = "total(sum)" if wide else "sum[0]"
    return f"{{ {outer} {{ V sum = {{0}}; {inner} sum += {value}; *({target.entry()}) {assign} {total}; }} }}"


def _product(instruction: _Product) -> str:
    (target, source), matrix, add = instruction
    sizes = f"{source.block.rows}, {source.block.channels}, {target.block.channels}"
    a, c = (f"{view.pointer('0')}, {view.buffer.block.channels}" for view in (source, target))
    call = (
        f"multiply_by_element(s->species + first, atoms, {matrix.size}, " if matrix.by_element else "multiply(atoms * "
    )
    return f"{call}{sizes}, {a}, s->constants + {matrix.start}, {c}, {int(add)});"


def _polynomial(instruction: _Polynomial) -> Iterator[str]:
    """Channels go outermost, so that the atoms of one element find its coefficients in the cache."""
    (monomials, result), xs = (instruction.action.monomials, instruction.result), instruction.xs
    yield f"for (long c = 0; c < {result.block.channels}; c += LANES) for (long i = 0; i < atoms; i++) {{"
    # The empty statement keeps the compiler from copying every coefficient out of the loop.
    yield f'const real* w = {instruction.coefficients} + c * {len(monomials)}; __asm__ volatile("" : "+r"(w));'
    places, gradients = ([row for view in views for row in view.rows()] for views in (xs, instruction.gradients))
    if gradients:
        yield from polynomial_source.gradients(monomials, places, result.rows(), gradients)
    else:
        yield from polynomial_source.values(monomials, places, result.rows())
    yield "}"


def _function(name: str, instructions: list[_Instruction], lanes: int) -> tuple[str, int]:
    """The source, and the scratch memory that it needs."""
    runs = [(shared, list(run)) for shared, run in groupby(instructions, lambda one: isinstance(one, _Elementwise))]
    buffers: dict[_Buffer, None] = {}
    for number, (shares_a_loop, run) in enumerate(runs):
        for view in (view for instruction in run for view in instruction.views):
            view.buffer.loops |= {number} if shares_a_loop else {number, -1}
            buffers[view.buffer] = None
    used = 0
    for buffer in (buffer for buffer in buffers if buffer.address is None):
        buffer.address, buffer.per_atom = f"scratch + {used}", len(buffer.loops) > 1
        used += padded_size(buffer.block.rows * buffer.block.channels * (TILE if buffer.per_atom else 1))

    def lines() -> Iterator[str]:
        yield f"static void {name}(const Call* shared, long first, long atoms, real* scratch) {{"
        yield "const Call own = *shared, *s = &own;"  # a copy that no store can alias
        for shares_a_loop, run in runs:
            yield "for (long i = 0; i < atoms; i++) {" if shares_a_loop else "{"
            for one in run:
                if isinstance(one, _Polynomial):
                    yield from _polynomial(one)
                else:
                    yield _elementwise(one, lanes) if isinstance(one, _Elementwise) else _product(one)
            yield "}"
        yield "}"

    return "\n".join(lines()), used


def generate(spec: Atomwise, vectors: Vectors) -> str:
    forward, backward = _Pass(spec).forward(), _Pass(spec).backward()
    there, scratch_there = _function("forward_tile", forward.instructions, vectors.lanes)
    back, scratch_back = _function("backward_tile", backward.instructions, vectors.lanes)
    scratch = max(scratch_there, scratch_back)
    sizes = {"INPUTS": len(forward.inputs), "OUTPUTS": len(spec.outputs), "TILE": TILE, "SCRATCH": scratch}
    defines = (f"#define {name} {value}" for name, value in sizes.items())
    return "\n".join([*defines, preamble(vectors), header("atomwise"), there, back, header("atomwise_driver")])
