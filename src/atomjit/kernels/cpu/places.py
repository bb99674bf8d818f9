"""Where a routine's values are while a tile of rows goes through it."""

from collections import defaultdict
from itertools import accumulate
from typing import NamedTuple

from atomjit.kernels.cpu.schedule import Schedule
from atomjit.kernels.routine import OWN, Fixed, Number, Part, Read, Routine, Step, Write

_PADDING = 32  # numbers; a whole panel of a matrix on any machine


def padded(width: int) -> int:
    return -(-width // _PADDING) * _PADDING


def literal(value: float) -> str:
    return {"inf": "INFINITY", "-inf": "(-INFINITY)", "nan": "NAN"}.get(repr(value), f"(real){value!r}")


class Place(NamedTuple):
    """Of a first number, in each row of a tile. As text, it is the address for row i."""

    base: str
    stride: int = 0
    through: int | None = None  # the index that gives the row; None in scratch memory
    offset: int = 0

    def plus(self, offset: int) -> "Place":
        return self._replace(offset=self.offset + offset)

    def row(self) -> str:
        return f"(real*){self.base} + {'i' if self.through is None else f't->at[{self.through}][i]'} * {self.stride}L"

    def fields(self) -> str:
        return f"{{(real*){self.base} + {self.offset}, {self.stride}, {-1 if self.through is None else self.through}}}"

    def __str__(self) -> str:
        return f"({self.row()} + {self.offset})"


class Places:
    """Scratch memory has a row for each row's vectors, and a column for each step that is a number."""

    def __init__(self, routine: Routine, plan: Schedule, tile: int) -> None:
        self._routine, self._plan, self._tile = routine, plan, tile
        stored = [k for k in plan.needed if plan.is_stored(k)]
        self.columns = {k: n for n, k in enumerate(k for k in stored if routine.steps[k].width == 1)}
        self.offsets, self.row_size = self._lay_out([k for k in stored if k not in self.columns])
        self.assigned = [self._is_assigned(array) for array in range(len(routine.results))]

    def _lay_out(self, vectors: list[int]) -> tuple[dict[int, int], int]:
        """A place is used again once its stages are over."""
        plan, last = self._plan, dict[int, int]()
        for k in reversed(plan.needed):
            uses = (last[n] if plan.kind(n) is None else plan.stage[n] for n in plan.users[k])
            last[k] = max([plan.write_stage(k) if k in plan.written else 0, *uses])
        free_after: dict[int, dict[int, int]] = defaultdict(dict)  # by size and offset
        offsets, used = {}, 0
        for k in sorted(vectors, key=plan.stage.__getitem__):
            places = free_after[size := padded(plan.steps[k].width)]
            offsets[k] = next((offset for offset, stage in places.items() if stage < plan.stage[k]), used)
            places[offsets[k]], used = last[k], max(used, offsets[k] + size)
        return offsets, used + 16  # an odd number of cache lines, so that a tile's rows spread over the cache

    def _is_assigned(self, array: int) -> bool:
        """Whether each row writes its own row of this result, and every number of it once."""
        writes = sorted((write for write in self._routine.writes if write.array == array), key=lambda w: w.offset)
        starts = list(accumulate((self._routine.steps[write.step].width for write in writes), initial=0))
        own = all(write.through == OWN for write in writes)
        return own and starts == [*(write.offset for write in writes), self._routine.results[array]]

    def __getitem__(self, k: int) -> Place:
        match self._routine.steps[k]:
            case Step(Number(value)):
                return Place(f"(const real[]){{{literal(value)}}}")
            case Step(_, _, 1):
                return Place("numbers", 1, offset=self.columns[k] * self._tile)
            case Step(Fixed(slot)):
                return Place(f"t->constants[{2 * slot}]")
            case Step(Read() as read) if k not in self.offsets:
                return self.source(read)
            case Step(Part(offset), (whole,)):
                return self[whole].plus(offset)
        return Place("scratch", self.row_size, offset=self.offsets[k])

    def source(self, read: Read) -> Place:
        return Place(f"t->arrays[{read.array}]", self._routine.arrays[read.array], read.index, read.offset)

    def target(self, write: Write) -> Place:
        return Place(f"t->results[{write.array}]", self._routine.results[write.array], write.through, write.offset)
