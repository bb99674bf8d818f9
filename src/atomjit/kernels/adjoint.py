"""A routine's backward pass, as another routine. It recomputes the forward values that are not worth keeping."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from atomjit.kernels.expressions import FUNCTIONS, Expression
from atomjit.kernels.routine import OWN, Apply, Join, Linear, Part, Piece, Read, Routine, Step, Steps, Sum, Write


class Pair(NamedTuple):
    """`forward` has a further result for each value that it keeps. `backward` reads its arrays, then its results'
    gradients, then those values, and gives a gradient for each of the arrays in `varying`."""

    forward: Routine
    backward: Routine
    varying: tuple[int, ...]


def differentiate(routine: Routine, varies: Sequence[bool], kept_depth: int) -> Pair:
    """`varies` marks the arrays that need a gradient. Products with matrices as deep as `kept_depth` are kept."""
    return _Adjoint(routine, varies, kept_depth).pair()


def _users(steps: Sequence[Step]) -> dict[int, list[int]]:
    users = defaultdict(list)
    for k, step in enumerate(steps):
        for n in step.inputs:
            users[n].append(k)
    return users


def _worth_keeping(steps: Sequence[Step], depth: int) -> set[int]:
    """The products, or the sums that they only go into, whose matrices are this deep in all."""
    users = _users(steps)
    depths: dict[int, int] = defaultdict(int)
    for k, (action, inputs, _) in enumerate(steps):
        if isinstance(action, Linear):
            while len(users[k]) == 1 and steps[users[k][0]].action in (Apply("add"), Apply("subtract")):
                k = users[k][0]
            depths[k] += steps[inputs[0]].width
    return {k for k, total in depths.items() if total >= depth}


class _Adjoint:
    def __init__(self, routine: Routine, varies: Sequence[bool], kept_depth: int) -> None:
        self.routine, self.new = routine, Steps()
        self.values: dict[int, int] = {}
        self.gradients: dict[int, int] = {}
        self.of_parts: dict[int, list[tuple[int, int]]] = defaultdict(list)  # offsets and gradients
        self.keepable, self.kept = _worth_keeping(routine.steps, kept_depth), list[Write]()
        self.varies: list[bool] = []
        for action, inputs, _ in routine.steps:
            self.varies.append(
                varies[action.array] if isinstance(action, Read) else any(self.varies[n] for n in inputs)
            )

    def pair(self) -> Pair:
        routine, steps, writes = self.routine, self.routine.steps, []
        for k, array, index, offset in routine.writes:
            self.share(k, self.new.add(Read(len(routine.arrays) + array, index, offset), (), steps[k].width))
        for k in reversed(range(len(steps))):
            if (gradient := self.gradient(k)) is None:
                continue
            if isinstance(action := steps[k].action, Read):
                writes.append(Write(gradient, action.array, action.index, action.offset))
            else:
                self.pull_back(k, gradient)
        forward_steps = self.keep_slopes()
        varying = tuple(sorted({write.array for write in writes}))
        results = routine.results + tuple(forward_steps[write.step].width for write in self.kept)
        backward = Routine(
            steps=tuple(self.new),
            writes=tuple(write._replace(array=varying.index(write.array)) for write in writes),
            arrays=routine.arrays + results,
            results=tuple(routine.arrays[k] for k in varying),
            indices=routine.indices,
        )
        return Pair(
            replace(routine, steps=forward_steps, writes=(*routine.writes, *self.kept), results=results),
            backward,
            varying,
        )

    def keep_slopes(self) -> tuple[Step, ...]:
        """Where only one function of a kept value is needed, that is kept instead. Returns the forward steps."""
        steps, users = list(self.routine.steps), _users(self.new)
        for place, write in enumerate(self.kept):
            read = self.values[write.step]
            match [self.new[user] for user in users[read]]:
                case [Step(Apply(), (_,)) as slope]:
                    self.new[users[read][0]] = self.new[read]
                    self.kept[place] = write._replace(step=len(steps))
                    steps.append(slope._replace(inputs=(write.step,)))
        return tuple(steps)

    def value(self, wanted: int) -> int:
        """Made on first use, so that it is computed close to that."""
        routine, pending = self.routine, [wanted]
        while pending:
            action, inputs, width = routine.steps[k := pending.pop()]
            if k in self.values:
                continue
            if k in self.keepable:
                # Each has an array of its own, which is then read in order.
                self.kept.append(Write(k, result := len(routine.results) + len(self.kept), OWN, 0))
                self.values[k] = self.new.add(Read(len(routine.arrays) + result, OWN, 0), (), width)
            elif missing := [n for n in inputs if n not in self.values]:
                pending += [k, *missing]
            else:
                self.values[k] = self.new.add(action, [self.values[n] for n in inputs], width)
        return self.values[wanted]

    def share(self, k: int, gradient: int) -> None:
        if not self.varies[k]:
            return
        if self.new[gradient].width > self.routine.steps[k].width:
            gradient = self.new.add(Sum(), [gradient], 1)
        self.gradients[k] = self.new.apply("add", self.gradients[k], gradient) if k in self.gradients else gradient

    def gradient(self, k: int) -> int | None:
        """Once every later step has had its turn."""
        new, width = self.new, self.routine.steps[k].width
        if parts := [(start, start + new[g].width, g) for start, g in self.of_parts[k]]:
            pieces = []
            for first, last in pairwise(sorted({0, width, *(cut for part in parts for cut in part[:2])})):
                shares = [new.add(Part(first - a), [g], last - first) for a, b, g in parts if a <= first < b]
                total = shares.pop() if shares else new.spread(new.number(0), last - first)
                for share in shares:
                    total = new.apply("add", total, share)
                pieces.append(total)
            self.share(k, new.add(Join(), pieces, width))
        return self.gradients.get(k)

    def pull_back(self, k: int, gradient: int) -> None:
        new, (action, inputs, width) = self.new, self.routine.steps[k]
        widths = [self.routine.steps[n].width for n in inputs]
        match action:
            case Apply(function):
                g, y, *operands = (Expression("name") for _ in range(2 + len(inputs)))
                named = {y: k, **dict(zip(operands, inputs, strict=True))}
                for n, formula in zip(inputs, FUNCTIONS[function].pull_back(g, y, *operands), strict=True):
                    if formula and self.varies[n]:
                        self.share(n, self.written_out(formula, g, gradient, named))
            case Sum():
                self.share(inputs[0], new.spread(gradient, widths[0]))
            case Part(offset):
                self.of_parts[inputs[0]].append((offset, gradient))
            case Join():
                for place, n in enumerate(inputs):
                    if self.varies[n]:
                        self.share(n, new.add(Part(sum(widths[:place])), [gradient], widths[place]))
            case Linear():
                self.share(inputs[0], new.add(replace(action, transposed=True), [gradient], widths[0]))
            case Piece(slot):
                slope = new.add(Piece(slot, slope=True), map(self.value, inputs), width)
                self.share(inputs[1], new.apply("multiply", gradient, slope))

    def written_out(self, formula: Expression, g: Expression, gradient: int, named: dict[Expression, int]) -> int:
        if formula.operands:
            return self.new.apply(
                formula.function, *(self.written_out(x, g, gradient, named) for x in formula.operands)
            )
        if formula is g:
            return gradient
        return self.value(named[formula]) if formula in named else self.new.number(float(formula.function))
