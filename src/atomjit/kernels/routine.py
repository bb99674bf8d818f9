"""What a row kernel does for one atom, edge or triplet, as straight-line steps on vectors of channels.

A step of width one is a plain number, and broadcasts. A backward pass is another routine (adjoint.py).
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

OWN = 0  # the index that gives each row itself; a routine's other indices follow it


@dataclass(frozen=True)
class Read:
    array: int
    index: int  # picks the array's row
    offset: int


@dataclass(frozen=True)
class Number:
    value: float


@dataclass(frozen=True)
class Fixed:
    slot: int  # among the constants, here and below


@dataclass(frozen=True)
class Coefficient:
    """One of a polynomial's, from constants [elements, terms, channels]."""

    slot: int
    terms: int
    term: int
    index: int | None  # picks the element


@dataclass(frozen=True)
class Apply:
    function: str  # one of expressions.FUNCTIONS


@dataclass(frozen=True)
class Sum:
    """Of the channels."""


@dataclass(frozen=True)
class Part:
    offset: int


@dataclass(frozen=True)
class Join:
    """Its inputs side by side."""


@dataclass(frozen=True)
class Linear:
    """Times a matrix, from constants [elements, depth, width]."""

    slot: int
    index: int | None = None  # picks the element
    transposed: bool = False


@dataclass(frozen=True)
class Interval:
    """The interval of a table that holds a distance. The constants are the table's scale, then its lookup."""

    slot: int


@dataclass(frozen=True)
class Entry:
    """Of the constants, the one at an interval."""

    slot: int


@dataclass(frozen=True)
class Piece:
    """A table's polynomials, or their slopes, for an interval and a place along it."""

    slot: int
    slope: bool = False


Action = Read | Number | Fixed | Coefficient | Apply | Sum | Part | Join | Linear | Interval | Entry | Piece


class Step(NamedTuple):
    action: Action
    inputs: tuple[int, ...]  # earlier steps
    width: int


class Write(NamedTuple):
    """Adds a step into a result, which starts as zeros."""

    step: int
    array: int
    through: int  # the index that picks the array's row
    offset: int


@dataclass(frozen=True)
class Routine:
    steps: tuple[Step, ...]
    writes: tuple[Write, ...]
    arrays: tuple[int, ...]  # the width of each that is read
    results: tuple[int, ...]  # and of each that is written
    indices: int  # with OWN


class Steps(list[Step]):
    """A routine in the making. A step that is asked for again is not repeated."""

    def __init__(self) -> None:
        self._places: dict[Step, int] = {}

    def add(self, action: Action, inputs: Iterable[int], width: int) -> int:
        step = Step(action, tuple(inputs), width)
        if isinstance(action, Part):
            match self[step.inputs[0]]:
                case Step(_, _, whole) if whole == width:
                    return step.inputs[0]
                case Step(Read(array, index, offset)):
                    step = Step(Read(array, index, offset + action.offset), (), width)
                case Step(Part(offset), outer):
                    step = Step(Part(offset + action.offset), outer, width)
        if step not in self._places:
            self._places[step] = len(self)
            self.append(step)
        return self._places[step]

    def number(self, value: float) -> int:
        return self.add(Number(float(value)), (), 1)

    def apply(self, function: str, *inputs: int) -> int:
        if function == "multiply" and self[max(inputs)][:2] == (Apply("sigmoid"), (min(inputs),)):
            function, inputs = "silu", (min(inputs),)  # whose slope is then one value, which can be kept
        return self.add(Apply(function), inputs, max(self[k].width for k in inputs))

    def spread(self, step: int, width: int) -> int:
        return step if self[step].width == width else self.add(Apply("copy"), (step,), width)
