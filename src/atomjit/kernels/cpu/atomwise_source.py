"""C source for per-atom layers. The backward pass recomputes what it needs, so only the layers' inputs are stored."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from typing import NamedTuple

from atomjit.kernels.cpu.toolchain import Vectors, header, preamble
from atomjit.kernels.spec import Atomwise, Block

TILE = 36  # atoms

# Each operator's value, then its gradient for each operand, in terms of the operands a and b, the result, and g.
FORMULAS = {
    "add": ("{a} + {b}", "{g}", "{g}"),
    "subtract": ("{a} - {b}", "{g}", "-{g}"),
    "multiply": ("{a} * {b}", "{g} * {b}", "{g} * {a}"),
    "divide": ("{a} / {b}", "{g} / {b}", "-{g} * {result} / {b}"),
    "square": ("{a} * {a}", "2 * {g} * {a}"),
    "sqrt": ("root({a})", "{g} / (2 * {result})"),
    "sigmoid": ("sigmoid({a})", "{g} * {result} * (1 - {result})"),
    "tanh": ("2 * sigmoid(2 * {a}) - 1", "{g} * (1 - {result} * {result})"),
    "sum": ("{a}", "{g}"),
}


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


class _Instruction(NamedTuple):
    target: _View
    operands: dict[str, _View]
    formula: str | int  # elementwise, summed where the target is smaller; or where a matrix starts among the constants
    add: bool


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
        self.inputs = [k for k, step in enumerate(self.steps) if step.op in ("input", "fixed_input")]
        self.constants_at = [0, *accumulate(map(self._constant_size, range(len(self.steps))))]
        self.varies: list[bool] = []
        depth: list[int] = []  # odd for matrix products, so that sorting by it makes long elementwise runs
        for step in self.steps:
            self.varies.append(step.op == "input" or any(self.varies[k] for k in step.inputs))
            deepest = max((depth[k] for k in step.inputs), default=0)
            depth.append(deepest + (deepest % 2 != (step.op == "matmul")))
        self.order = sorted(range(len(depth)), key=depth.__getitem__)

    def _constant_size(self, k: int) -> int:
        op, inputs, (rows, channels), _ = self.steps[k]
        if op == "matmul":
            return 2 * self.steps[inputs[0]].block.channels * channels
        return padded_size(rows * channels) if op == "constant" else 0

    def _part(self, view: _View, k: int) -> _View:
        row, channel = self.steps[k].start
        return _View(view.buffer, self.steps[k].block, view.offset + row * view.buffer.block.channels + channel)

    def emit(self, target: _View, formula: str | int, **operands: _View) -> None:
        """The first write to a buffer assigns, if it can; all others add."""
        summed = isinstance(formula, str) and any(view.block.rows > target.block.rows for view in operands.values())
        if target.buffer not in self.written and (
            target.block != target.buffer.block or (summed and target.block.channels > 1)
        ):
            self.emit(_View(target.buffer, target.buffer.block), "(V){{0}}")
        self.instructions.append(_Instruction(target, operands, formula, target.buffer in self.written))
        self.written.add(target.buffer)

    def _value(self, k: int) -> _View:
        op, inputs, block, _ = self.steps[k]
        if k in self.inputs:
            return _global(f"s->in[{self.inputs.index(k)}]", block)
        if op == "constant":
            return _whole(block, f"s->constants + {self.constants_at[k]}", per_atom=False)
        operands = dict(zip("ab", map(self.value, inputs), strict=False))
        if op == "slice":
            return self._part(operands["a"], k)
        result = self.homes.get(k) or _whole(block)
        self.emit(result, self.constants_at[k] if op == "matmul" else FORMULAS[op][0], **operands)
        return result

    def _gradient(self, k: int) -> _View:
        op, inputs, block, _ = self.steps[k]
        if op == "input":
            return _global(f"s->din[{[n for n in self.inputs if self.varies[n]].index(k)}]", block)
        if self.is_only_an_output(k):
            return self.given(k)
        return self._part(self.gradient(inputs[0]), k) if op == "slice" else _whole(block)

    def is_only_an_output(self, k: int) -> bool:
        return self.steps[k].op != "slice" and not any(k in step.inputs for step in self.steps)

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
            op, inputs, block, _ = self.steps[k]
            if op == "matmul":
                transposed = self.constants_at[k] + self.steps[inputs[0]].block.channels * block.channels
                self.emit(self.gradient(inputs[0]), transposed, a=self.gradient(k))
            for operand, formula in zip(inputs, FORMULAS.get(op, ())[1:], strict=False):
                if self.varies[operand]:
                    named = {**dict(zip("ab", inputs, strict=False)), "result": k}
                    values = {name: self.value(n) for name, n in named.items() if f"{{{name}}}" in formula}
                    self.emit(self.gradient(operand), formula, g=self.gradient(k), **values)
        return self


def padded_size(size: int) -> int:
    """Whole cache lines of float32."""
    return -(-size // 16) * 16


def _elementwise(instruction: _Instruction, lanes: int) -> str:
    target, operands, formula, add = instruction
    rows, channels = map(max, zip(*(view.block for view in (target, *operands.values())), strict=True))
    wide = channels % lanes == 0

    def load(view: _View) -> str:
        return f"AT({view.entry()})" if wide and view.block.channels > 1 else f"SPLAT(*({view.entry()}))"

    value = str(formula).format(**{name: load(view) for name, view in operands.items()})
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


def _product(instruction: _Instruction) -> str:
    target, operands, matrix, add = instruction
    source = operands["a"]
    sizes = f"atoms * {source.block.rows}, {source.block.channels}, {target.block.channels}"
    a, c = (f"{view.pointer('0')}, {view.buffer.block.channels}" for view in (source, target))
    return f"multiply({sizes}, {a}, s->constants + {matrix}, {c}, {int(add)});"


def _function(name: str, instructions: list[_Instruction], lanes: int) -> tuple[str, int]:
    """The source, and the scratch memory that it needs."""
    runs = [
        (elementwise, list(run)) for elementwise, run in groupby(instructions, lambda i: isinstance(i.formula, str))
    ]
    buffers: dict[_Buffer, None] = {}
    for number, (elementwise, run) in enumerate(runs):
        for view in (view for instruction in run for view in (instruction.target, *instruction.operands.values())):
            view.buffer.loops |= {number} if elementwise else {number, -1}
            buffers[view.buffer] = None
    used = 0
    for buffer in (buffer for buffer in buffers if buffer.address is None):
        buffer.address, buffer.per_atom = f"scratch + {used}", len(buffer.loops) > 1
        used += padded_size(buffer.block.rows * buffer.block.channels * (TILE if buffer.per_atom else 1))

    def lines() -> Iterator[str]:
        yield f"static void {name}(const Call* shared, long first, long atoms, real* scratch) {{"
        yield "const Call own = *shared, *s = &own;"  # a copy that no store can alias
        for elementwise, run in runs:
            if elementwise:
                yield from ("for (long i = 0; i < atoms; i++) {", *(_elementwise(one, lanes) for one in run), "}")
            else:
                yield from map(_product, run)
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
