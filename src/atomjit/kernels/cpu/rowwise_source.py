"""C source for a routine and its backward pass."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate, groupby
from typing import NamedTuple

from atomjit.kernels.cpu.schedule import NUMBERS, VECTORS, Schedule, padded
from atomjit.kernels.cpu.toolchain import Vectors, header, preamble
from atomjit.kernels.expressions import FUNCTIONS
from atomjit.kernels.routine import (
    OWN,
    Apply,
    Coefficient,
    Entry,
    Fixed,
    Interval,
    Join,
    Linear,
    Number,
    Part,
    Piece,
    Read,
    Routine,
    Step,
    Sum,
    Write,
)
from atomjit.kernels.table import CPU_DEGREE, LOOKUP_CELLS

_EACH_ROW = "ROLLED for (long i = 0; i < rows; i++)"
_LONGEST_FUNCTION = 100  # lines; a compiler's time grows faster than a function does
_MOST_IN_A_PRODUCT = 32  # vectors; their addresses are held on the stack
_CACHED = 1 << 16  # numbers that stay in the second-level cache


LINKS = "run_routine", "move_each", "multiply_each"


def driver(vectors: Vectors) -> str:
    return "\n".join([preamble(vectors), header("rowwise"), header("rowwise_driver")])


def generate(forward: Routine, backward: Routine, vectors: Vectors) -> str:
    lines = [f"#define DEGREE {CPU_DEGREE}", f"#define LOOKUP_CELLS {LOOKUP_CELLS}", preamble(vectors, threads=False)]
    lines += map(header, ("functions", "rowwise", "rowwise_routine"))
    for entry, name, routine in ("forward", "there", forward), ("backward", "back", backward):
        lines += _Writer(name, routine, vectors.lanes).lines()
        lines.append(f"void* {entry}(void* frame) {{ return run_routine(frame, &{name}); }}")
    return "\n".join(lines)


def matrix_slot(action: Linear) -> int:
    """Each constant has two places: its own, and one for its transpose."""
    return 2 * action.slot + action.transposed


def _listed(values: Iterable[object]) -> str:
    return "{" + "".join(f"{value}, " for value in values) + "0}"


class _Place(NamedTuple):
    """Where a step's first number is, in each row of a tile."""

    base: str
    stride: int = 0
    through: int | None = None  # the index that gives the row; None in scratch memory
    offset: int = 0

    def plus(self, offset: int) -> "_Place":
        return self._replace(offset=self.offset + offset)

    def row(self) -> str:
        return f"(real*){self.base} + {'i' if self.through is None else f't->at[{self.through}][i]'} * {self.stride}L"

    def fields(self) -> str:
        return f"{{(real*){self.base} + {self.offset}, {self.stride}, {-1 if self.through is None else self.through}}}"

    def __str__(self) -> str:
        return f"({self.row()} + {self.offset})"


def _move(target: _Place, source: _Place, width: int, add: bool = False) -> str:
    """A call, since a loop for each would take the compiler far longer."""
    return f"move_each(t, (Place){target.fields()}, (Place){source.fields()}, {width}, {int(add)});"


class _Writer:
    def __init__(self, name: str, routine: Routine, lanes: int) -> None:
        self.name, self.routine, self.steps, self.lanes = name, routine, routine.steps, lanes
        self.plan = plan = Schedule(routine, lanes)
        numbers = (k for k in plan.needed if self.steps[k].width == 1 and plan.is_stored(k))
        self.columns = {k: place for place, k in enumerate(numbers)}
        self.assigned = [self.is_assigned(array) for array in range(len(routine.results))]
        matrices = {
            s.action: self.steps[s.inputs[0]].width * s.width for s in self.steps if isinstance(s.action, Linear)
        }
        # A tile reads every matrix once, so one that has many needs more rows to pay for that.
        self.tile = 48 if sum(matrices.values()) < _CACHED else 96
        self.cost = sum(matrices.values()) // 8 + sum(self.steps[k].width for k in plan.needed)

    def is_assigned(self, array: int) -> bool:
        """Whether each row writes its own row of this result, and every number of it once."""
        writes = sorted(
            (w.offset, self.steps[w.step].width, w.through) for w in self.routine.writes if w.array == array
        )
        starts = list(accumulate((width for _, width, _ in writes), initial=0))
        own = all(index == OWN for *_, index in writes)
        return own and starts == [*(offset for offset, *_ in writes), self.routine.results[array]]

    def lines(self) -> Iterator[str]:
        plan, routine, name = self.plan, self.routine, self.name
        steps, writes = defaultdict(list), defaultdict(list)
        for k in plan.needed:
            if plan.kind(k) is not None:
                steps[plan.stage[k]].append(k)
        for write in routine.writes:
            writes[plan.write_stage(write.step)].append(write)
        parts: list[str] = []
        for stage in sorted({*steps, *writes}):
            if stage % 3 == VECTORS:
                parts += self.vector_loops(steps[stage], writes[stage])
            elif stage % 3 == NUMBERS:
                parts += ("\n".join(self.number_loop(some)) for some in _in_parts(steps[stage], _LONGEST_FUNCTION))
            else:
                parts += self.calls(steps[stage])
        functions = list(_functions(parts))
        yield from (
            f"SEPARATE void {name}{k}(const Tile* t) {{ OPEN_TILE\n{body}\n}}" for k, body in enumerate(functions)
        )
        calls = (f"{name}{k}(t);" for k in range(len(functions)))
        yield from (f"static void {name}_tile(const Tile* t) {{", *calls, "}")
        through = {(write.array, write.through) for write in routine.writes}
        table = (int((a, n) in through) for a in range(len(routine.results)) for n in range(routine.indices))
        yield f"static const char {name}_through[] = {_listed(table)};"
        yield f"static const char {name}_assigned[] = {_listed(map(int, self.assigned))};"
        chosen = (s.action.index for s in self.steps if isinstance(s.action, Linear | Coefficient))
        sorted_by = next(filter(None, chosen), OWN)
        sizes = f"{routine.indices}, {self.tile}, {plan.row_size}, {len(self.columns)}, {self.cost}, {sorted_by}"
        yield f"static const Routine {name} = {{{name}_tile, {name}_through, {name}_assigned, {sizes}}};"

    def place(self, k: int) -> _Place:
        match self.steps[k]:
            case Step(Number(value)):
                return _Place(f"(const real[]){{{_literal(value)}}}")
            case Step(_, _, 1):
                return _Place("numbers", 1, offset=self.columns[k] * self.tile)
            case Step(Fixed(slot)):
                return _Place(f"t->constants[{2 * slot}]")
            case Step(Read() as read) if self.plan.kind(k) is None:
                return self.source(read)
            case Step(Part(offset), (whole,)):
                return self.place(whole).plus(offset)
        return _Place("scratch", self.plan.row_size, offset=self.plan.offsets[k])

    def source(self, read: Read) -> _Place:
        return _Place(f"t->arrays[{read.array}]", self.routine.arrays[read.array], read.index, read.offset)

    def target(self, write: Write) -> _Place:
        return _Place(f"t->results[{write.array}]", self.routine.results[write.array], write.through, write.offset)

    def calls(self, members: list[int]) -> Iterator[str]:
        products = defaultdict(list)
        for k in members:
            action, inputs, width = self.steps[k]
            own, given = self.place(k), [self.place(n) for n in inputs]
            match action:
                case Linear():
                    products[action].append(k)
                case Read():
                    yield _move(own, self.source(action), width)
                case Part(offset):
                    yield _move(own, given[0].plus(offset), 1)
                case Join():
                    widths = [self.steps[n].width for n in inputs]
                    yield from map(_move, map(own.plus, accumulate(widths, initial=0)), given, widths)
                case Interval(slot):
                    yield f"{_EACH_ROW} *{own} = interval_of(t->constants[{2 * slot}], *{given[0]});"
                case Entry(slot):
                    yield f"{_EACH_ROW} *{own} = t->constants[{2 * slot}][(int)*{given[0]}];"
        for action, targets in products.items():
            yield from (self.product(action, some) for some in _in_parts(targets, _MOST_IN_A_PRODUCT))

    def product(self, action: Linear, targets: list[int]) -> str:
        """All the vectors that go through one matrix share each reading of it."""
        sources = [self.steps[k].inputs[0] for k in targets]
        sizes = f"{len(targets)}, {self.steps[sources[0]].width}, {self.steps[targets[0]].width}"
        xs, ys = (f"(Place[]){{{', '.join(self.place(k).fields() for k in steps)}}}" for steps in (sources, targets))
        matrices = f"t->constants[{matrix_slot(action)}], {action.index or OWN}"
        return f"multiply_each(t, {sizes}, {xs}, {matrices}, {ys});"

    def number_loop(self, members: list[int]) -> Iterator[str]:
        def operand(n: int) -> str:
            if isinstance(action := self.steps[n].action, Number):
                return f"SPLAT({_literal(action.value)})"
            return f"v{n}" if n in here else f"AT({self.place(n)})"

        here = set(members)
        yield "ROLLED for (long i = 0; i < rows; i += LANES) {"
        for k in members:
            yield f"V v{k} = {self.formula(k, map(operand, self.steps[k].inputs))};"
            if k in self.plan.written or not here.issuperset(self.plan.users[k]):
                yield f"AT({self.place(k)}) = v{k};"
        yield "}"

    def formula(self, k: int, operands: Iterable[str]) -> str:
        action = self.steps[k].action
        assert isinstance(action, Apply)
        return FUNCTIONS[action.function].c.format(*operands)

    def vector_loops(self, members: list[int], writes: list[Write]) -> Iterator[str]:
        """One loop for each set of steps that share values."""
        leader = {k: k for k in members}

        def find(k: int) -> int:
            while leader[k] != k:
                leader[k] = k = leader[leader[k]]
            return k

        for k in members:
            for n in self.steps[k].inputs:
                if n in leader:
                    leader[find(n)] = find(k)
        whole = [w for w in writes if w.step in leader and self.steps[w.step].width % self.lanes == 0]
        for _, group in groupby(sorted(members, key=find), key=find):
            loop = list(group)
            yield "\n".join(self.vector_loop(loop, [write for write in whole if write.step in loop]))
        for write in (write for write in writes if write not in whole):
            k = write.step
            yield _move(self.target(write), self.place(k), self.steps[k].width, add=not self.assigned[write.array])

    def vector_loop(self, members: list[int], writes: list[Write]) -> Iterator[str]:
        steps, here = self.steps, set(members)
        sums = [k for k in members if isinstance(steps[k].action, Sum)]
        width = steps[steps[members[0]].inputs[0]].width if members[0] in sums else steps[members[0]].width
        before: dict[str, str] = {}  # what is found once a row, and its name
        body: list[str] = []

        def once(kind: str, value: str) -> str:
            return before.setdefault(f"{kind} {{}} = {value};", f"p{len(before)}")

        def operand(n: int) -> str:
            match steps[n]:
                case Step(Coefficient(slot, terms, term, index)):
                    element = "" if index is None else f" + t->at[{index}][i] * {terms * padded(width)}L"
                    start = once("const real*", f"t->constants[{2 * slot}]{element}")
                    return f"AT({start} + c * {terms} + {term} * LANES)"
                case Step(Number(value)):
                    return f"SPLAT({_literal(value)})"
                case Step(_, _, 1):
                    return f"SPLAT(*{self.place(n)})"
            return f"v{n}" if n in here else at(self.place(n))

        def at(place: _Place) -> str:
            """With one pointer for a row, so that its parts cost no further registers."""
            return f"AT({once('real*', place.row())} + {place.offset} + c)"

        for k in members:
            match steps[k]:
                case Step(Sum(), (x,)):
                    body.append(
                        f"sum{k} += {f'within({operand(x)}, {width} - c)' if width % self.lanes else operand(x)};"
                    )
                    continue
                case Step(Piece(slot, slope), (interval, place)):
                    row = f"t->constants[{2 * slot}] + (long)*{self.place(interval)} * {padded(width)} * (DEGREE + 1)"
                    coefficients = f"{once('const real*', row)} + c * (DEGREE + 1)"
                    value = f"{'slope' if slope else 'piece'}({coefficients}, {operand(place)})"
                case Step(_, inputs):
                    value = self.formula(k, map(operand, inputs))
            body.append(f"V v{k} = {value};" + (f" {at(self.place(k))} = v{k};" if k in self.plan.offsets else ""))
            for write in (write for write in writes if write.step == k):
                body.append(f"{at(self.target(write))} {'=' if self.assigned[write.array] else '+='} v{k};")

        found = [statement.replace("{}", name, 1) for statement, name in before.items()]
        each_channel = f"ROLLED for (long c = 0; c < {width}; c += LANES)"
        if not sums and any(isinstance(steps[n].action, Coefficient) for k in members for n in steps[k].inputs):
            # Channels go outermost, so that the atoms of one element find its coefficients in the cache. The empty
            # statements keep the compiler from copying every coefficient out of the loop.
            opaque = (f'__asm__ volatile("" : "+r"({name}));' for name in before.values())
            yield from (f"{each_channel} {_EACH_ROW} {{", *found, *opaque, *body, "}")
            return
        yield from (f"{_EACH_ROW} {{", *found, *(f"V sum{k} = {{0}};" for k in sums), f"{each_channel} {{", *body, "}")
        yield from (*(f"*{self.place(k)} = total(sum{k});" for k in sums), "}")


def _in_parts(steps: list[int], size: int) -> list[list[int]]:
    return [steps[first : first + size] for first in range(0, len(steps), size)]


def _functions(parts: list[str]) -> Iterator[str]:
    """Whole parts, in bodies of a bounded length where they allow."""
    ends = accumulate(part.count("\n") + 1 for part in parts)
    for _, group in groupby(zip(parts, ends, strict=True), key=lambda item: item[1] // _LONGEST_FUNCTION):
        yield "\n".join(part for part, _ in group)


def _literal(value: float) -> str:
    return {"inf": "INFINITY", "-inf": "(-INFINITY)", "nan": "NAN"}.get(repr(value), f"(real){value!r}")
